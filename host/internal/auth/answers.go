package auth

import (
	"cmp"
	"context"
	"fmt"
	"iter"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// Answer gives a waiting call its answer. An operator answers any call, a user the questions and
// client tools of its own runs, and an approver only questions. A key's or a JWT's caller replaces r.By.
func (c *Client) Answer(ctx context.Context, run string, r keel.Reply) error {
	err := c.RequireOnRun(ctx, Answer, run)
	if err == nil && !c.id.may(Operate) {
		r.CallID, err = c.answerableCall(ctx, run, r.CallID)
	}
	if err != nil {
		return err
	}
	r.By = c.by(keel.Verdict{By: r.By})
	return c.keel.For(c.id.recorded()).Answer(ctx, run, r)
}

// answerableCall returns the id of the waiting call that the caller means, if it may answer that.
// The answer must name it, or it could land on a long job that began since.
func (c *Client) answerableCall(ctx context.Context, run, callID string) (string, error) {
	run, err := c.runWithCalls(ctx, run)
	if err != nil {
		return "", err
	}
	var allowed []string
	forbidden := false
	for call, err := range c.keel.Unanswered(ctx, keel.ApprovalFilter{Run: run}) {
		switch {
		case err != nil:
			return "", err
		case call.Run != run, callID != "" && call.CallID != callID:
		case call.Kind == events.KindQuestion, call.Kind == events.KindClient && c.id.may(Converse):
			allowed = append(allowed, call.CallID)
		default:
			forbidden = true
		}
	}
	switch {
	case len(allowed) == 1:
		return allowed[0], nil
	case len(allowed) > 1:
		return "", refuse(ErrInvalid, "%d calls are waiting; name one with call_id", len(allowed))
	case forbidden:
		return "", refuse(ErrForbidden, "the role %s may not give this call's result; an operator may", c.id.Role)
	default:
		return "", fmt.Errorf("the call is %w", bus.ErrNoAnswerWanted)
	}
}

// runWithCalls returns the run whose calls an answer to a run reaches: itself, or the one that its prompt joined.
func (c *Client) runWithCalls(ctx context.Context, run string) (string, error) {
	for first, err := range c.keel.Events(ctx, run) {
		started, _ := first.Data.(events.RunStarted)
		return cmp.Or(started.Joined, run), err
	}
	return run, nil
}

// Unanswered yields the calls that wait for an answer, of the runs within the caller's reach.
func (c *Client) Unanswered(ctx context.Context, f keel.ApprovalFilter) iter.Seq2[keel.Unanswered, error] {
	f, err := c.confineCalls(f)
	if err != nil {
		return failed[keel.Unanswered](err)
	}
	return filter(c.keel.Unanswered(ctx, f), func(call keel.Unanswered) (keel.Unanswered, bool, error) {
		if !c.id.may(Inspect) {
			call.AnswerRequested = userRequest(call.AnswerRequested)
		}
		reached, err := c.reachesRun(ctx, call.Agent, call.Owner, call.ParentRun)
		return call, reached, err
	})
}

// confineCalls narrows a list of waiting calls to the owners within the caller's reach.
func (c *Client) confineCalls(f keel.ApprovalFilter) (keel.ApprovalFilter, error) {
	anyAgent := c.id
	anyAgent.agents = nil // A sub-agent's call is within reach whichever agent makes it.
	runs, err := anyAgent.confine(keel.Filter{Agents: f.Agents, Tenant: f.Tenant, User: f.User, NoTenant: f.NoTenant})
	f.Agents, f.Tenant, f.User, f.NoTenant = runs.Agents, runs.Tenant, runs.User, runs.NoTenant
	return f, err
}

// userRequest is what a user sees of a call that waits for an answer. A job's arguments may hold
// bound ones. A client tool can have none, and its arguments are for the user to run it with.
func userRequest(d events.AnswerRequested) events.AnswerRequested {
	shown := events.AnswerRequested{CallID: d.CallID, Name: d.Name, Kind: d.Kind, Question: d.Question, Expires: d.Expires}
	if d.Kind == events.KindClient {
		shown.Arguments = d.Arguments
	}
	return shown
}

// userAnswer leaves out what a job posted, which is a tool's output.
func userAnswer(d events.AnswerGiven) events.AnswerGiven {
	shown := events.AnswerGiven{CallID: d.CallID, Kind: d.Kind, By: d.By, Caller: d.Caller, Request: d.Request}
	if d.Kind == events.KindQuestion || d.Kind == events.KindClient {
		shown.Output, shown.Error = d.Output, d.Error
	}
	return shown
}
