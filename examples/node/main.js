// Serves a tool, follows the runs and asks questions, with nothing but the NATS client.
import { connect } from "@nats-io/transport-node";
import { withRuntime } from "./runtime.js";
import { printRuns } from "./subscriber.js";
import { serveOrders } from "./tool.js";

// Keel's offline model reads no prose, but makes a call that is spelled out.
const questions = ["7", "9"].map((id) => (process.env.MODEL ? `Where is order ${id}?` : `lookup_order {"id": "${id}"}`));

/** @param {string} url @param {string} token */
async function converse(url, token) {
  const nc = await connect({ servers: url, token, reconnect: false });
  const listening = Promise.all([serveOrders(nc), printRuns(nc)]);
  try {
    for (const question of questions) {
      console.log(`\n== ${question}`);
      const ended = nc.subscribe("keel.run.support.ann.*.run.ended", { max: 1 });
      const reply = await nc.request("keel.ask.support.ann", question, { timeout: 10 * 60_000 });
      // The reply can overtake the run's last event, which should be printed first.
      await ended[Symbol.asyncIterator]().next();
      /** @type {{status: string, output: string, error?: {message: string}}} */
      const answer = reply.json();
      if (answer.status !== "completed") throw new Error(`the run ended as ${answer.status}: ${answer.error?.message}`);
      console.log(`answer      ${answer.output.replace(/[\s\p{C}]+/gu, " ")}`);
    }
  } finally {
    if (!nc.isClosed()) await nc.drain();
    await listening;
  }
}

try {
  await withRuntime(converse);
} catch (error) {
  console.error(String(error));
  process.exitCode = 1;
}
