package aisdk

import (
	"cmp"
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/internal/text"
)

// A call that Keel runs is a part of the type "dynamic-tool". One that the page answers has the type
// "tool-NAME". The page's onToolCall runs for each part that is not providerExecuted, so only a call
// that waits for the page at this moment is sent without that mark, and a replay runs no tool again.

// answerPrefix begins the id of a second part for one call. A call that has been shown as Keel's own
// needs one if it then asks a question, or turns out after its approval to be the page's.
const answerPrefix = "answer:"

func (m *message) part(id string) *part {
	i := slices.IndexFunc(m.calls, func(p *part) bool { return p.ToolCallID == id })
	if i < 0 {
		return nil
	}
	return m.calls[i]
}

// show adds a call's part, or replaces its input.
func (m *message) show(c chunk) *part {
	m.endText()
	c.Type, c.Input = "tool-input-available", parsable(c.Input)
	m.send(c)
	p := m.part(c.ToolCallID)
	if p == nil {
		p = &part{ToolCallID: c.ToolCallID, Type: "tool-" + c.ToolName}
		m.calls = append(m.calls, p)
	}
	if c.Dynamic {
		p.Type = dynamicPart
	}
	p.State, p.ProviderExecuted = inputAvailable, c.ProviderExecuted
	return p
}

func (m *message) showAsKeels(call doors.Call, dynamic bool) *part {
	return m.show(chunk{ToolCallID: call.ID, ToolName: call.Name, Input: call.Arguments, Dynamic: dynamic, ProviderExecuted: true})
}

func (m *message) called(call doors.Call) {
	if m.part(call.ID) == nil && !call.ByCaller() {
		m.showAsKeels(call, true)
	}
}

// noOutput is why a call has no output, for a caller who is not shown the tool's own words.
var noOutput = map[events.ToolStatus]string{
	events.ToolDenied:  "The call was not allowed.",
	events.ToolUnknown: "The call did not report back, and may or may not have had its effect.",
}

func (m *message) returned(call doors.Call) {
	p := m.part(call.ID)
	if p == nil {
		p = m.showAsKeels(call, !call.ByCaller())
	}
	switch answered := !p.ProviderExecuted; {
	case answered && p.State == outputAvailable && call.Status == events.ToolOK && (call.Output == "" || call.Output == p.output()):
	case answered && p.State == outputError && call.Status == events.ToolError:
	case call.Status == events.ToolOK:
		m.finishCall(p, outputAvailable, chunk{Output: asOutput(call.Output)})
	case call.Status == events.ToolDenied && p.Approval.ID != "": // Pages expect an approval in such a part.
		m.finishCall(p, outputDenied, chunk{})
	default:
		m.finishCall(p, outputError, chunk{ErrorText: cmp.Or(call.Output, noOutput[call.Status], "The call failed.")})
	}
}

// asOutput passes an object or an array on as such, and other output as a string. What the caller may not see is null.
func asOutput(output string) json.RawMessage {
	raw, trimmed := []byte(output), strings.TrimSpace(output)
	switch {
	case output == "":
		return json.RawMessage("null")
	case (strings.HasPrefix(trimmed, "{") || strings.HasPrefix(trimmed, "[")) && json.Valid(raw) && !text.TooDeep(raw):
		return parsable(raw)
	}
	return quote(output)
}

var prototypeKey = regexp.MustCompile(`"__proto__"\s*:|"constructor"\s*:\s*\{[\s\S]*"prototype"\s*:`)

// parsable turns JSON into a string if it has a key that the SDK's parser refuses, which would break every replay of the message.
func parsable(raw json.RawMessage) json.RawMessage {
	if prototypeKey.Match(raw) {
		return quote(string(raw))
	}
	return raw
}

func quote(s string) json.RawMessage {
	quoted, _ := json.Marshal(s) // A string always encodes.
	return quoted
}

func (m *message) finishCall(p *part, state string, c chunk) {
	c.Type, c.ToolCallID, c.ProviderExecuted = "tool-"+state, p.ToolCallID, true
	m.send(c)
	p.State, p.ProviderExecuted = state, true
}

// closeCalls ends the parts that get no result of their own, which are those of a sub-agent's waits.
func (m *message) closeCalls() {
	for _, p := range m.calls {
		m.closeCall(p, json.RawMessage("null"))
	}
}

func (m *message) closeCall(p *part, output json.RawMessage) {
	switch {
	case p.State == approvalResponded && !p.Approval.Approved:
		m.finishCall(p, outputDenied, chunk{})
	case p.State == inputAvailable, p.State == approvalRequested, p.State == approvalResponded:
		m.finishCall(p, outputAvailable, chunk{Output: output})
	}
}

// ask puts the waits to the page, and leaves the step's other parts so that the SDK's conditions for
// sendAutomaticallyWhen hold once the page has answered, and no sooner.
func (m *message) ask(waits []doors.Wait) {
	var asked []*part
	for _, w := range waits {
		if w.Kind == doors.Approval {
			asked = append(asked, m.askApproval(w))
		} else {
			asked = append(asked, m.askOutput(w))
		}
	}
	for _, p := range m.calls {
		switch {
		case slices.Contains(asked, p):
		// The page's earlier answers would count as new.
		case !p.ProviderExecuted && p.State == outputAvailable:
			m.finishCall(p, outputAvailable, chunk{Output: json.RawMessage(cmp.Or(string(p.Output), "null"))})
		case !p.ProviderExecuted && p.State == outputError:
			m.finishCall(p, outputError, chunk{ErrorText: cmp.Or(p.ErrorText, "The call failed.")})
		// A call with no output, such as a sub-agent's or a long job, would keep an approval from being sent. Its result replaces this.
		default:
			m.closeCall(p, json.RawMessage(`{"status":"running"}`))
		}
	}
}

func (m *message) askApproval(w doors.Wait) *part {
	if p := m.part(w.ID); p != nil && p.State == approvalRequested {
		return p // To ask again would undo an answer that was given while this streamed.
	}
	p := m.showAsKeels(w.Call, !w.ByCaller())
	m.send(chunk{Type: "tool-approval-request", ToolCallID: w.ID, ApprovalID: w.ID, Reason: w.Reason})
	p.State, p.Approval.ID = approvalRequested, w.ID
	return p
}

func (m *message) askOutput(w doors.Wait) *part {
	c := chunk{ToolCallID: w.ID}
	c.ToolName, c.Input = w.AsCall()
	if p := m.part(w.ID); p != nil && p.ProviderExecuted {
		c.ToolCallID = answerPrefix + w.ID
	}
	if p := m.part(c.ToolCallID); p != nil {
		return p // To ask again would run the page's tool again.
	}
	return m.show(c)
}
