package llm

import (
	"errors"
	"io"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

// Answer gathers a model's text and reasoning, and streams them to OnDelta.
type Answer struct {
	// OnDelta may be nil.
	OnDelta func(providers.Delta)
	Usage   events.Usage

	text, reasoning strings.Builder
	// deltas and calls count those that were streamed.
	deltas, calls int
}

// Add appends to the answer.
func (a *Answer) Add(text, reasoning string) {
	if text == "" && reasoning == "" {
		return
	}
	a.text.WriteString(text)
	a.reasoning.WriteString(reasoning)
	a.send(providers.Delta{Text: text, Reasoning: reasoning})
}

// CallProgress is how much of a tool call has been streamed. The zero value is for a new call.
type CallProgress struct {
	index, sent int
	begun       bool
}

// StreamCall streams what is new in a call, given all of it so far. It waits for the name.
func (a *Answer) StreamCall(p *CallProgress, id, name string, arguments []byte) {
	if name == "" || p.begun && len(arguments) <= p.sent {
		return
	}
	if !p.begun {
		p.begun, p.index = true, a.calls
		a.calls++
	}
	piece := string(arguments[p.sent:])
	p.sent = len(arguments)
	a.send(providers.Delta{ToolCall: &events.ToolCallChunk{Index: p.index, CallID: id, Name: name, Arguments: piece}})
}

func (a *Answer) send(delta providers.Delta) {
	a.deltas++
	if a.OnDelta != nil {
		a.OnDelta(delta)
	}
}

// CatchUp appends whatever the whole text and reasoning hold beyond what was added.
func (a *Answer) CatchUp(text, reasoning string) {
	if rest, ok := strings.CutPrefix(reasoning, a.reasoning.String()); ok {
		a.Add("", rest)
	}
	if rest, ok := strings.CutPrefix(text, a.text.String()); ok {
		a.Add(rest, "")
	}
}

// Receive runs decode on one event. If that streams nothing it sends an empty delta,
// so that the stream is not taken to have stalled. Any error but io.EOF and a
// [*providers.Error] means that the event is malformed.
func (a *Answer) Receive(decode func() error) error {
	before := a.deltas
	err := decode()
	if a.deltas == before {
		a.send(providers.Delta{})
	}
	_, classified := errors.AsType[*providers.Error](err)
	if err == nil || classified || errors.Is(err, io.EOF) {
		return err
	}
	return Malformed(err)
}

// Partial returns what has come so far. It has no calls, so none can be run.
func (a *Answer) Partial() events.LLMResponse {
	return events.LLMResponse{Text: a.text.String(), Reasoning: a.reasoning.String(), Usage: a.Usage}
}

// Response returns the whole answer. A filtered one keeps none of its calls.
func (a *Answer) Response(finish events.Finish, calls []events.ToolCall) events.LLMResponse {
	res := a.Partial()
	res.Finish, res.ToolCalls = finish, []events.ToolCall{}
	if finish != events.FinishFiltered {
		res.ToolCalls = append(res.ToolCalls, calls...)
	}
	if finish == events.FinishStop && len(calls) > 0 {
		res.Finish = events.FinishToolCalls
	}
	return res
}

// Finish returns the meaning of a service's reason for stopping, given whether the answer has
// calls. Gateways pass on their upstream's words, so every protocol may bring any vendor's.
// A reason that is not known to end an answer is an error: the text may be half of one.
func Finish(reason string, hasCalls bool) (events.Finish, error) {
	switch strings.ToLower(reason) {
	case "stop", "end_turn", "stop_sequence", "eos", "eos_token", "end", "complete", "completed", "finished", "normal":
		return events.FinishStop, nil
	case "tool_calls", "tool_call", "tool_use", "function_call":
		if !hasCalls {
			return "", Incomplete("the model stopped to call a tool, and the service sent no call (check the server's tool parser)")
		}
		return events.FinishToolCalls, nil
	case "length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded":
		return events.FinishLength, nil
	case "content_filter", "content_filtered", "refusal", "safety", "sensitive", "recitation", "prohibited_content", "blocklist", "guardrail_intervened":
		return events.FinishFiltered, nil
	case "abort", "aborted", "cancelled", "canceled":
		return "", Incomplete("the service gave up on the answer: %s", reason)
	case "error", "timeout", "network_error", "insufficient_system_resource":
		return "", Unavailable("the service gave up on the answer: %s", reason)
	}
	return "", Incomplete("the service ended the answer with the reason %q, which is not known to mean that it is whole", reason)
}

// Unfinished reports whether the last call before the output limit may lack its
// arguments. Empty ones count, since the limit can come before the first.
func Unfinished(call events.ToolCall) bool { return string(call.Arguments) == "{}" }
