package httpapi

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"iter"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

const (
	defaultPage = 50
	largestPage = 1000
	// listedInput keeps a page small, when each prompt may have 512 KiB.
	listedInput = 1000
)

func (a *API) getRun(w http.ResponseWriter, r *http.Request) error {
	run, err := a.run(r.Context(), r.PathValue("run"))
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, run)
}

func (a *API) run(ctx context.Context, id string) (keel.Run, error) {
	filter := keel.Filter{}
	for e, err := range a.client.Replay(ctx, id) {
		if err != nil {
			return keel.Run{}, err
		}
		filter.Agent, filter.Session = e.Agent, e.Session
		break
	}
	for run, err := range a.client.Runs(ctx, filter) {
		if err != nil || run.ID == id {
			return run, err
		}
	}
	return keel.Run{}, keel.ErrUnknownRun
}

type runPage struct {
	Runs []keel.Run `json:"runs"`
	Next string     `json:"next,omitempty"`
}

// runCursor is the last run of a page.
type runCursor struct {
	Run  string    `json:"run"`
	Time time.Time `json:"time"`
}

func (a *API) listRuns(w http.ResponseWriter, r *http.Request) error {
	filter, err := readFilter(r.URL.Query())
	if err != nil {
		return err
	}
	limit, after, err := readPaging[runCursor](r.URL.Query())
	if err != nil {
		return err
	}
	runs, err := runsAfter(a.client.Runs(r.Context(), filter), after, limit+1)
	if err != nil {
		return err
	}
	page := runPage{Runs: orEmpty(runs[:min(limit, len(runs))])}
	if len(runs) > limit {
		page.Next = encodeCursor(runCursor{Run: runs[limit-1].ID, Time: runs[limit-1].Time})
	}
	return writeJSON(w, http.StatusOK, page)
}

// runsAfter returns at least n of the runs that follow a cursor, if there are as many.
// They are in the store's order, which their times follow only roughly, so the cursor's
// time decides only if its run has left the list.
func runsAfter(all iter.Seq2[keel.Run, error], after runCursor, n int) ([]keel.Run, error) {
	const clockSkew = 10 * time.Second
	var runs []keel.Run
	passed := after.Run == ""
	for run, err := range all {
		switch {
		case err != nil:
			return nil, err
		case run.ID == after.Run && run.Time.Equal(after.Time):
			runs, passed = nil, true
		case passed || run.Time.Before(after.Time):
			run.Input = text.Prefix(run.Input, listedInput)
			runs = append(runs, run)
		}
		if len(runs) >= n && (passed || after.Time.Sub(run.Time) > clockSkew) {
			break
		}
	}
	return runs, nil
}

func readFilter(query url.Values) (f keel.Filter, err error) {
	f = keel.Filter{Agent: query.Get("agent"), Session: query.Get("session"), Status: events.Status(query.Get("status"))}
	known := []string{"queued", "running", "waiting", "completed", "max_steps", "over_budget", "cancelled", "error"}
	if f.Status != "" && !slices.Contains(known, string(f.Status)) {
		return f, invalid("there is no status %q; %s", text.Line(string(f.Status), 40), text.Hint(string(f.Status), known))
	}
	if f.Since, err = text.ParseSince(query.Get("since")); err != nil {
		return f, invalid("since %v", err)
	}
	if f.Unknown, err = strconv.ParseBool(cmp.Or(query.Get("unknown"), strconv.FormatBool(query.Has("unknown")))); err != nil {
		return f, invalid("unknown takes true or false")
	}
	return f, cmp.Or(checkName("session's name", f.Session), checkName("agent's name", f.Agent))
}

func readPaging[Cursor any](query url.Values) (limit int, after Cursor, err error) {
	if limit, err = strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(defaultPage))); err != nil || limit < 1 || limit > largestPage {
		return 0, after, invalid("limit takes a number from 1 to %d; for more, send each page's next as cursor", largestPage)
	}
	if cursor := query.Get("cursor"); cursor != "" {
		if raw, err := base64.RawURLEncoding.DecodeString(cursor); err != nil || json.Unmarshal(raw, &after) != nil {
			return 0, after, invalid("the cursor is not one of this list's; send a page's next as it is")
		}
	}
	return limit, after, nil
}

func encodeCursor[Cursor any](c Cursor) string {
	raw, _ := json.Marshal(c) // Strings and times always encode.
	return base64.RawURLEncoding.EncodeToString(raw)
}
