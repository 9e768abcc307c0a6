// The clients of TestOneRunThroughEveryDoor. After each stage it prints a line, and waits for one that says that the runtime is back.
import assert from "node:assert/strict";
import { createInterface } from "node:readline";
import { setTimeout } from "node:timers/promises";
import { Role, TaskState } from "@a2a-js/sdk";
import { ClientFactory, JsonRpcTransportFactory } from "@a2a-js/sdk/client";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { DefaultChatTransport, readUIMessageStream } from "ai7";
import OpenAI from "openai";

const [url, key] = process.argv.slice(2);
const headers = { Authorization: `Bearer ${key}` };

async function poll(look) {
  for (;;) {
    const found = await look();
    if (found) return found;
    await setTimeout(50);
  }
}

// Each door has:
//   begin(order)  sends a prompt under the order as its id, and returns the run
//   watch(run)    waits for the approval, and returns the call's arguments
//   approve(run)  gives it, and returns the answer
//   read(run)     returns the answer of a run that has ended

const openai = new OpenAI({ baseURL: url + "/v1", apiKey: key, maxRetries: 0 });
const keyed = (order) => ({ headers: { "Idempotency-Key": order } });

const completions = [];
const chat = {
  async begin(order) {
    const request = openai.chat.completions.create({ model: "default", stream: true, messages: [{ role: "user", content: order }] }, keyed(order));
    const { data, response } = await request.withResponse();
    completions.push(Array.fromAsync(data).then((chunks) => chunks.map((c) => c.choices[0]?.delta.content ?? "").join(""), () => "cut"));
    return response.headers.get("Keel-Run");
  },
};

const responses = {
  async begin(order) {
    const { response } = await openai.responses.create({ model: "default", input: order, background: true }, keyed(order)).withResponse();
    return response.headers.get("Keel-Run");
  },
  request: (run) => poll(async () => (await openai.responses.retrieve(run)).output.find((item) => item.type === "mcp_approval_request")),
  watch: async (run) => JSON.parse((await responses.request(run)).arguments),
  async approve(run) {
    const input = [{ type: "mcp_approval_response", approval_request_id: (await responses.request(run)).id, approve: true }];
    return (await openai.responses.create({ model: "default", previous_response_id: run, input })).output_text;
  },
  read: async (run) => (await openai.responses.retrieve(run)).output_text,
};

async function mcpHost(capabilities) {
  const client = new Client({ name: "test", version: "1" }, { capabilities, versionNegotiation: { mode: { pin: "2026-07-28" } } });
  if (capabilities.elicitation) client.setRequestHandler("elicitation/create", () => ({ action: "accept", content: { approve: true } }));
  await client.connect(new StreamableHTTPClientTransport(new URL(url + "/mcp"), { requestInit: { headers } }));
  return async (name, args) => (await client.callTool({ name, arguments: args })).structuredContent;
}
const [call, callWithForms] = await Promise.all([mcpHost({}), mcpHost({ elicitation: { form: {} } })]);
const mcp = {
  begin: async (order) => (await call("default", { task: order, id: order })).run,
  watch: (run) => poll(async () => (await call("keel_result", { run, wait: false })).waits?.[0].arguments),
  approve: async (run) => (await callWithForms("keel_result", { run })).output,
  read: async (run) => (await call("keel_result", { run })).output,
};

const transport = new DefaultChatTransport({
  api: url + "/v1/agents/default/ui",
  headers,
  prepareReconnectToStreamRequest: ({ api, id, requestMetadata }) => ({ api: `${api}/${id}/stream?run=${requestMetadata}` }),
});
const messageOf = async (stream, message) => (await Array.fromAsync(readUIMessageStream({ stream: await stream, message, terminateOnError: true }))).at(-1);
const post = (chatId, last, continued) => messageOf(transport.sendMessages({ chatId, messages: [last], trigger: "submit-message" }), continued);
const replay = (run) => messageOf(transport.reconnectToStream({ chatId: "other", metadata: run }));
const asking = (message) => message.parts.find((p) => p.state === "approval-requested");
const textOf = (message) => message.parts.find((p) => p.type === "text").text;
const aisdk = {
  begin: async (order) => (await post(order, { id: order, role: "user", parts: [{ type: "text", text: order }] })).id,
  watch: async (run) => asking(await replay(run)).input,
  async approve(run) {
    const message = await replay(run), part = asking(message);
    Object.assign(part, { state: "approval-responded", approval: { ...part.approval, approved: true } });
    return textOf(await post("other", message, message));
  },
  read: async (run) => textOf(await replay(run)),
};

const fetchImpl = (input, init) => fetch(input, { ...init, headers: { ...init?.headers, ...headers } });
const peer = await new ClientFactory({ transports: [new JsonRpcTransportFactory({ fetchImpl })] }).createFromUrl(url + "/a2a/default/");
const message = (messageId, $case, value, taskId) => ({ messageId, role: Role.ROLE_USER, taskId, parts: [{ content: { $case, value } }] });
const answerOf = (task) => task.artifacts[0].parts[0].content.value;
const a2a = {
  begin: async (order) => (await peer.sendMessage({ message: message(order, "text", order), configuration: { returnImmediately: true } })).id,
  async wait(id) {
    for await (const { payload } of peer.resubscribeTask({ id })) {
      const { status } = payload.value;
      if (status?.state === TaskState.TASK_STATE_INPUT_REQUIRED) return status.message.parts.find((p) => p.content.$case === "data").content.value;
    }
  },
  watch: async (run) => (await a2a.wait(run)).arguments,
  approve: async (run) => answerOf(await peer.sendMessage({ message: message("yes", "data", { id: (await a2a.wait(run)).id, approved: true }, run) })),
  read: async (id) => answerOf(await peer.getTask({ id })),
};

const doors = { chat, responses, mcp, aisdk, a2a };
const joiners = Object.keys(doors).filter((name) => doors[name].watch);
const routes = Object.keys(doors)
  .flatMap((first) => joiners.flatMap((second) => joiners.map((third) => [first, second, third])))
  .filter((names) => new Set(names).size === 3)
  .map((names) => ({ order: names.join("-"), through: names.map((name) => doors[name]) }));
const answer = (order) => "paid " + JSON.stringify({ order });

const restarts = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
async function stage(name, step) {
  await Promise.all(routes.map((route) => step(route).catch((cause) => Promise.reject(new Error(`${route.order} was not ${name}`, { cause })))));
  console.log(routes.length + " " + name);
  await restarts.next();
}

await stage("begun", async (route) => (route.run = await route.through[0].begin(route.order)));
assert.deepEqual(new Set(await Promise.all(completions.splice(0))), new Set(["cut"]), "a killed stream is no answer");
await stage("watched", async ({ through, run, order }) => assert.deepEqual(await through[1].watch(run), { order }));
await stage("approved", async ({ through, run, order }) => assert.equal(await through[2].approve(run), answer(order)));
await stage("read", async ({ through, run, order }) => {
  assert.equal(await through[0].begin(order), run, "a repeat gets the same run");
  for (const name of joiners) assert.equal(await doors[name].read(run), answer(order), name);
});
const throughChat = routes.filter(({ through }) => through[0] === chat);
assert.deepEqual((await Promise.all(completions)).sort(), throughChat.map(({ order }) => answer(order)).sort());
