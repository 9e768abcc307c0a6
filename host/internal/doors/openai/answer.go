package openai

import (
	"context"
	"fmt"
	"iter"
	"slices"

	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/host/internal/doors"
)

// Follow is [doors.Follow] for the run that [Request.Begin] returned.
func (r *Request) Follow(ctx context.Context, c *auth.Client, run string, from doors.From) iter.Seq2[doors.Update, error] {
	if !r.MayBeRepeat() {
		return doors.Follow(ctx, c, run, from)
	}
	now, _ := doors.Look(ctx, c, run) // Following it meets the same error.
	return WithoutVoid(doors.Follow(ctx, c, run, from), now.Void)
}

// WithoutVoid leaves out the attempts that are known to be void, of which [doors.Snapshot] has a list. Neither API
// can take text back, so a stream ends with an error at a void attempt, and its replay must not do so again.
func WithoutVoid(updates iter.Seq2[doors.Update, error], void []int) iter.Seq2[doors.Update, error] {
	return func(yield func(doors.Update, error) bool) {
		for u, err := range updates {
			if (u.Kind == doors.Text || u.Kind == doors.Reasoning) && slices.Contains(void, u.At) {
				continue
			}
			if u.Kind == doors.Void && slices.Contains(void, u.Of) {
				u.Text, u.Sent = "", false
			}
			if !yield(u, err) {
				return
			}
		}
	}
}

// AnswerID identifies one request's part of a run, which is what [Request.Begin] returned.
func AnswerID(run string, from doors.From) string {
	if from == (doors.From{}) {
		return run
	}
	return fmt.Sprintf("%s_%d_%d", run, from.After, from.Settled)
}

// FirstQuestion returns the first of the waits that is a question.
func FirstQuestion(waits []doors.Wait) (doors.Wait, bool) {
	for _, w := range waits {
		if w.Kind == doors.Question {
			return w, true
		}
	}
	return doors.Wait{}, false
}
