// Each event of a run is a CloudEvent in JSON, on keel.run.<agent>.<session>.<run>.<type>.

/** @param {import("@nats-io/transport-node").NatsConnection} nc */
export async function printRuns(nc) {
  for await (const message of nc.subscribe("keel.run.support.>")) {
    /** @type {{type: string, data: {name?: string, arguments?: object, status?: string, output?: string}}} */
    const { type, data } = message.json();
    if (type === "tool.call") {
      console.log(`subscriber  tool.call    ${data.name} ${JSON.stringify(data.arguments)}`);
    } else if (type === "tool.result") {
      console.log(`subscriber  tool.result  ${data.status}: ${JSON.stringify(data.output)}`);
    } else if (type === "run.started" || type === "run.ended") {
      console.log(`subscriber  ${type}`);
    }
  }
}
