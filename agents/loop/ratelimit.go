package loop

import (
	"fmt"
	"time"

	"github.com/keel-agents/keel/events"
)

// reservationGrace is how late a reservation under a rate limit may be used. Without a bound,
// timers that all fire at once after downtime would become a burst.
const reservationGrace = time.Second

// RateInterval is the time to leave between reservations so that no minute holds more than
// perMinute calls, even if some are used late.
func RateInterval(perMinute int) time.Duration {
	return (time.Minute + reservationGrace) / time.Duration(perMinute)
}

// throttle appends claim, the event that claims a model call, once the provider's rate limit allows.
func throttle(s *State, in Input, model events.ModelSpec, failed *events.Failure, claim events.Data) Decision {
	// After a wait for memory.model the call is a summary, whose reservation would lapse in a second wait.
	if summarizer := in.Agent.MemoryModel; summarizer != nil && s.timer.ReservedFor == summarizer.Name() {
		model = *summarizer
	}
	if wait := awaitRate(s, in, model, s.timer.TimerSet, failed); wait != nil {
		return wait
	}
	return Append{claim}
}

// awaitRate returns nil if a model may be called now, and otherwise what leads to that. waited is the latest timer.
func awaitRate(s *State, in Input, model events.ModelSpec, waited events.TimerSet, failed *events.Failure) Decision {
	waitedForIt := waited.ReservedFor == model.Name() && in.Now.Sub(waited.Until) < reservationGrace
	if model.RequestsPerMinute == 0 || waitedForIt {
		return nil
	}
	r, last := in.Reservation, s.Last.Sequence.Number
	if r == nil || r.For.follows != last || r.For.Model.Name() != model.Name() || in.Now.Sub(r.At) >= reservationGrace {
		return ReserveRate{Model: model, follows: last}
	}
	if r.At.After(in.Now) {
		reason := fmt.Sprintf("the provider %s takes %d requests a minute", model.Provider, model.RequestsPerMinute)
		return Append{events.TimerSet{Until: r.At, Reason: reason, Failure: failed, ReservedFor: model.Name(), PerMinute: model.RequestsPerMinute}}
	}
	return nil
}
