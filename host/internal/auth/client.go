package auth

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"sync/atomic"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents/quota"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// Client is [keel.Client] as one request's caller has it. Another's run or session is
// [keel.ErrUnknownRun] or [keel.ErrUnknownSession], and is in no list or stream. What the
// caller's role does not allow is [ErrForbidden]. It is safe for concurrent use.
type Client struct {
	id     identity
	keel   *keel.Client
	store  *kv.Store
	quotas *quota.Gate
	// reached is the last run that was found to be within reach, which saves looking it up again.
	reached atomic.Pointer[string]
}

// Caller returns who is calling. For the runtime's token, it has only a role.
func (c *Client) Caller() events.Caller { return c.id.Caller }

// May reports whether the caller has a permission.
func (c *Client) May(p Permission) bool { return c.id.may(p) }

// Require returns [ErrForbidden] unless the caller has a permission.
func (c *Client) Require(p Permission) error { return c.id.require(p) }

// RequireOnAgent is [Client.Require], and also refuses an agent that the caller was not given, whether it exists or not.
func (c *Client) RequireOnAgent(p Permission, agent string) error {
	if !c.id.reachesAgent(agent) {
		return refuse(ErrForbidden, "this key is not for the agent %s; /v1/agents lists those that it is for", text.Line(agent, 80))
	}
	return c.id.require(p)
}

// RequireOnRun is [Client.Require], but first returns [keel.ErrUnknownRun] for a run that is out of the caller's reach.
func (c *Client) RequireOnRun(ctx context.Context, p Permission, run string) error {
	if known := c.reached.Load(); c.id.may(Administer) || known != nil && *known == run {
		return c.id.require(p)
	}
	ref, err := c.keel.Locate(ctx, run)
	if err != nil {
		return err
	}
	if !c.id.reachesOwner(ref.Owner) {
		return keel.ErrUnknownRun
	}
	if !c.id.reachesAgent(ref.Agent) {
		return c.requireOnSubagent(ctx, p, ref)
	}
	c.reached.Store(&run)
	return c.id.require(p)
}

// Agents returns the agents that the caller was given.
func (c *Client) Agents(ctx context.Context) ([]keel.Agent, error) {
	all, err := c.keel.Agents(ctx)
	if err != nil || c.id.may(Administer) {
		return all, err
	}
	var given []keel.Agent
	for _, agent := range all {
		if !c.id.reachesAgent(agent.Name) {
			continue
		}
		shown := keel.Agent{Name: agent.Name, Description: agent.Description, Tools: []string{}, Hosts: []string{}}
		if c.id.may(Inspect) {
			shown.Tools = agent.Tools
		}
		given = append(given, shown)
	}
	return given, nil
}

// Run returns the summary of a run.
func (c *Client) Run(ctx context.Context, id string) (keel.Run, error) {
	if err := c.RequireOnRun(ctx, Read, id); err != nil {
		return keel.Run{}, err
	}
	run, err := c.keel.Run(ctx, id)
	return c.showRun(run), err
}

// Runs yields the runs that match, of those within the caller's reach.
func (c *Client) Runs(ctx context.Context, f keel.Filter) iter.Seq2[keel.Run, error] {
	f, err := c.id.confine(f)
	if err != nil {
		return failed[keel.Run](err)
	}
	return filter(c.keel.Runs(ctx, f), func(run keel.Run) (keel.Run, bool, error) {
		return c.showRun(run), c.id.reaches(run.Agent, run.Caller.Owner()), nil
	})
}

// Total counts the runs that [Client.Runs] would yield, and adds up what they spent.
func (c *Client) Total(ctx context.Context, f keel.Filter) (keel.Totals, error) {
	f, err := c.id.confine(f)
	if err != nil {
		return keel.Totals{}, err
	}
	return c.keel.Total(ctx, f)
}

// Ended reports whether a run has ended.
func (c *Client) Ended(ctx context.Context, run string) (bool, error) {
	if err := c.RequireOnRun(ctx, Read, run); err != nil {
		return false, err
	}
	return c.keel.Ended(ctx, run)
}

// Follow yields a run's events from its start. In place of one that the caller may not see comes
// the zero Event, so that a reader which accounts for memory can give back what loading it took.
func (c *Client) Follow(ctx context.Context, run string) iter.Seq2[events.Event, error] {
	if err := c.RequireOnRun(ctx, Read, run); err != nil {
		return failed[events.Event](err)
	}
	return c.showEvents(ctx, c.keel.Follow(ctx, run), func(events.Event) (bool, error) { return true, nil })
}

// Replay yields what is stored of a run so far, as [Client.Follow] does, and does not wait for more.
func (c *Client) Replay(ctx context.Context, run string) iter.Seq2[events.Event, error] {
	if err := c.RequireOnRun(ctx, Read, run); err != nil {
		return failed[events.Event](err)
	}
	return c.showEvents(ctx, c.keel.Replay(ctx, run), func(events.Event) (bool, error) { return true, nil })
}

// Watch yields the events of all runs from now on, as [Client.Follow] does those of one.
func (c *Client) Watch(ctx context.Context) iter.Seq2[events.Event, error] {
	return c.showEvents(ctx, c.keel.Watch(ctx), c.reachesEvents(ctx))
}

// Request returns what the model was sent in a step.
func (c *Client) Request(ctx context.Context, run string, step int) (keel.Request, error) {
	if err := c.RequireOnRun(ctx, Inspect, run); err != nil {
		return keel.Request{}, err
	}
	recording, err := c.keel.Record(ctx, run)
	if err != nil {
		return keel.Request{}, err
	}
	return recording.Request(step)
}

// Retry continues a run that did not complete. The new run has the same owner.
func (c *Client) Retry(ctx context.Context, run, id string) (events.Ref, error) {
	if err := c.RequireOnRun(ctx, Operate, run); err != nil {
		return events.Ref{}, err
	}
	if err := c.checkQuotas(ctx, run, func() (bool, error) { return c.keel.HasRetry(ctx, run, id) }); err != nil {
		return events.Ref{}, err
	}
	return c.keel.RetryWithID(ctx, run, id)
}

// Fork branches from a run. The new run has the same owner.
func (c *Client) Fork(ctx context.Context, run string, f keel.Fork) (events.Ref, error) {
	if err := c.RequireOnRun(ctx, Operate, run); err != nil {
		return events.Ref{}, err
	}
	if err := c.checkQuotas(ctx, run, func() (bool, error) { return c.keel.HasFork(ctx, run, f) }); err != nil {
		return events.Ref{}, err
	}
	return c.keel.Fork(ctx, run, f)
}

// Cancel stops a run. A key's or a JWT's caller replaces v.By.
func (c *Client) Cancel(ctx context.Context, run string, v keel.Verdict) error {
	if err := c.RequireOnRun(ctx, Converse, run); err != nil {
		return err
	}
	if v.Arguments != nil {
		return refuse(ErrInvalid, "only approve takes arguments")
	}
	return c.keel.For(c.id.recorded()).Cancel(ctx, run, events.CancelRequested{By: c.by(v), Reason: v.Reason})
}

// Approve lets a waiting call run. A key's or a JWT's caller replaces v.By.
func (c *Client) Approve(ctx context.Context, run string, v keel.Verdict) error {
	return c.sendVerdict(ctx, run, v, (*keel.Client).Approve)
}

// Deny refuses a waiting call. A key's or a JWT's caller replaces v.By.
func (c *Client) Deny(ctx context.Context, run string, v keel.Verdict) error {
	return c.sendVerdict(ctx, run, v, (*keel.Client).Deny)
}

func (c *Client) sendVerdict(ctx context.Context, run string, v keel.Verdict, send func(*keel.Client, context.Context, string, keel.Verdict) error) error {
	err := c.RequireOnRun(ctx, Answer, run)
	if err == nil && c.id.Role == events.CallerUser {
		v.CallID, err = c.ownCall(ctx, run, v.CallID)
	}
	if err != nil {
		return err
	}
	v.By = c.by(v)
	return send(c.keel.For(c.id.recorded()), ctx, run, v)
}

// ownCall returns the id of the waiting call that a user means, if a rule leaves that call to the user.
// The answer must name it, or it could land on a later call that is an approver's.
func (c *Client) ownCall(ctx context.Context, run, callID string) (string, error) {
	run, err := c.runWithCalls(ctx, run)
	if err != nil {
		return "", err
	}
	var meant []keel.Approval
	for approval, err := range c.keel.Approvals(ctx, keel.ApprovalFilter{Run: run}) {
		if err != nil {
			return "", err
		}
		if approval.Run == run && (callID == "" || approval.CallID == callID) {
			meant = append(meant, approval)
		}
	}
	switch {
	case len(meant) == 0:
		return "", fmt.Errorf("the call is %w", keel.ErrNotWaiting)
	case len(meant) > 1:
		return "", refuse(ErrInvalid, "%d calls are waiting; name one with call_id", len(meant))
	case !meant[0].Self:
		return "", refuse(ErrForbidden, "this call waits for an approver; a user answers only under a rule that says self: true")
	}
	return meant[0].CallID, nil
}

// by lets only the runtime's token, which has no name of its own, say who acted.
func (c *Client) by(v keel.Verdict) string {
	if c.id.User == "" {
		return v.By
	}
	return c.id.String()
}

// Approvals yields the calls that wait, of the runs within the caller's reach.
func (c *Client) Approvals(ctx context.Context, f keel.ApprovalFilter) iter.Seq2[keel.Approval, error] {
	f, err := c.confineCalls(f)
	if err != nil {
		return failed[keel.Approval](err)
	}
	return filter(c.keel.Approvals(ctx, f), func(a keel.Approval) (keel.Approval, bool, error) {
		reached, err := c.reachesRun(ctx, a.Agent, a.Owner, a.ParentRun)
		if err != nil || !reached {
			return keel.Approval{}, false, err
		}
		shown, err := c.showApproval(ctx, a)
		return shown, true, err
	})
}

// Sessions yields an agent's sessions that are within the caller's reach. A tenant or a user in of narrows them.
func (c *Client) Sessions(ctx context.Context, agent string, of events.Owner) iter.Seq2[keel.SessionInfo, error] {
	return filter(c.keel.Sessions(ctx, agent), func(s keel.SessionInfo) (keel.SessionInfo, bool, error) {
		matches := (of.Tenant == "" || s.Tenant == of.Tenant) && (of.User == "" || s.User == of.User)
		return c.showSessionInfo(s), matches && c.id.reaches(s.Agent, s.Owner), nil
	})
}

// Session returns one of an owner's sessions.
func (c *Client) Session(ctx context.Context, agent string, owner events.Owner, name string) (keel.Session, error) {
	owned, err := c.forOwner(Read, agent, owner, name)
	if err != nil {
		return keel.Session{}, err
	}
	session, err := owned.Session(ctx, agent, name)
	return c.showSession(session), err
}

// SessionInfo returns the summary of one of an owner's sessions.
func (c *Client) SessionInfo(ctx context.Context, agent string, owner events.Owner, name string) (keel.SessionInfo, error) {
	owned, err := c.forOwner(Read, agent, owner, name)
	if err != nil {
		return keel.SessionInfo{}, err
	}
	info, err := owned.SessionInfo(ctx, agent, name)
	return c.showSessionInfo(info), err
}

// DeleteSession erases one of an owner's sessions.
func (c *Client) DeleteSession(ctx context.Context, agent string, owner events.Owner, name string) error {
	owned, err := c.forOwner(Converse, agent, owner, name)
	if err != nil {
		return err
	}
	return owned.DeleteSession(ctx, agent, name)
}

// forOwner returns the client for which a session's name means one of the owner's.
func (c *Client) forOwner(p Permission, agent string, owner events.Owner, session string) (*keel.Client, error) {
	if err := c.RequireOnAgent(p, agent); err != nil {
		return nil, err
	}
	caller := events.Caller{Tenant: owner.Tenant, User: owner.User}
	if err := cmp.Or(caller.Check(), owner.CheckSession(session)); err != nil {
		return nil, refuse(ErrInvalid, "%v", err)
	}
	if !c.id.reaches(agent, owner) {
		return nil, keel.ErrUnknownSession
	}
	return c.keel.For(caller), nil
}

// failed yields only an error.
func failed[T any](err error) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) { yield(*new(T), err) }
}

// filter yields what show returns for each item that it keeps. It ends after an error.
func filter[T any](all iter.Seq2[T, error], show func(T) (shown T, keep bool, err error)) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		for item, err := range all {
			keep := false
			if err == nil {
				item, keep, err = show(item)
			}
			if err != nil {
				yield(*new(T), err)
				return
			}
			if !keep {
				continue
			}
			if !yield(item, nil) {
				return
			}
		}
	}
}
