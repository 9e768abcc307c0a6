package kv

import (
	"context"
	"strconv"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// heldAnswerKey has the attempt in it, so that a worker which has lost its model call to another
// cannot overwrite that one's answer.
func heldAnswerKey(ref events.Ref, attempt string) key {
	k := sessionKey(ref, "held."+naming.Escape(ref.Run)+"."+attempt)
	k.owner = ref // A large one goes when its run does.
	return k
}

// HoldAnswer keeps a model's answer out of the run's log until hooks have checked it. attempt is
// the number of the event that began the model call.
func (s *Store) HoldAnswer(ctx context.Context, ref events.Ref, attempt int, text string) error {
	return put(ctx, s, heldAnswerKey(ref, strconv.Itoa(attempt)), text)
}

// HeldAnswer returns what [Store.HoldAnswer] stored, or [bus.ErrNotFound].
func (s *Store) HeldAnswer(ctx context.Context, ref events.Ref, attempt int) (string, error) {
	text, _, err := load[string](ctx, s, heldAnswerKey(ref, strconv.Itoa(attempt)))
	return text, err
}

// RemoveHeldAnswers removes all that a run has held.
func (s *Store) RemoveHeldAnswers(ctx context.Context, ref events.Ref) error {
	return s.bus.Streams.Purge(ctx, sessions.stream(), heldAnswerKey(ref, "*").subject(), 0)
}
