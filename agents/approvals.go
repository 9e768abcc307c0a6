package agents

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

// This is the I/O of corrected approvals and of void_on. loop/correction.go and loop/voiding.go describe them.

// decideCorrection does the I/O that the checks of a correction need, and returns the decision that is left.
func (w *Worker) decideCorrection(r *run, agent string, answer events.ApprovalResolved) (decideFunc, error) {
	s, err := r.snapshot(w.lifetime)
	if err != nil {
		return nil, err
	}
	if s.First.Agent != agent {
		return nil, bus.ErrUnknownRun // Before any middleware is called for it.
	}
	if err := w.checkMayCorrect(agent); err != nil {
		return nil, err
	}
	in := loop.Input{Now: time.Now(), HasRewriter: w.hasRewriter()}
	for err == nil {
		switch next := loop.DecideCorrection(&s, in, answer).(type) {
		case loop.LoadAgent:
			in.Agent, err = w.pins.load(w.lifetime, next.Hash)
		case loop.LoadHistory:
			in.History, err = w.sessionSummary(r, &s)
		case loop.RewriteArguments:
			in.Rewritten, err = w.rewriteArguments(w.accepting, &s, in, next.Call)
		case loop.FindApprovalWarnings:
			in.ApprovalWarnings, err = w.findApprovalWarnings(w.accepting, &s, in, next)
			if errors.Is(err, bus.ErrElsewhere) {
				err = fmt.Errorf("the agent's host, %s, must check the correction and does not answer; try again", in.Agent.Host)
			}
		case loop.Append:
			return func(s *loop.State, now time.Time) loop.Decision {
				in.Now = now
				return loop.DecideCorrection(s, in, answer)
			}, nil
		default:
			return func(*loop.State, time.Time) loop.Decision { return next }, nil
		}
	}
	return nil, err
}

// checkMayCorrect returns [bus.ErrElsewhere] unless this worker is one that checks the calls of an agent's
// model. Every worker hears a correction, and another may lack the middleware that would refuse it.
func (w *Worker) checkMayCorrect(agent string) error {
	if w.config.Agents {
		return w.checkAgentIsHere(agent)
	}
	ads, err := w.otherWorkers(true)
	switch {
	case err != nil:
		return err
	case slices.ContainsFunc(ads, func(ad kv.Advertisement) bool { return len(ad.Agents) > 0 }):
		return bus.ErrElsewhere
	default:
		return errors.New("a correction is checked by a process with the agents role, and none is up; start one, and try again")
	}
}

// waitFor returns a watch as it is stored.
func waitFor(watch loop.Watch) kv.Wait {
	return kv.Wait{
		Run: watch.Run, CallID: kv.WatchID(watch.CallID, watch.Index), Subject: watch.Event, Filter: watch.Filter, Since: watch.Since,
		Void: &kv.Void{CallID: watch.CallID, Tenant: watch.Tenant, Variables: watch.Variables},
	}
}

// checkWatches is the last check before an approved call starts. If it withdraws the approval, the
// loop finds that in the log. After an error the call must not start.
func (w *Worker) checkWatches(check loop.CheckWatches) (loop.WatchCheck, error) {
	for _, watch := range check.Watches {
		wait := waitFor(watch)
		match, found, err := w.config.CheckWatch(w.lifetime, w.bus, wait)
		if err != nil {
			return loop.WatchCheck{}, err
		}
		if found {
			return loop.WatchCheck{}, w.Deliver(w.lifetime, wait, match)
		}
	}
	return loop.WatchCheck{CallID: check.CallID, At: time.Now()}, nil
}

// withdrawApproval ends a call as denied for an event that its void_on matches, unless its tool has started.
func (w *Worker) withdrawApproval(ctx context.Context, wait kv.Wait, match kv.Match) error {
	result := loop.Withdrawal(wait.Void.CallID, match.Output)
	if match.Doubt != "" {
		result = loop.WithdrawalInDoubt(wait.Void.CallID, match.Doubt)
		w.log.Warn("void_on cannot tell whether an approval is stale, and so withdraws it", "run", wait.Run, "call", wait.Void.CallID, "error", match.Cause)
	}
	r := w.run(wait.Run)
	r.invalidate()
	s, err := r.read(ctx)
	if errors.Is(err, bus.ErrUnknownRun) || err == nil && s.Spec == "" {
		return nil
	}
	if err != nil {
		return err
	}
	agent, err := w.pins.load(ctx, s.Spec)
	if err != nil {
		return err
	}
	_, _, err = r.advance(ctx, func(s *loop.State, _ time.Time) loop.Decision {
		return loop.DecideWithdrawal(s, agent, result, agent.MaxToolOutput)
	})
	return err
}
