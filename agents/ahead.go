package agents

import (
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

// A worker that will itself be handed a tool's result need not wait for that to end
// the step and begin the next: one flush can store all three. The model is still
// called only by the holder of the hand-off. If that is another after all, it takes
// the call over, as from a worker that died.

// headStart is the claim under which a step was begun for a hand-off's first delivery.
type headStart struct {
	handoff int
	claim   events.Claim
}

// getsNextHandoff reports whether a head start pays, and no other worker would take it.
func (w *Worker) getsNextHandoff() bool {
	if !w.bus.Runs.GroupCommits() || !w.config.Agents || w.taking.Err() != nil {
		return false
	}
	ads, err := w.peers(false)
	return err == nil && !slices.ContainsFunc(ads, func(ad kv.Advertisement) bool { return len(ad.Agents) > 0 })
}

// withHeadStart adds to a hand-off that decide writes the events that its holder would write at once.
func (r *run) withHeadStart(agent *pinned, decide func(*state, time.Time) decision) func(*state, time.Time) decision {
	claim := claimOf(bus.Delivery{Count: 1})
	return func(s *state, now time.Time) decision {
		if drafted := s.handoff > r.last.Event.Sequence.Number; !drafted {
			return decide(s, now)
		}
		r.ahead.Store(&headStart{s.handoff, claim})
		if next, ok := s.decide(input{now: now, handoff: s.handoff, claim: claim, agent: agent}).(write); ok {
			return next
		}
		return rest{}
	}
}

// claimFor returns the claim of a hand-off's delivery. A head start serves only once.
func (r *run) claimFor(d bus.Delivery, handoff int) events.Claim {
	if ahead := r.ahead.Load(); ahead != nil && ahead.handoff == handoff && d.Count == 1 && r.ahead.CompareAndSwap(ahead, nil) {
		return ahead.claim
	}
	return claimOf(d)
}
