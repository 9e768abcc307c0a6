package keel

import (
	"context"
	"fmt"
	"iter"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/listing"
)

// Unanswered is a call that waits for an answer: a question, a tool that the prompt's sender
// runs, or a long job. Its Kind says which.
type Unanswered struct {
	Run     string `json:"run"`
	Agent   string `json:"agent"`
	Session string `json:"session"`
	events.Owner
	// Labels are its run's. [UnansweredOf] leaves them out, since only a run's first event has them.
	Labels map[string]string `json:"labels,omitempty"`
	// ParentRun is set if a sub-agent made the call.
	ParentRun string    `json:"parent_run,omitempty"`
	Since     time.Time `json:"since"`
	events.AnswerRequested
	// Cursor is its position in [Client.Unanswered], for [ApprovalFilter.After].
	Cursor string `json:"-"`
}

// UnansweredOf returns the call that an event requests an answer for, if it requests one.
func UnansweredOf(e events.Event) (Unanswered, bool) {
	request, ok := e.Data.(events.AnswerRequested)
	return Unanswered{Run: e.Run, Agent: e.Agent, Session: e.Session, Owner: e.Owner, ParentRun: e.ParentRun, Since: e.Time, AnswerRequested: request}, ok
}

// Reply is the answer to an [Unanswered] call.
type Reply struct {
	// CallID may be empty if only one of the run's calls waits for an answer.
	CallID string
	// Output is the answer, or the tool's result.
	Output string
	// Error, in place of Output, says that the tool failed or that the person declines. The model is told.
	Error string
	// By is as in a [Verdict].
	By string
	// ID makes the answer safe to send again: a run takes each id once, so a repeat cannot answer its next question.
	ID string
}

// Answer gives a waiting call its answer, which may have [events.MaxAnswer] bytes. A call takes only
// one: any later one gets [ErrNotWaiting], as does a call that is not waiting. It returns [ErrBadControl]
// for an answer that does not fit its question, which then still waits. It may also return
// [ErrUnknownRun] or [ErrNoRuntime].
func (c *Client) Answer(ctx context.Context, run string, r Reply) error {
	request := bus.Control{Run: run, Verb: bus.Answer, Key: r.ID, CallID: r.CallID, Output: new(bus.Output(r.Output)), Error: r.Error, By: r.By}
	if err := request.CheckAnswer(); err != nil {
		return fmt.Errorf("answer %s: %w", run, err)
	}
	return c.control(ctx, request)
}

// Unanswered yields the calls that wait for an answer, as [Client.Approvals] yields those that wait for approval.
func (c *Client) Unanswered(ctx context.Context, f ApprovalFilter) iter.Seq2[Unanswered, error] {
	return func(yield func(Unanswered, error) bool) {
		for w, err := range listing.Approvals(ctx, c.bus, listing.AnswersOf(f.Kind), f.runs(), f.Run, f.After) {
			call := Unanswered{
				Run: w.Run, Agent: w.Agent, Session: w.Session, Owner: w.Owner, Labels: w.Labels, ParentRun: w.ParentRun,
				Since: w.Since, AnswerRequested: w.Wanted, Cursor: w.Cursor,
			}
			if !yield(call, err) {
				return
			}
		}
	}
}

// PostJobResult gives a long job's call its result, as a post to its result URL does. token is the
// last segment of that URL, and failure, if set, says that the job failed. A wrong token gets
// [ErrUnknownRun], and a second result [ErrNotWaiting].
func (c *Client) PostJobResult(ctx context.Context, run, token string, body []byte, failure string) error {
	if token == "" { // The result would go to whichever call waits.
		return fmt.Errorf("answer %s: %w", run, ErrUnknownRun)
	}
	return c.control(ctx, bus.JobResult(run, token, body, failure))
}
