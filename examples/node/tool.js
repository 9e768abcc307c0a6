// A tool is any NATS service: the request is the arguments, and the reply is the result.
import { headers } from "@nats-io/transport-node";

const orders = new Map([
  ["7", { status: "shipped", arrives: "Tuesday" }],
  ["8", { status: "being packed" }],
]);

/** @param {import("@nats-io/transport-node").NatsConnection} nc */
export async function serveOrders(nc) {
  for await (const request of nc.subscribe("shop.orders.get", { queue: "orders" })) {
    /** @type {{id: string}} Keel has checked it against the schema in keel.yaml. */
    const { id } = request.json();
    console.log(`tool        is asked for order ${JSON.stringify(id)}, in the session ${request.headers?.get("Keel-Session")}`);
    if (orders.has(id)) {
      request.respond(JSON.stringify(orders.get(id)));
    } else {
      // NATS micro's headers make it an error, which the model is told.
      const error = headers();
      error.set("Nats-Service-Error-Code", "404");
      error.set("Nats-Service-Error", "no such order");
      request.respond("", { headers: error });
    }
  }
}
