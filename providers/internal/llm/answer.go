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
}

// Add appends to the answer.
func (a *Answer) Add(text, reasoning string) {
	if text == "" && reasoning == "" {
		return
	}
	a.text.WriteString(text)
	a.reasoning.WriteString(reasoning)
	if a.OnDelta != nil {
		a.OnDelta(providers.Delta{Text: text, Reasoning: reasoning})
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

// Receive runs decode on one event. If that adds no words it sends an empty delta,
// so that the stream is not taken to have stalled. Any error but io.EOF and a
// [*providers.Error] means that the event is malformed.
func (a *Answer) Receive(decode func() error) error {
	before := a.text.Len() + a.reasoning.Len()
	err := decode()
	if a.OnDelta != nil && a.text.Len()+a.reasoning.Len() == before {
		a.OnDelta(providers.Delta{})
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

// Unfinished reports whether the last call before the output limit may lack its
// arguments. Empty ones count, since the limit can come before the first.
func Unfinished(call events.ToolCall) bool { return string(call.Arguments) == "{}" }
