import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  generateId,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  lastAssistantMessageIsCompleteWithToolCalls,
} from "ai";
import { useEffect } from "react";
import { createRoot } from "react-dom/client";

/** @typedef {{ask_user: {input: {question: string, options?: string[]}, output: string}}} Tools */
/** @typedef {import("ai").UIMessage<{status: string}, {}, Tools>} Message */
/** @typedef {import("@ai-sdk/react").UseChatHelpers<Message>} Chat */

// The tab keeps its chat through a reload.
/** @type {{id: string, messages: Message[]}} */
const saved = JSON.parse(sessionStorage.getItem("chat") ?? "null") ?? { id: generateId(), messages: [] };

// An answer's id is its run's. Naming it fetches the rest even if the run has ended meanwhile.
/** @param {Message[]} messages */
function unfinishedRun(messages) {
  const last = messages.at(-1);
  return ["running", "waiting"].includes(last?.metadata?.status ?? "") ? last?.id : undefined;
}

/** @type {DefaultChatTransport<Message>} */
const transport = new DefaultChatTransport({
  api: "/v1/agents/shop/ui",
  prepareReconnectToStreamRequest: ({ api, id }) => ({ api: `${api}/${id}/stream?run=${unfinishedRun(saved.messages) ?? ""}` }),
});

function App() {
  const chat = useChat({
    ...saved,
    transport,
    resume: true,
    sendAutomaticallyWhen: (state) =>
      lastAssistantMessageIsCompleteWithApprovalResponses(state) || lastAssistantMessageIsCompleteWithToolCalls(state),
  });
  useEffect(() => {
    saved.messages = chat.messages;
    sessionStorage.setItem("chat", JSON.stringify(saved));
  }, [chat.messages]);

  const run = unfinishedRun(chat.messages);
  async function cancel() {
    await chat.stop(); // That only stops listening.
    await fetch(`/v1/runs/${run}/cancel`, { method: "POST" });
    await chat.resumeStream();
  }
  return (
    <>
      <h1>Hammock shop</h1>
      <div role="log">
        {chat.messages.map((message) => (
          <article key={message.id} className={message.role}>
            {message.parts.map((part, i) => <Part key={i} part={part} chat={chat} />)}
            {message.metadata?.status === "cancelled" && <p className="aside">Cancelled.</p>}
          </article>
        ))}
      </div>
      {chat.error && (
        <p role="alert">
          {chat.error.message}
          <button onClick={() => (run ? chat.resumeStream() : chat.regenerate())}>Try again</button>
        </p>
      )}
      <Field label="Message" disabled={chat.status === "submitted" || chat.status === "streaming"} send={(text) => chat.sendMessage({ text })} />
      {run && <button onClick={cancel}>Cancel</button>}
    </>
  );
}

/** @param {{part: Message["parts"][number], chat: Chat}} props */
function Part({ part, chat }) {
  switch (part.type) {
    case "text":
      return <p>{part.text}</p>;
    case "reasoning":
      return <p className="aside">{part.text}</p>;
    case "tool-ask_user": {
      if (part.state !== "input-available") return <p className="aside">{part.input?.question} {part.output}</p>;
      /** @param {string} output */
      const answer = (output) => chat.addToolOutput({ tool: "ask_user", toolCallId: part.toolCallId, output });
      return (
        <>
          <p>
            {part.input.question}
            {part.input.options?.map((option) => <button key={option} onClick={() => answer(option)}>{option}</button>)}
          </p>
          {!part.input.options && <Field label="Answer" send={answer} />}
        </>
      );
    }
    case "dynamic-tool": {
      const call = `${part.toolName} ${JSON.stringify(part.input)}`;
      if (part.state !== "approval-requested") return <p className="aside">{call}: {part.state}</p>;
      const { id } = part.approval;
      return (
        <p>
          {call}
          <button onClick={() => chat.addToolApprovalResponse({ id, approved: true })}>Approve</button>
          <button onClick={() => chat.addToolApprovalResponse({ id, approved: false })}>Deny</button>
        </p>
      );
    }
  }
  return null;
}

/** @param {{label: string, disabled?: boolean, send: (text: string) => void}} props */
function Field({ label, disabled, send }) {
  return (
    <form action={(fields) => { send(String(fields.get("text"))); }}>
      <input name="text" aria-label={label} placeholder={label} autoComplete="off" autoFocus required />
      <button disabled={disabled}>Send</button>
    </form>
  );
}

createRoot(/** @type {HTMLElement} */ (document.querySelector("main"))).render(<App />);
