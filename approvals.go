package keel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// Approval is a call that waits for a person.
type Approval struct {
	Run     string `json:"run"`
	Agent   string `json:"agent"`
	Session string `json:"session"`
	events.Owner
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
	// Reason is told to the model if the call is denied.
	Reason string
}

// Approve lets a waiting call run. A call takes only one answer: any later one gets
// [ErrNotWaiting], as does a call that is not waiting. It may also return [ErrUnknownRun] or [ErrNoRuntime].
func (c *Client) Approve(ctx context.Context, run string, v Verdict) error {
	return c.control(ctx, bus.Control{Run: run, Verb: bus.Approve, CallID: v.CallID, By: v.By, Reason: v.Reason})
}

// Deny refuses a waiting call. The model is told, and the run goes on.
// Its errors are those of [Client.Approve].
func (c *Client) Deny(ctx context.Context, run string, v Verdict) error {
	return c.control(ctx, bus.Control{Run: run, Verb: bus.Deny, CallID: v.CallID, By: v.By, Reason: v.Reason})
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

// openCalls holds the latest event of each call that has no result.
type openCalls map[string]events.Event

func (open openCalls) apply(e events.Event) {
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

// ErrBadCursor means that [ApprovalFilter.After] is not the Cursor of an [Approval].
var ErrBadCursor = errors.New("the cursor is not one of this list's")

// ApprovalFilter narrows [Client.Approvals]. The zero value matches every call.
type ApprovalFilter struct {
	Agent string
	// Run keeps the calls of one run and of its sub-agents.
	Run string
	// After is the Cursor of the last call that was seen, which need not wait any more.
	After string
}

// Approvals yields the calls that wait for a person, sub-agents' too, those of the
// oldest prompt first. It reads as the loop goes on, so stopping early is cheap.
// It yields [ErrBadCursor] if f.After is malformed.
func (c *Client) Approvals(ctx context.Context, f ApprovalFilter) iter.Seq2[Approval, error] {
	return func(yield func(Approval, error) bool) {
		for q, err := range c.candidatePrompts(ctx, f) {
			var waiting []Approval
			if err == nil {
				waiting, err = c.approvalsUnder(ctx, q)
			}
			if err != nil {
				yield(Approval{}, err)
				return
			}
			for _, a := range waiting {
				if a.Cursor <= f.After || f.Agent != "" && a.Agent != f.Agent {
					continue
				}
				if !yield(a, nil) {
					return
				}
			}
		}
	}
}

// longInbox is the number of prompts after which it is cheaper to find the newest approval
// request in the whole log, and skip every prompt that came later.
const longInbox = 256

// candidatePrompts yields the prompts whose runs may have a call waiting. A run that has
// not ended still has its prompt in the inbox, or descends from one that has.
func (c *Client) candidatePrompts(ctx context.Context, f ApprovalFilter) iter.Seq2[bus.Queued, error] {
	return func(yield func(bus.Queued, error) bool) {
		if f.Run != "" {
			yield(bus.Queued{Ref: events.Ref{Run: f.Run}}, nil)
			return
		}
		seq, _, _ := strings.Cut(f.After, ".")
		from, err := strconv.ParseUint(seq, 16, 63)
		if f.After != "" && err != nil {
			yield(bus.Queued{}, ErrBadCursor)
			return
		}
		seen, until := map[string]bool{}, time.Time{}
		for q, err := range c.bus.Inbox.List(ctx, "", from) {
			if err == nil && len(seen) == longInbox {
				until, err = c.bus.Runs.LastLogged(ctx, events.TypeApprovalRequested)
				until = until.Add(time.Minute) // The two streams may have different clocks.
			}
			if err != nil {
				yield(q, err)
				return
			}
			if !until.IsZero() && q.Time.After(until) {
				return
			}
			if seen[q.Ref.Run] {
				continue
			}
			seen[q.Ref.Run] = true
			if !yield(q, nil) {
				return
			}
		}
	}
}

// approvalsUnder returns the calls that wait in a prompt's run and its sub-agents', oldest first.
func (c *Client) approvalsUnder(ctx context.Context, q bus.Queued) ([]Approval, error) {
	var waiting []Approval
	for runs := []string{q.Ref.Run}; len(runs) > 0; runs = runs[1:] {
		open, err := c.openCallsOf(ctx, runs[0])
		if err != nil {
			return nil, err
		}
		for _, e := range open {
			if a, ok := ApprovalOf(e); ok {
				a.Cursor = fmt.Sprintf("%016x.%016x.%x.%s", q.Seq, a.Since.UnixNano(), a.CallID, a.Run) // It sorts as text.
				waiting = append(waiting, a)
			} else if call, _ := e.Data.(events.ToolCall); call.ChildRun != "" {
				runs = append(runs, call.ChildRun)
			}
		}
	}
	slices.SortFunc(waiting, func(a, b Approval) int { return strings.Compare(a.Cursor, b.Cursor) })
	return waiting, nil
}

// openCallsOf reads a run's log only if a call can be open after its last event.
func (c *Client) openCallsOf(ctx context.Context, run string) (openCalls, error) {
	open := openCalls{}
	last, err := c.bus.Runs.LastEvent(ctx, run)
	if errors.Is(err, bus.ErrNotFound) {
		return open, nil
	}
	if err != nil {
		return nil, err
	}
	switch last.Event.Data.(type) {
	case events.RunStarted, events.StepStart, events.LLMRetry, events.LLMResponse, events.StepEnd, events.CancelRequested, events.RunEnded:
		return open, nil
	}
	for rec, err := range c.bus.Runs.Log(ctx, run, bus.Record{}) {
		if err != nil {
			return nil, err
		}
		open.apply(rec.Event)
	}
	return open, nil
}
