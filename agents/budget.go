package agents

import (
	"cmp"
	"time"

	"github.com/keel-agents/keel/events"
)

// budget is the tighter of the agent's own and the share that a parent gave.
func (s *state) budget(agent *pinned) events.Budget {
	if s.started.Parent == nil {
		return agent.Budget
	}
	own, share := agent.Budget, s.started.Parent.Budget
	return events.Budget{Tokens: tighter(own.Tokens, share.Tokens), Dollars: tighter(own.Dollars, share.Dollars), Time: tighter(own.Time, share.Time)}
}

func tighter[T int | float64 | time.Duration](a, b T) T { return min(cmp.Or(a, b), cmp.Or(b, a)) }

// spent names the limit that the run has reached, or returns "".
func (s *state) spent(agent *pinned) string {
	switch b := s.budget(agent); {
	case b.Tokens > 0 && s.usage.Input+s.usage.Output >= b.Tokens:
		return "tokens"
	case b.Dollars > 0 && s.usage.Dollars >= b.Dollars:
		return "dollars"
	case b.Time > 0 && s.worked >= b.Time:
		return "time"
	default:
		return ""
	}
}

// spentBy reports whether what a failed call consumed, which is not yet in the log, leaves nothing for another.
func (s *state) spentBy(failed *events.Failure, agent *pinned) bool {
	if failed == nil || failed.Usage == (events.Usage{}) {
		return false
	}
	after := *s
	after.spend(failed.Usage)
	return after.spent(agent) != ""
}

// share is what one sub-agent may spend. Those of a step divide the tokens and
// dollars that are left, so that together they stay within them. They work at the
// same time, so each has all of that.
func (s *state) share(agent *pinned) events.Budget {
	sharers := 0
	for _, c := range s.step.calls {
		if tool, _ := agent.tool(c.Name); isSubagent(tool) && c.result == nil {
			sharers++
		}
	}
	b := s.budget(agent)
	if b.Tokens > 0 {
		b.Tokens = max((b.Tokens-s.usage.Input-s.usage.Output)/sharers, 1)
	}
	if b.Dollars > 0 {
		b.Dollars = (b.Dollars - s.usage.Dollars) / float64(sharers)
	}
	if b.Time > 0 {
		b.Time -= s.worked
	}
	return b
}
