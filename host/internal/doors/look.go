package doors

import (
	"bytes"
	"context"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
)

// Snapshot is a run at one moment.
type Snapshot struct {
	events.Ref
	// Input and Options are what the caller may see of its prompt. A queued run's options are only its labels.
	Input   string
	Options events.PromptOptions
	Status  events.Status
	// At is the number of its latest event.
	At int
	// Began and Time are those of its first and latest events, or of its prompt while it is queued.
	Began, Time time.Time
	// Text is what the model has said so far, with a blank line between steps, and without what was made void.
	Text string
	// Void is the At of each attempt that was made void.
	Void []int
	// Waits is set while it is paused, and End once it has ended.
	Waits []Wait
	End   *events.RunEnded
	// From has [Follow] replay the run from its start, but for the pauses that are over.
	From From

	allWaits []Wait
}

// Look returns a run as it is now, and does not wait. It may return [keel.ErrUnknownRun].
func Look(ctx context.Context, c *auth.Client, run string) (Snapshot, error) {
	s := Snapshot{Status: events.StatusRunning}
	var said Transcript
	t, err := replay(ctx, c, run, func(_ *tracker, updates []Update, _ bool) bool {
		for _, u := range updates {
			said.Add(u)
			switch u.Kind {
			case Started:
				s.Ref, s.Input, s.Options, s.Began = u.Ref, u.Input, u.Options, u.Time
			case Void:
				s.Void = append(s.Void, u.Of)
			case Ended:
				s.Status, s.End = u.End.Status, &u.End
			}
		}
		return true
	})
	if err != nil {
		return Snapshot{}, err
	}
	if t.number == 0 {
		queued, err := c.Run(ctx, run)
		ref := events.Ref{Agent: queued.Agent, Session: queued.Session, Run: run, Owner: queued.Caller.Owner()}
		options := events.PromptOptions{Labels: queued.Labels}
		return Snapshot{Ref: ref, Input: queued.Input, Options: options, Status: events.StatusQueued, Began: queued.Time, Time: queued.Time}, err
	}
	s.Time, s.Text, s.Waits, s.From = t.time, said.String(), t.waits(), From{Settled: t.changed}
	s.At, s.allWaits = t.number, t.allWaits()
	if s.Waits != nil {
		s.Status = events.StatusWaiting
	}
	return s, nil
}

// LookIn is [Look] for a route that names an agent. Another agent's run is [keel.ErrUnknownRun].
func LookIn(ctx context.Context, c *auth.Client, agent, run string) (Snapshot, error) {
	s, err := Look(ctx, c, run)
	if err == nil && s.Agent != agent {
		return Snapshot{}, keel.ErrUnknownRun
	}
	return s, err
}

// Transcript gathers the text of updates, without what they make void. The zero value is empty.
type Transcript struct {
	attempts [][]byte
	// at is that of the last of them.
	at int
}

// Add takes in an update. It ignores all but [Text] and [Void].
func (t *Transcript) Add(u Update) {
	switch {
	case u.Kind == Text && u.At != t.at:
		t.attempts, t.at = append(t.attempts, []byte(u.Text)), u.At
	case u.Kind == Text:
		t.attempts[len(t.attempts)-1] = append(t.attempts[len(t.attempts)-1], u.Text...)
	case u.Kind == Void && u.Of == t.at && t.at != 0:
		t.attempts, t.at = t.attempts[:len(t.attempts)-1], 0
	}
}

// String returns the text, with a blank line between that of two steps.
func (t *Transcript) String() string { return string(bytes.Join(t.attempts, []byte("\n\n"))) }
