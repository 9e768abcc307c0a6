// A page with useChat, without React: the same class, transport and conditions for sending by itself.
import { setTimeout } from "node:timers/promises";

export const settings = JSON.parse(process.argv[2]);
const ai = await import("ai" + settings.version);

class State {
  status = "ready";
  constructor(messages) { this.messages = messages; }
  pushMessage = (m) => (this.messages = [...this.messages, structuredClone(m)]);
  popMessage = () => (this.messages = this.messages.slice(0, -1));
  replaceMessage = (i, m) => (this.messages = this.messages.with(i, structuredClone(m)));
  snapshot = (value) => structuredClone(value);
}

export class Page extends ai.AbstractChat {
  // run makes resumeStream() name a run, and transport adds to the transport's options.
  constructor({ agent = "default", key = settings.ann, messages = [], run, transport, ...options } = {}) {
    const posts = [], finishes = [];
    super({
      state: new State(messages),
      transport: new ai.DefaultChatTransport({
        api: `${settings.url}/v1/agents/${agent}/ui`,
        headers: { Authorization: "Bearer " + key, Connection: "close" },
        fetch: (url, init) => (init.body && posts.push(init.body), fetch(url, init)),
        prepareReconnectToStreamRequest: run && (({ api, id }) => ({ api: `${api}/${id}/stream?run=${run}` })),
        ...transport,
      }),
      sendAutomaticallyWhen: (chat) =>
        ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat) || ai.lastAssistantMessageIsCompleteWithToolCalls(chat),
      onFinish: (finish) => finishes.push(finish),
      ...options,
    });
    Object.assign(this, { posts, finishes });
  }

  get text() { return this.partsOf("text").map((p) => p.text).join("|"); }
  get metadata() { return this.lastMessage?.metadata ?? {}; }
  get tools() { return this.lastMessage.parts.filter(ai.isToolUIPart); }
  partsOf(type) { return this.lastMessage?.role === "assistant" ? this.lastMessage.parts.filter((p) => p.type === type) : []; }
  tool(name) { return this.tools.find((p) => (p.toolName ?? p.type.slice(5)) === name); }

  say(text, options) { return this.sendMessage({ text }, options); }
  approve(name, approved = true, reason) { return this.addToolApprovalResponse({ id: this.tool(name).approval.id, approved, reason }); }
  output(name, output) { return this.addToolOutput({ tool: name, toolCallId: this.tool(name).toolCallId, output }); }

  // settled waits until the page has had so many responses, and is idle.
  settled(responses) { return until(() => this.finishes.length >= responses && ["ready", "error"].includes(this.status)); }
  // validate checks the messages as an app does before it stores them.
  validate() { return ai.validateUIMessages({ messages: this.messages }); }
}

// until has no deadline of its own: the Go test ends the process.
export async function until(condition) {
  while (!(await condition())) await setTimeout(5);
}

export const control = (path) => fetch(settings.control + path);
export const release = (prompt) => control("/release?prompt=" + encodeURIComponent(prompt));
export const seen = async () => (await control("/seen")).json();

// heard is the model's last request, without the system prompt.
export const heard = async () => (await seen()).last.messages.filter((m) => m.role !== "system").map((m) => m.content);

export function keel(key, method, path, body, headers) {
  return fetch(settings.url + path, { method, body, headers: { Authorization: "Bearer " + key, Connection: "close", ...headers } });
}

export const statusOf = async (run) => (await (await keel(settings.operator, "GET", "/v1/runs/" + run)).json()).status;
