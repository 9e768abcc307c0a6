package doors

import (
	"context"
	"fmt"
	"iter"
	"net/http"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
)

// FollowOpenPauses is [Follow] without the pauses that are over by the time they are reached. It is for a
// protocol that reports a run's state, and so must not tell a repeated request that the run still waits.
func FollowOpenPauses(ctx context.Context, c *auth.Client, run string, from From) iter.Seq2[Update, error] {
	return func(yield func(Update, error) bool) {
		for u, err := range Follow(ctx, c, run, from) {
			if u.Kind == Paused {
				var now Snapshot
				now, err = Look(ctx, c, run)
				if err == nil && u.At < now.From.Settled {
					continue
				}
			}
			if !yield(u, err) || err != nil {
				return
			}
		}
	}
}

// MayAnswer reports whether a caller's role lets it answer a wait. It only decides what a door
// offers: [Settle] makes the check that counts.
func (w Wait) MayAnswer(c *auth.Client) bool {
	switch w.Kind {
	case ClientTool:
		return c.May(auth.Converse)
	case Approval:
		return c.May(auth.Answer) && (w.Self || c.Caller().Role != events.CallerUser)
	default:
		return c.May(auth.Answer)
	}
}

// String returns "approval", "question" or "client_tool".
func (k WaitKind) String() string {
	return [...]string{Approval: "approval", Question: "question", ClientTool: "client_tool"}[k]
}

// Failure says in words why a run did not complete.
func Failure(end events.RunEnded) string {
	switch {
	case end.Error != nil:
		return "The run failed: " + end.Error.Error()
	case end.Status == events.StatusCancelled:
		return "The run was cancelled."
	default:
		return fmt.Sprintf("The run ended as %s before it had an answer.", end.Status)
	}
}

// BaseURL returns the address that a door gives out for itself: the public URL, or else the one that the request used.
func BaseURL(r *http.Request, publicURL string) string {
	switch {
	case publicURL != "":
		return publicURL
	case r.TLS != nil:
		return "https://" + r.Host
	default:
		return "http://" + r.Host
	}
}
