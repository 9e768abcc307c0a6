// LangGraph.js with its SQLite checkpointer. This mirrors the Go package internal/work.
import { randomUUID } from "node:crypto";
import { join } from "node:path";
import { createInterface } from "node:readline";

import { BaseChatModel } from "@langchain/core/language_models/chat_models";
import { AIMessageChunk, HumanMessage } from "@langchain/core/messages";
import { ChatGenerationChunk } from "@langchain/core/outputs";
import { tool } from "@langchain/core/tools";
import { END, MessagesAnnotation, START, StateGraph } from "@langchain/langgraph";
import { SqliteSaver } from "@langchain/langgraph-checkpoint-sqlite";
import { ToolNode, toolsCondition } from "@langchain/langgraph/prebuilt";
import { z } from "zod";

// With callbacks in the background, concurrent runs lose their streamed chunks.
process.env.LANGCHAIN_CALLBACKS_BACKGROUND = "false";

const tokens = Array.from({ length: 20 }, (_, i) => `tok${String(i).padStart(2, "0")} `);
const lines = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
const { Dir, Flush, Shape } = JSON.parse((await lines.next()).value);

class Model extends BaseChatModel {
  _llmType() {
    return "instant";
  }

  async _generate() {
    throw new Error("the model was called without streaming");
  }

  async *_streamResponseChunks(messages, _options, run) {
    const results = messages.filter((m) => m.getType() === "tool");
    const n = results.length;
    if (messages[0].content !== Shape.Input || (n > 0 && results[n - 1].content !== `hello ${n - 1}${Shape.Padding}`)) {
      throw new Error("the model was given a wrong history");
    }
    const call = { id: `call_${n}`, index: 0, name: "echo", args: JSON.stringify({ text: `hello ${n}` }) };
    const deltas = n < Shape.Calls ? [{ content: "", tool_call_chunks: [call] }] : tokens.map((content) => ({ content }));
    for (const delta of deltas) {
      const chunk = new ChatGenerationChunk({ text: delta.content, message: new AIMessageChunk(delta) });
      yield chunk;
      await run?.handleLLMNewToken(delta.content, undefined, undefined, undefined, undefined, { chunk });
    }
  }
}

const checkpointer = SqliteSaver.fromConnString(join(Dir, "checkpoints.db"));
checkpointer.setup();
checkpointer.db.pragma(`synchronous=${Flush ? "FULL" : "OFF"}`);

const model = new Model({});
const echo = tool(({ text }) => text + Shape.Padding, { name: "echo", description: "Repeats text.", schema: z.object({ text: z.string() }) });
const graph = new StateGraph(MessagesAnnotation)
  .addNode("model", async ({ messages }) => ({ messages: [await model.invoke(messages)] }))
  .addNode("tools", new ToolNode([echo]))
  .addEdge(START, "model")
  .addConditionalEdges("model", toolsCondition, ["tools", END])
  .addEdge("tools", "model")
  .compile({ checkpointer });

async function run() {
  const config = { configurable: { thread_id: randomUUID() }, streamMode: "messages", durability: "sync" };
  let answer = "";
  for await (const [message] of await graph.stream({ messages: [new HumanMessage(Shape.Input)] }, config)) {
    if (message.getType() === "ai") answer += message.content;
  }
  if (answer !== tokens.join("")) throw new Error(`a run answered ${JSON.stringify(answer)}`);
}

async function load({ AtOnce, For }) {
  const now = () => Math.round(performance.now() * 1e6);
  const start = now();
  const took = [];
  const caller = async () => {
    do {
      const began = now();
      await run();
      took.push(now() - began);
    } while (now() - start < For);
  };
  await Promise.all(Array.from({ length: AtOnce }, caller));
  const Elapsed = now() - start;
  took.sort((a, b) => a - b);
  const rank = (p) => took[Math.ceil(p * took.length) - 1];
  return { Count: took.length, Elapsed, P50: rank(0.5), P99: rank(0.99) };
}

console.log("{}");
for await (const line of lines) console.log(JSON.stringify(await load(JSON.parse(line))));
