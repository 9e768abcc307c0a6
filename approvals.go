package keel

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/listing"
)

// Approval is a call that waits for a person.
type Approval struct {
	Run     string `json:"run"`
	Agent   string `json:"agent"`
	Session string `json:"session"`
	events.Owner
	// Labels are its run's. [ApprovalOf] leaves them out, since only a run's first event has them.
	Labels map[string]string `json:"labels,omitempty"`
	// ParentRun is set if a sub-agent made the call.
	ParentRun string    `json:"parent_run,omitempty"`
	Since     time.Time `json:"since"`
	events.ApprovalRequested
	// Cursor is its position in [Client.Approvals], for [ApprovalFilter.After].
	Cursor string `json:"-"`
}

// ApprovalOf returns the approval that an event requests, if it requests one.
func ApprovalOf(e events.Event) (Approval, bool) {
	request, ok := e.Data.(events.ApprovalRequested)
	return Approval{Run: e.Run, Agent: e.Agent, Session: e.Session, Owner: e.Owner, ParentRun: e.ParentRun, Since: e.Time, ApprovalRequested: request}, ok
}

// Verdict is a person's answer to an [Approval].
type Verdict struct {
	// CallID may be empty if the run has only one call waiting.
	CallID string
	// By names who answered, for the run's log. Keel does not check it. By default it is
	// the caller of [Client.For].
	By string
	// Reason is told to the model if the call is denied or corrected.
	Reason string
	// Arguments, for [Client.Approve], replaces all of the call's arguments. It is a JSON object,
	// which is validated and bound as the model's was. Nil approves the call as it is.
	Arguments json.RawMessage
}

// Approve lets a waiting call run. A call takes only one answer: any later one gets
// [ErrNotWaiting], as does a call that is not waiting. It returns [ErrBadControl] if v.Arguments are
// refused, and the call then still waits. It may also return [ErrUnknownRun] or [ErrNoRuntime].
func (c *Client) Approve(ctx context.Context, run string, v Verdict) error {
	if v.Arguments != nil && !json.Valid(v.Arguments) {
		return fmt.Errorf("%w: the arguments are not JSON", ErrBadControl)
	}
	return c.control(ctx, bus.Control{Run: run, Verb: bus.Approve, CallID: v.CallID, By: v.By, Reason: v.Reason, Arguments: v.Arguments})
}

// Deny refuses a waiting call. The model is told, and the run goes on.
// Its errors are those of [Client.Approve].
func (c *Client) Deny(ctx context.Context, run string, v Verdict) error {
	return c.control(ctx, bus.Control{Run: run, Verb: bus.Deny, CallID: v.CallID, By: v.By, Reason: v.Reason, Arguments: v.Arguments})
}

func (c *Client) control(ctx context.Context, request bus.Control) error {
	ref, err := c.bus.Runs.Locate(ctx, request.Run)
	if err == nil {
		request.Agent, request.Caller = ref.Agent, cmp.Or(request.Caller, c.caller)
		err = c.bus.Runs.Control(ctx, request)
	}
	if err != nil {
		return fmt.Errorf("%s %s: %w", request.Verb, request.Run, err)
	}
	return nil
}

// ApprovalFilter narrows [Client.Approvals] and [Client.Unanswered]. The zero value matches every call.
type ApprovalFilter struct {
	// Agent, Agents, Tenant, User, NoTenant and Labels choose runs, as in a [Filter].
	Agent        string
	Agents       []string
	Tenant, User string
	NoTenant     bool
	Labels       map[string]string
	// Run keeps the calls of one run and of its sub-agents.
	Run string
	// Kind keeps one kind of call in [Client.Unanswered]. [Client.Approvals] ignores it.
	Kind events.AnswerKind
	// After is the Cursor of the last call that was seen, which need not wait any more.
	After string
}

func (f ApprovalFilter) runs() listing.Filter {
	return listing.Filter{Agent: f.Agent, Agents: f.Agents, Tenant: f.Tenant, User: f.User, NoTenant: f.NoTenant, Labels: f.Labels}
}

// Approvals yields the calls that wait for a person, sub-agents' too, those of the oldest prompt
// first. A runtime's index answers it a page at a time, so stopping early is cheap. With none, it
// first reads every run that has not ended. It may yield [ErrBadFilter] or [ErrBadCursor].
func (c *Client) Approvals(ctx context.Context, f ApprovalFilter) iter.Seq2[Approval, error] {
	return func(yield func(Approval, error) bool) {
		for a, err := range listing.Approvals(ctx, c.bus, listing.KindApprovals, f.runs(), f.Run, f.After) {
			approval := Approval{
				Run: a.Run, Agent: a.Agent, Session: a.Session, Owner: a.Owner, Labels: a.Labels, ParentRun: a.ParentRun,
				Since: a.Since, ApprovalRequested: a.Request, Cursor: a.Cursor,
			}
			if !yield(approval, err) {
				return
			}
		}
	}
}
