package telemetry

import (
	"cmp"
	"encoding/json"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// These spans follow OpenTelemetry's conventions for generative AI.

// maxTextBytes bounds a piece of text, so that no batch outgrows what a collector takes.
const maxTextBytes = 16 << 10

// textAttr is an attribute of any text. One byte that is not UTF-8 would fail its whole batch.
func textAttr(key, value string) attribute.KeyValue {
	return attribute.String(key, text.Cut(strings.ToValidUTF8(value, "\uFFFD"), maxTextBytes))
}

func operation(name string) attribute.KeyValue {
	return attribute.String("gen_ai.operation.name", name)
}

func (s *spans) agent(p loop.Progress, ended events.RunEnded) span {
	out := span{
		id: runID(p.Event.Run), name: "invoke_agent " + label(p.Event.Agent, p.Known), kind: trace.SpanKindInternal, from: p.First.Time, to: p.Event.Time,
		// Tokens are left to the model calls, or a backend that sums them would count each twice.
		attrs: []attribute.KeyValue{operation("invoke_agent"), textAttr("keel.run.status", string(ended.Status)), attribute.Float64("keel.run.dollars", ended.Usage.Dollars)},
	}
	switch {
	case ended.Error != nil:
		out.fault, out.message = string(ended.Error.Source), ended.Error.Message
	case ended.Status != events.StatusCompleted && ended.Status != events.StatusCancelled:
		out.fault = string(ended.Status)
	}
	if started, _ := p.First.Data.(events.RunStarted); s.content {
		out.content = append(out.content,
			message{Role: "user", Parts: parts("text", started.Input)}.as("gen_ai.input.messages"),
			message{Role: "assistant", Parts: parts("text", ended.Output), Finish: string(ended.Status)}.as("gen_ai.output.messages"))
	}
	return out
}

func (s *spans) chat(p loop.Progress) span {
	provider, model, _ := strings.Cut(strings.ToValidUTF8(p.Attempt.Model, "\uFFFD"), "/")
	out := span{
		id: workID(p.Event.Run, p.Attempt.Work), name: "chat " + text.Prefix(model, maxModelName), kind: trace.SpanKindClient, from: p.Attempt.Began, to: p.Event.Time,
		fault: p.Attempt.Fault, message: p.Attempt.Message,
		attrs: []attribute.KeyValue{
			operation("chat"), textAttr("gen_ai.provider.name", provider), textAttr("gen_ai.request.model", model), attribute.Int("keel.step", p.Event.Step),
		},
	}
	if out.fault != "" {
		return out
	}
	usage := p.Attempt.Usage
	if usage.Estimated {
		out.attrs = append(out.attrs, attribute.Bool("keel.usage.estimated", true))
	}
	out.attrs = append(out.attrs,
		attribute.Int("gen_ai.usage.input_tokens", usage.Input), attribute.Int("gen_ai.usage.output_tokens", usage.Output),
		attribute.Int("gen_ai.usage.cache_read.input_tokens", usage.Cached), attribute.Int("gen_ai.usage.cache_creation.input_tokens", usage.CacheWrite))
	response, isStep := p.Event.Data.(events.LLMResponse)
	if !isStep {
		out.attrs = append(out.attrs, attribute.Bool("keel.compaction", true))
		return out
	}
	out.attrs = append(out.attrs, attribute.StringSlice("gen_ai.response.finish_reasons", []string{string(response.Finish)}))
	if s.content {
		answer := message{Role: "assistant", Parts: append(parts("reasoning", response.Reasoning), parts("text", response.Text)...), Finish: string(response.Finish)}
		for _, call := range response.ToolCalls {
			answer.Parts = append(answer.Parts, part{Type: "tool_call", ID: call.CallID, Name: call.Name})
		}
		out.content = append(out.content, answer.as("gen_ai.output.messages"))
	}
	return out
}

func (s *spans) tool(p loop.Progress, call loop.SettledCall) span {
	name := label(call.Name, call.Known)
	out := span{
		id: workID(p.Event.Run, loop.Work{Call: call.CallID}), name: "execute_tool " + name, kind: trace.SpanKindInternal,
		from: cmp.Or(call.Dispatched, call.Ended), to: call.Ended,
		attrs: []attribute.KeyValue{
			operation("execute_tool"), textAttr("gen_ai.tool.name", name), textAttr("gen_ai.tool.call.id", call.CallID),
			textAttr("gen_ai.tool.type", "function"), attribute.Int("keel.step", p.Event.Step),
		},
	}
	if call.Result.Status != events.ToolOK {
		out.fault, out.message = string(call.Result.Status), text.Cut(call.Result.Output, maxTextBytes)
	}
	if s.content {
		out.content = append(out.content,
			textAttr("gen_ai.tool.call.arguments", cmp.Or(call.RawArguments, string(call.Arguments))), textAttr("gen_ai.tool.call.result", call.Result.Output))
	}
	return out
}

// approval is the wait for a person, for which the conventions have no span.
func approval(p loop.Progress, call loop.SettledCall) span {
	return span{
		id: approvalID(p.Event.Run, call.CallID), name: "await_approval " + call.Name, kind: trace.SpanKindInternal,
		from: call.Asked, to: cmp.Or(call.Answered, call.Ended),
		attrs: []attribute.KeyValue{textAttr("gen_ai.tool.call.id", call.CallID), attribute.Bool("keel.approved", call.Approval != nil && call.Approval.Approved)},
	}
}

type message struct {
	Role   string `json:"role"`
	Parts  []part `json:"parts"`
	Finish string `json:"finish_reason,omitempty"`
}

type part struct {
	Type    string `json:"type"`
	Content string `json:"content,omitempty"`
	ID      string `json:"id,omitempty"`
	Name    string `json:"name,omitempty"`
}

func parts(kind, content string) []part {
	if content == "" {
		return []part{}
	}
	return []part{{Type: kind, Content: text.Cut(content, maxTextBytes)}}
}

func (m message) as(key string) attribute.KeyValue {
	encoded, _ := json.Marshal([]message{m}) // It holds only strings.
	return attribute.String(key, string(encoded))
}
