// Uses the door with the JavaScript SDK.
import assert from "node:assert/strict";
import { Role, TaskState } from "@a2a-js/sdk";
import { ClientFactory, JsonRpcTransportFactory } from "@a2a-js/sdk/client";

const [url, key] = process.argv.slice(2);
const fetchImpl = (input, init) => fetch(input, { ...init, headers: { ...init?.headers, Authorization: `Bearer ${key}` } });
const client = await new ClientFactory({ transports: [new JsonRpcTransportFactory({ fetchImpl })] }).createFromUrl(url);

const message = ($case, value, taskId) => ({ message: { messageId: crypto.randomUUID(), role: Role.ROLE_USER, taskId, parts: [{ content: { $case, value } }] } });
const answerOf = (task) => task.artifacts[0].parts[0].content.value;

assert.equal((await client.getAgentCard()).name, "default");
const first = await client.sendMessage(message("text", "hello there"));
assert.equal(first.status.state, TaskState.TASK_STATE_COMPLETED);
assert.equal(answerOf(await client.getTask({ id: first.id })), "hello there");
assert.equal((await client.listTasks({ contextId: first.contextId, status: TaskState.TASK_STATE_UNSPECIFIED })).tasks[0].id, first.id);

let text = "";
let state;
for await (const { payload } of client.sendMessageStream(message("text", "one two three"))) {
  if (payload.$case === "artifactUpdate") text = (payload.value.append ? text : "") + payload.value.artifact.parts[0].content.value;
  else state = payload.value.status.state;
}
assert.deepEqual([text, state], ["one two three", TaskState.TASK_STATE_COMPLETED]);

const closing = await client.sendMessage(message("text", "call close"));
assert.equal(closing.status.state, TaskState.TASK_STATE_INPUT_REQUIRED);
const { id } = closing.status.message.parts[1].content.value;
assert.equal(answerOf(await client.sendMessage(message("data", { id, approved: true }, closing.id))), "Done.");

const asking = await client.sendMessage(message("text", "call ask_user"));
assert.equal(answerOf(await client.sendMessage(message("text", "blue", asking.id))), "Done.");

const hanging = await client.sendMessage({ ...message("text", "hang"), configuration: { returnImmediately: true } });
let cancel;
for await (const { payload } of client.resubscribeTask({ id: hanging.id })) {
  cancel ??= client.cancelTask({ id: hanging.id });
  state = payload.value.status?.state;
}
await cancel;
assert.equal(state, TaskState.TASK_STATE_CANCELED);

await assert.rejects(client.getTask({ id: "nothing" }), { name: /TaskNotFound/ });
console.log("ok");
