package loop

import (
	"fmt"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// A program's hooks may answer a prompt, and may check the model's answer. Either way hook.result
// records the answer as they left it, so a replay needs no hook.
//
// Everyone who follows a run reads its log, so an answer must not be there before it is checked.
// The worker holds it in the store, and llm.response is logged without it.

// maxHookAnswer bounds the bytes of an answer that a hook writes.
const maxHookAnswer = 1 << 20

// offerToHooks lets hooks answer the prompt. It returns nil if the model is to. A fork, and a retry
// that has steps to go on from, are requests for the model.
func offerToHooks(s *State, in Input) Decision {
	origin, out := s.Started.Origin, in.HookOutcome
	switch {
	case !in.HasAnswerHook, s.Started.Parent != nil, s.Started.Compact, len(s.steering.runs) > 0:
		return nil
	case origin != nil && (origin.Kind == events.OriginFork || len(origin.Messages) > 0):
		return nil
	case out == nil:
		return AnswerPrompt{}
	case out.Refused == "" && out.Text == "":
		return nil
	}
	result := hookResult(s, in.Agent, *out, events.HookAnswered)
	result.Spec = in.Agent.Hash
	return Append{result}
}

// needsCheck reports whether hooks must check the run's answer. Once the log says so, that
// holds in a worker that lacks them too. A sub-agent's is checked as well, since it becomes a
// result in the log that the asker follows.
func needsCheck(s *State, in Input) bool {
	return s.checked || in.HasCheckHook
}

// awaitsCheck reports whether the step's response is an answer that hooks have yet to see.
func (st *step) awaitsCheck() bool {
	r := st.response
	return r.Withheld && r.Finish == events.FinishStop && st.hooked == nil
}

// decideCheck has hooks check the held answer, and logs their verdict.
func decideCheck(s *State, in Input) Decision {
	check, out := CheckAnswer{Attempt: s.step.callStart.number}, in.HookOutcome
	switch {
	case out == nil || out.For != check:
		return check
	case out.Text == out.Original:
		return Append{hookResult(s, in.Agent, *out, events.HookAccepted)}
	default:
		return Append{hookResult(s, in.Agent, *out, events.HookReplaced)}
	}
}

// hookResult has the given verdict, unless the hooks refused or what they wrote cannot be used.
func hookResult(s *State, agent *PinnedAgent, out HookOutcome, verdict events.HookVerdict) events.HookResult {
	if out.Refused == "" && verdict != events.HookAccepted {
		out.Refused = faultOfHook(s, agent, out, verdict)
	}
	if out.Refused != "" {
		return events.HookResult{Verdict: events.HookRefused, Reason: out.Refused}
	}
	return events.HookResult{Verdict: verdict, Text: out.Text}
}

// faultOfHook says why a hook's text cannot be the answer, or returns "". If the model's own
// answer failed the schema too, that is the model's fault, and it is asked again as usual.
func faultOfHook(s *State, agent *PinnedAgent, out HookOutcome, verdict events.HookVerdict) string {
	if strings.TrimSpace(out.Text) == "" {
		return "a hook left the answer empty; to refuse one, return an error"
	}
	if len(out.Text) > maxHookAnswer {
		return fmt.Sprintf("a hook's answer has %d bytes, and the limit is %d MiB", len(out.Text), maxHookAnswer>>20)
	}
	schema := outputSchema(s, agent)
	_, fault := resultOf(schema, out.Text)
	_, modelsFault := resultOf(schema, out.Original)
	if fault == nil || verdict == events.HookReplaced && modelsFault != nil {
		return ""
	}
	return "a hook's answer is not valid against output_schema: " + text.Cut(fault.Error(), 4000)
}

// withhold returns a response as a checked run logs it. Text that is no final answer, since it was
// cut short or came with tool calls, is dropped unchecked. Opaque may repeat the text, so it goes too.
func withhold(response events.LLMResponse) events.LLMResponse {
	if len(response.ToolCalls) == 0 {
		response.Reasoning, response.Opaque = "", nil // Providers need them back only with tool calls.
	}
	if response.Text != "" {
		response.Opaque = nil
	}
	response.Text, response.Notes, response.Withheld = "", "", true
	return response
}

// noteHooks makes the hooks' text the step's response, or their refusal its error.
func (st *step) noteHooks(result events.HookResult) {
	response := events.LLMResponse{Finish: events.FinishStop}
	if st.response != nil {
		response = *st.response // Copies of the state share the old one.
	}
	response.Text = result.Text
	st.response, st.hooked = &response, &result
	if result.Verdict == events.HookRefused {
		st.err = &events.Error{Source: events.SourceHook, Message: result.Reason}
	}
}

// hookOutcomeIn returns what the hooks must have said for a result to be logged.
func hookOutcomeIn(result events.HookResult, check CheckAnswer) *HookOutcome {
	out := &HookOutcome{For: check, Text: result.Text, Refused: result.Reason}
	if result.Verdict == events.HookAccepted {
		out.Original = result.Text
	}
	return out
}
