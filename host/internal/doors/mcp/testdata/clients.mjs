// Uses the door with both generations of the TypeScript SDK, and prints each version that it spoke.
import assert from "node:assert/strict";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { Client as OldClient } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport as OldTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { ElicitRequestSchema } from "@modelcontextprotocol/sdk/types.js";

const [url, key] = process.argv.slice(2);
const info = { name: "test", version: "1" };
const capabilities = { elicitation: { form: {} } };
const options = { requestInit: { headers: { Authorization: `Bearer ${key}` } } };

const fillIn = ({ params }) => ({ action: "accept", content: params.requestedSchema.properties.approve ? { approve: true } : { answer: "blue" } });

async function exercise(client, call) {
  assert.ok((await client.listTools()).tools.some((tool) => tool.name === "default"));
  const ask = (task, extra) => call({ name: "default", arguments: { task } }, extra);

  const answer = await ask("hello there");
  assert.equal(answer.content[0].text, "hello there");
  assert.equal(answer.structuredContent.status, "completed");
  assert.equal((await ask("call close ask_user")).content[0].text, "Done.");
  assert.equal((await ask("fail")).isError, true);
  await assert.rejects(call({ name: "nobody", arguments: {} }), /unknown tool/);

  const stop = new AbortController();
  let run;
  const onprogress = ({ message }) => {
    run ??= message.replace("Run ", "");
    if (message === "Wait") stop.abort();
  };
  await assert.rejects(ask("hang", { signal: stop.signal, onprogress }));
  assert.equal((await call({ name: "keel_result", arguments: { run } })).structuredContent.status, "cancelled");
  await client.close();
}

for (const mode of [{ pin: "2026-07-28" }, "legacy"]) {
  const client = new Client(info, { capabilities, versionNegotiation: { mode } });
  client.setRequestHandler("elicitation/create", fillIn);
  await client.connect(new StreamableHTTPClientTransport(new URL(url), options));
  console.log("client", client.getNegotiatedProtocolVersion());
  await exercise(client, (params, extra) => client.callTool(params, extra));
}

const client = new OldClient(info, { capabilities });
const transport = new OldTransport(new URL(url), options);
client.setRequestHandler(ElicitRequestSchema, fillIn);
await client.connect(transport);
console.log("sdk", transport.protocolVersion);
await exercise(client, (params, extra) => client.callTool(params, undefined, extra));
