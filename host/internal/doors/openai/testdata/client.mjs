// Uses both doors through the npm SDK. It prints "release" when the model may go on.
import assert from "node:assert/strict";
import OpenAI from "openai";

const [baseURL, apiKey] = process.argv.slice(2);
const openai = new OpenAI({ baseURL, apiKey });
const model = "default";
const user = (content) => [{ role: "user", content }];
const weather = { name: "weather", description: "Tells the weather.", parameters: { type: "object" } };

async function chat() {
  assert.deepEqual((await openai.models.list()).data.map((m) => m.id), ["default", "helper"]);
  const whole = await openai.chat.completions.create({ model, messages: user("hi there") });
  assert.equal(whole.choices[0].message.content, "hi there");
  assert.equal(whole.usage.total_tokens, 110);

  const stream = openai.chat.completions.stream({ model, messages: user("one two three"), stream_options: { include_usage: true } });
  const streamed = await stream.finalChatCompletion();
  assert.equal(streamed.choices[0].message.content, "one two three");
  assert.equal(streamed.usage.total_tokens, 110);

  for (const stream of [false, true]) {
    let ran = 0;
    const tool = { type: "function", function: { ...weather, parse: JSON.parse, function: ({ amount }) => `${amount + ran++} degrees` } };
    const runner = openai.chat.completions.runTools({ model, stream, messages: user("call weather"), tools: [tool] });
    assert.equal(await runner.finalContent(), "Done.");
    assert.equal(ran, 1);
  }

  await assert.rejects(openai.chat.completions.create({ model: "nobody", messages: user("hi") }), OpenAI.NotFoundError);
  await assert.rejects(openai.chat.completions.stream({ model, messages: user("fail") }).finalChatCompletion(), /the model gave no answer/);

  // The first answer is lost, and the SDK repeats the request by itself.
  let tries = 0;
  const lossy = async (...request) => {
    const answer = await fetch(...request);
    return tries++ === 0 ? new Response(await answer.text(), { status: 502, headers: { "retry-after-ms": "1" } }) : answer;
  };
  const repeated = await new OpenAI({ baseURL, apiKey, fetch: lossy }).chat.completions.create({ model, messages: user("call lookup") });
  assert.equal(repeated.choices[0].message.content, "Done.");
  assert.equal(tries, 2);
  console.log("chat");
}

async function responses() {
  const first = await openai.responses.create({ model, input: "hi there" });
  assert.equal(first.output_text, "hi there");
  const thought = await openai.responses.stream({ model, input: "think", previous_response_id: first.id }).finalResponse();
  assert.deepEqual(thought.output.map((item) => item.type), ["reasoning", "message"]);
  assert.equal(thought.output_text, "Thought.");

  const format = { type: "json_schema", name: "n", schema: { type: "object" } };
  assert.deepEqual((await openai.responses.parse({ model, input: '```json\n{"a": 1}\n```', text: { format } })).output_parsed, { a: 1 });

  const paused = await openai.responses.stream({ model, input: "call weather close", tools: [{ type: "function", ...weather }] }).finalResponse();
  const [call, approval] = paused.output;
  assert.deepEqual([call.type, call.arguments, approval.type], ["function_call", '{"amount":7}', "mcp_approval_request"]);
  const input = [
    { type: "function_call_output", call_id: call.call_id, output: "warm" },
    { type: "mcp_approval_response", approval_request_id: approval.id, approve: true },
  ];
  const done = await openai.responses.stream({ model, input, previous_response_id: paused.id }).finalResponse();
  assert.deepEqual(done.output.map((item) => item.type), ["mcp_call", "message"]);
  assert.deepEqual((await openai.responses.retrieve(done.id)).output_text, "Done.");

  assert.equal((await openai.responses.stream({ model, input: "fail" }).finalResponse()).status, "failed");
  console.log("responses");
}

async function resume() {
  const { id } = await openai.responses.create({ model, input: "hang", background: true });
  let text = "";
  let last;
  for await (const event of openai.responses.stream({ response_id: id })) {
    last = event.sequence_number;
    if (event.type === "response.output_text.delta") {
      text += event.delta;
      break;
    }
  }
  console.log("release");
  const rest = openai.responses.stream({ response_id: id, starting_after: last });
  rest.on("response.output_text.delta", (event) => (text += event.delta));
  assert.equal((await rest.finalResponse()).status, "completed");
  assert.equal(text, "Wait no more.");
  console.log("resumed");
}

await chat();
await responses();
await resume();
