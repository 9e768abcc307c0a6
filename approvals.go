package keel

import (
	"context"
	"fmt"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// Approval is a call that waits for a person.
type Approval struct {
	Run     string `json:"run"`
	Agent   string `json:"agent"`
	Session string `json:"session"`
	// ParentRun is set if a sub-agent made the call.
	ParentRun string    `json:"parent_run,omitempty"`
	Since     time.Time `json:"since"`
	events.ApprovalRequested
	// Cursor is its place in [Client.Approvals], for [ApprovalFilter.After].
	Cursor string `json:"-"`
}

// ApprovalOf returns the approval that an event requests, if it requests one.
func ApprovalOf(e events.Event) (Approval, bool) {
	request, ok := e.Data.(events.ApprovalRequested)
	return Approval{Run: e.Run, Agent: e.Agent, Session: e.Session, ParentRun: e.ParentRun, Since: e.Time, ApprovalRequested: request}, ok
}

// Verdict is a person's answer to an [Approval].
type Verdict struct {
	// CallID may be empty if the run has only one call waiting.
	CallID string
	By     string
	// Reason is told to the model if the call is denied.
	Reason string
}

// Approve lets a waiting call run. A call takes one answer: any other gets [ErrNotWaiting].
func (c *Client) Approve(ctx context.Context, run string, v Verdict) error {
	return c.control(ctx, bus.Control{Run: run, Verb: bus.Approve, CallID: v.CallID, By: v.By, Reason: v.Reason})
}

// Deny refuses a waiting call. The model is told, and the run goes on.
func (c *Client) Deny(ctx context.Context, run string, v Verdict) error {
	return c.control(ctx, bus.Control{Run: run, Verb: bus.Deny, CallID: v.CallID, By: v.By, Reason: v.Reason})
}

func (c *Client) control(ctx context.Context, request bus.Control) error {
	ref, err := c.bus.Runs.Locate(ctx, request.Run)
	if err == nil {
		request.Agent = ref.Agent
		err = c.bus.Runs.Control(ctx, request)
	}
	if err != nil {
		return fmt.Errorf("%s %s: %w", request.Verb, request.Run, err)
	}
	return nil
}

// openCalls holds the latest event of each call that has no result.
type openCalls map[string]events.Event

func (open openCalls) note(e events.Event) {
	switch d := e.Data.(type) {
	case events.LLMResponse:
		for _, call := range d.ToolCalls {
			open[call.CallID] = e
		}
	case events.ApprovalRequested:
		open[d.CallID] = e
	case events.ApprovalResolved:
		open[d.CallID] = e
	case events.ToolCall:
		open[d.CallID] = e
	case events.ToolResult:
		delete(open, d.CallID)
	case events.CancelRequested:
		clear(open)
	}
}

// parked reports whether there are calls, and all wait for something other than a tool.
func (open openCalls) parked() bool {
	for _, e := range open {
		if call, _ := e.Data.(events.ToolCall); e.Type() != events.TypeApprovalRequested && !call.Waits() {
			return false
		}
	}
	return len(open) > 0
}
