package agents

import (
	"github.com/keel-agents/keel/events"
)

// A run whose log has lost something cannot know what it has done. So it does no
// more: it is wound down as if cancelled, and ends with an error.

// noteDamage takes note of events that are missing from the log.
func (s *state) noteDamage(e events.Event, d events.LogDamaged) {
	if s.first.Data == nil {
		s.first = e
	}
	s.damage, s.gapped = "its log is damaged: "+d.Reason, true
}

// decideDamage comes before every other decision. It is nil for a sound run.
func (s *state) decideDamage() decision {
	if s.damage == "" || s.ended != nil {
		return nil
	}
	return giveUpFor(s.damage)
}

// giveUpFor is the event that winds a damaged run down. It is a hand-off, which the damage may have taken.
func giveUpFor(reason string) decision {
	return write{events.CancelRequested{By: "keel", Reason: reason, Damaged: true}}
}

// cancelled is how a run ends once it is wound down.
func (s *state) cancelled() events.RunEnded {
	if !s.cancel.Damaged {
		return events.RunEnded{Status: events.StatusCancelled}
	}
	return events.RunEnded{Status: events.StatusError, Error: &events.Error{Source: events.SourceEngine, Message: "the run cannot go on, since " + s.cancel.Reason}}
}

// cutShort is the result of a call that is open when its run is wound down.
func (s *state) cutShort(c call) events.ToolResult {
	if !s.cancel.Damaged {
		return c.interrupted(errCancelled.Error())
	}
	if c.claim == nil && c.release != nil && !c.release.Waits() {
		c.claim = &events.Claim{} // Its tool.start may be what was lost.
	}
	return c.interrupted(s.cancel.Reason)
}
