package auth

import (
	"context"
	"encoding/json"
	"iter"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
)

// This file is what a caller who may not [Inspect] sees: the conversation. Each value is built
// anew from the fields that are named here, so a new field or type of event is hidden until it is added.
//
// A tool's output is left out, and an error's message replaced, since either can repeat state,
// bound arguments or a skill's text. A call has its arguments as the model wrote them.

// showEvents yields the zero Event in place of one that is out of the caller's reach or view.
func (c *Client) showEvents(ctx context.Context, all iter.Seq2[events.Event, error], reaches func(events.Event) (bool, error)) iter.Seq2[events.Event, error] {
	if c.id.may(Administer) {
		return all
	}
	view := &conversation{keel: c.keel}
	return filter(all, func(e events.Event) (shown events.Event, keep bool, err error) {
		reached, err := reaches(e)
		switch {
		case err != nil, !reached:
		case c.id.may(Inspect):
			return e, true, nil
		default:
			shown, err = view.event(ctx, e)
		}
		// A chunk is in memory anyway, so no reader needs to hear of a hidden one.
		return shown, shown.Data != nil || e.Type() != events.TypeLLMChunk, err
	})
}

// conversation is a user's view of a stream of events.
type conversation struct {
	keel *keel.Client
	// calls is those of the last answer that was seen, which was in this run.
	run   string
	calls []events.ToolCall
}

// event returns the zero Event for one that is not part of the conversation.
func (v *conversation) event(ctx context.Context, e events.Event) (events.Event, error) {
	var data events.Data
	var err error
	switch d := e.Data.(type) {
	case events.LLMResponse:
		v.run, v.calls = e.Run, d.ToolCalls
		data = events.LLMResponse{
			Text: d.Text, Reasoning: d.Reasoning, Notes: d.Notes, ToolCalls: userCalls(d.ToolCalls), Finish: d.Finish, Usage: d.Usage, Withheld: d.Withheld,
		}
	case events.ToolCall:
		call := events.ToolCall{CallID: d.CallID, Name: d.Name, ChildRun: d.ChildRun, Client: d.Client}
		call.Arguments, err = v.arguments(ctx, e.Run, d.CallID)
		data = call
	case events.ApprovalRequested:
		data, err = v.approval(ctx, e.Run, d)
	default:
		data = userData(d)
	}
	if data == nil || err != nil {
		return events.Event{}, err
	}
	return events.Event{Ref: e.Ref, Sequence: e.Sequence, Step: e.Step, Time: e.Time, ParentRun: e.ParentRun, Data: data}, nil
}

func (v *conversation) approval(ctx context.Context, run string, d events.ApprovalRequested) (events.ApprovalRequested, error) {
	arguments, err := v.arguments(ctx, run, d.CallID)
	return events.ApprovalRequested{CallID: d.CallID, Name: d.Name, Arguments: arguments, Self: d.Self, Expires: d.Expires}, err
}

// arguments returns what the model wrote for a call, which has nothing that was bound or that
// middleware added. It reads the run's log unless the call is from the last answer that it saw.
func (v *conversation) arguments(ctx context.Context, run, callID string) (json.RawMessage, error) {
	if arguments := argumentsIn(v.calls, callID); v.run == run && arguments != nil {
		return arguments, nil
	}
	reading, cancel := withoutValues(ctx)
	defer cancel()
	for e, err := range v.keel.Events(reading, run) {
		if err != nil {
			return nil, err
		}
		response, _ := e.Data.(events.LLMResponse)
		if arguments := argumentsIn(response.ToolCalls, callID); arguments != nil {
			v.run, v.calls = run, response.ToolCalls
			return arguments, nil
		}
	}
	return json.RawMessage("{}"), nil
}

func argumentsIn(calls []events.ToolCall, callID string) json.RawMessage {
	for _, call := range calls {
		if call.CallID == callID {
			return call.Arguments
		}
	}
	return nil
}

// userData returns nil for an event that is not part of the conversation.
func userData(data events.Data) events.Data {
	switch d := data.(type) {
	case events.RunStarted:
		started := events.RunStarted{Input: d.Input, PromptID: d.PromptID, Turns: d.Turns, Busy: d.Busy, Joined: d.Joined}
		started.Attachments, started.Caller, started.Labels, started.Follows = d.Attachments, d.Caller, d.Labels, d.Follows
		if d.Origin != nil {
			started.Origin = &events.Origin{Kind: d.Origin.Kind, Run: d.Origin.Run, Step: d.Origin.Step}
		}
		return started
	case events.RunSteered:
		return events.RunSteered{Run: d.Run, Input: d.Input, Attachments: d.Attachments, PromptID: d.PromptID, Labels: d.Labels}
	case events.StepStart:
		if d.Repair != "" {
			return events.StepStart{Repair: "The answer was not accepted."} // The reason may quote the agent's schema.
		}
		return events.StepStart{}
	case events.LLMChunk:
		chunk := events.LLMChunk{Attempt: d.Attempt, Text: d.Text, Reasoning: d.Reasoning}
		if call := d.ToolCall; call != nil {
			chunk.ToolCall = &events.ToolCallChunk{Index: call.Index, CallID: call.CallID, Name: call.Name, Arguments: call.Arguments}
		}
		return chunk
	case events.LLMRetry:
		return events.LLMRetry{Attempt: d.Attempt}
	case events.HookResult:
		return events.HookResult{Verdict: d.Verdict, Text: d.Text}
	case events.ApprovalResolved:
		answer := events.ApprovalResolved{CallID: d.CallID, Approved: d.Approved, By: d.By, Caller: d.Caller, Reason: d.Reason}
		if d.Correction != nil {
			// An approver starts from the request's arguments, which may have what middleware added.
			answer.Correction = &events.Correction{Arguments: json.RawMessage("{}")}
			if d.Caller.Role == events.CallerUser {
				answer.Correction.Arguments = d.Correction.Arguments
			}
		}
		return answer
	case events.AnswerRequested:
		return userRequest(d)
	case events.AnswerGiven:
		return userAnswer(d)
	case events.ToolStart:
		return events.ToolStart{CallID: d.CallID, Name: d.Name}
	case events.ToolResult:
		return events.ToolResult{CallID: d.CallID, Name: d.Name, Status: d.Status, Withdrawn: d.Withdrawn, Plan: d.Plan}
	case events.TimerSet:
		return events.TimerSet{Until: d.Until}
	case events.TimerFired:
		return events.TimerFired{}
	case events.CancelRequested:
		if d.Damaged {
			return events.CancelRequested{} // Its reason describes the store.
		}
		return events.CancelRequested{By: d.By, Caller: d.Caller, Reason: d.Reason}
	case events.StepEnd:
		return events.StepEnd{Usage: d.Usage, Error: userError(d.Error), Partial: d.Partial}
	case events.RunEnded:
		if d.Error != nil {
			d.Quota = nil // It names a model.
		}
		return events.RunEnded{
			Status: d.Status, Output: d.Output, Cut: d.Cut, Result: d.Result, Usage: d.Usage, Error: userError(d.Error),
			Spent: d.Spent, Quota: d.Quota, UnknownCalls: d.UnknownCalls, Joined: d.Joined,
		}
	}
	return nil
}

func userCalls(calls []events.ToolCall) []events.ToolCall {
	var shown []events.ToolCall
	for _, call := range calls {
		shown = append(shown, events.ToolCall{CallID: call.CallID, Name: call.Name, Arguments: call.Arguments})
	}
	return shown
}

func (c *Client) showApproval(ctx context.Context, a keel.Approval) (keel.Approval, error) {
	if c.id.may(Inspect) {
		return a, nil
	}
	request, err := (&conversation{keel: c.keel}).approval(ctx, a.Run, a.ApprovalRequested)
	return keel.Approval{
		Run: a.Run, Agent: a.Agent, Session: a.Session, Owner: a.Owner, ParentRun: a.ParentRun, Since: a.Since,
		Labels: a.Labels, ApprovalRequested: request, Cursor: a.Cursor,
	}, err
}

func (c *Client) showRun(r keel.Run) keel.Run {
	if c.id.may(Inspect) {
		return r
	}
	return keel.Run{
		ID: r.ID, Agent: r.Agent, Session: r.Session, ParentRun: r.ParentRun, Origin: r.Origin, Status: r.Status, Input: r.Input,
		Time: r.Time, Ended: r.Ended, Steps: r.Steps, Usage: r.Usage, Error: userError(r.Error), UnknownCalls: r.UnknownCalls,
		Caller: r.Caller, Labels: r.Labels, Joined: r.Joined, Cursor: r.Cursor,
	}
}

func (c *Client) showSessionInfo(s keel.SessionInfo) keel.SessionInfo {
	if c.id.may(Inspect) {
		return s
	}
	return keel.SessionInfo{Agent: s.Agent, Name: s.Name, Owner: s.Owner, ActiveRun: s.ActiveRun, TurnCount: s.TurnCount, Updated: s.Updated}
}

func (c *Client) showSession(s keel.Session) keel.Session {
	if c.id.may(Inspect) {
		return s
	}
	shown := keel.Session{SessionInfo: c.showSessionInfo(s.SessionInfo), Turns: []keel.Turn{}, Messages: []events.Message{}, Plan: s.Plan}
	for _, t := range s.Turns {
		shown.Turns = append(shown.Turns, keel.Turn{
			Run: t.Run, Status: t.Status, Input: t.Input, Output: t.Output, Usage: t.Usage, Started: t.Started, Ended: t.Ended, Cut: t.Cut,
			MessageCount: t.MessageCount,
		})
	}
	for _, m := range s.Messages {
		switch m.Role {
		case events.RoleUser:
			shown.Messages = append(shown.Messages, events.Message{Role: m.Role, Text: m.Text, Attachments: m.Attachments, Steering: m.Steering})
		case events.RoleAssistant:
			shown.Messages = append(shown.Messages, events.Message{Role: m.Role, Text: m.Text, Reasoning: m.Reasoning, ToolCalls: userCalls(m.ToolCalls), Cut: m.Cut})
		case events.RoleTool:
			shown.Messages = append(shown.Messages, events.Message{Role: m.Role, CallID: m.CallID, Name: m.Name, Failed: m.Failed, Status: m.Status})
		}
	}
	return shown
}
