package doors

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/host/internal/httpapi"
)

// awaitLimit is how long [Await] waits for a run that is queued or at work.
const awaitLimit = 10 * time.Minute

// unfinished is the answer for a run that has not ended.
type unfinished struct {
	events.Ref
	Status     events.Status `json:"status"`
	WaitingFor []awaited     `json:"waiting_for"`
}

// awaited is a call that waits, with the ids that approve and answer take. Or it is the run before a queued one.
type awaited struct {
	Kind      string          `json:"kind"`
	Run       string          `json:"run"`
	CallID    string          `json:"call_id,omitempty"`
	Name      string          `json:"name,omitempty"`
	Arguments json.RawMessage `json:"arguments,omitempty"`
	events.Question
	Self    bool      `json:"self,omitempty"`
	Expires time.Time `json:"expires,omitzero"`
}

// Await answers a prompt that Keel's own API has stored with ?wait=true: 200 once its run has ended, or 202 once it waits.
// If it cannot go on waiting, as when the runtime stops, that is 202 as well. An error would have the client send the prompt again.
func Await(w http.ResponseWriter, r *http.Request, ref events.Ref) error {
	ctx, cancel := context.WithTimeout(r.Context(), awaitLimit)
	defer cancel()
	state := unfinished{Ref: ref, Status: events.StatusQueued, WaitingFor: []awaited{}}
	end, err := state.await(ctx, httpapi.ClientOf(ctx))
	if err != nil {
		_, _ = httpapi.Explain(ctx, err) // It logs a failure of the store.
	}
	if end != nil {
		return httpapi.WriteJSON(w, http.StatusOK, events.Answer{Run: ref.Run, Session: ref.Session, RunEnded: *end})
	}
	return httpapi.WriteJSON(w, http.StatusAccepted, state)
}

// await keeps u up to date until the run waits, or returns its end.
func (u *unfinished) await(ctx context.Context, c *auth.Client) (end *events.RunEnded, err error) {
	now, err := Look(ctx, c, u.Run)
	if err != nil || now.End != nil {
		return now.End, err
	}
	if now.Status == events.StatusQueued {
		before, err := waitingBefore(ctx, c, u.Ref)
		if before != "" {
			u.WaitingFor = append(u.WaitingFor, awaited{Kind: "run", Run: before})
		}
		if err != nil || before != "" {
			return nil, err
		}
	}
	err = track(ctx, c, u.Run, func(t *tracker, updates []Update, _ bool) bool {
		u.Status = events.StatusRunning
		if n := len(updates); n > 0 && updates[n-1].Kind == Ended {
			end = &updates[n-1].End
			return false
		}
		if t.number < now.From.Settled {
			return true
		}
		for _, wait := range t.allWaits() {
			u.Status, u.WaitingFor = events.StatusWaiting, append(u.WaitingFor, describe(wait))
		}
		return u.Status != events.StatusWaiting
	})
	return end, err
}

// waitingBefore returns the run that a queued one is behind, if that one waits.
func waitingBefore(ctx context.Context, c *auth.Client, queued events.Ref) (string, error) {
	run, err := activeIn(ctx, c, queued.Agent, queued.Owner, queued.Session)
	if run == "" || run == queued.Run {
		return "", err
	}
	active, err := Look(ctx, c, run)
	if active.allWaits == nil {
		return "", err
	}
	return active.Run, nil
}

var (
	waitKinds    = map[WaitKind]string{Approval: "approval", Question: "question", ClientTool: "client"}
	outsideKinds = map[string]string{"sleep": "time", "wait_for_event": "event"}
)

func describe(w Wait) awaited {
	return awaited{
		Kind: cmp.Or(waitKinds[w.Kind], outsideKinds[w.Name], "job"), Run: w.Run, CallID: w.logID, Name: w.Name, Arguments: w.Arguments,
		Question: events.Question{Text: w.Question, Options: w.Options, Schema: w.Schema}, Self: w.Self, Expires: w.Expires,
	}
}
