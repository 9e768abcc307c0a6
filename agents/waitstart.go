package agents

import (
	"cmp"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// takenEvent is an event that ended one of a run's waits, or one of a sub-agent's.
type takenEvent struct {
	// pattern is what was waited for, or "" for a sub-agent, which may have waited for anything.
	pattern string
	at      time.Time
}

// takenEvents is all those of a run.
type takenEvents []takenEvent

// with adds the event, if there is one, that gave a call its result.
func (taken takenEvents) with(c *call, result events.ToolResult) takenEvents {
	if c == nil || c.release == nil || result.EventTime.IsZero() {
		return taken
	}
	return append(taken, takenEvent{pattern: c.release.Awaits, at: result.EventTime})
}

// latest returns the time of the newest one that a wait on a pattern could take again, or zero.
func (taken takenEvents) latest(pattern string) (at time.Time) {
	for _, e := range taken {
		if e.at.After(at) && naming.Overlap(cmp.Or(e.pattern, ">"), cmp.Or(pattern, ">")) {
			at = e.at
		}
	}
	return at
}

// waitStart is the time of the oldest event that a wait on a pattern takes. A run's
// waits reach back to when it was asked for, however long it was queued, but take no event twice.
func (s *state) waitStart(pattern string) time.Time {
	since := cmp.Or(s.started.PromptTime, s.first.Time)
	switch parent, cause := s.started.Parent, s.started.Trigger; {
	case parent != nil && !parent.Since.IsZero():
		since = parent.Since
	case cause != nil && !cause.Time.IsZero() && s.started.Origin == nil:
		since = cause.Time.Add(time.Nanosecond)
	}
	if last := s.taken.latest(pattern); !last.Before(since) {
		return last.Add(time.Nanosecond)
	}
	return since
}
