package httpapi

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// listedInput keeps a page small, when each prompt may have 512 KiB.
const listedInput = 1000

func (a *API) getRun(w http.ResponseWriter, r *http.Request) error {
	run, err := a.client.Run(r.Context(), r.PathValue("run"))
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, run)
}

type runPage struct {
	Runs []keel.Run `json:"runs"`
	Next string     `json:"next,omitempty"`
}

func (a *API) listRuns(w http.ResponseWriter, r *http.Request) error {
	filter, filterErr := readFilter(r.URL.Query())
	paging, err := readPaging(r.URL.Query())
	if err := cmp.Or(filterErr, err); err != nil {
		return err
	}
	if paging.after.ID != "" {
		filter.Until = paging.after.Time.Add(time.Second) // Runs that started together are not stored in the order of their times.
	}
	shortened := func(yield func(keel.Run, error) bool) {
		for run, err := range a.client.Runs(r.Context(), filter) {
			if run.Input = strings.Clone(text.Prefix(run.Input, listedInput)); !yield(run, err) {
				return
			}
		}
	}
	runs, next, err := pageOf(shortened, paging, func(run keel.Run) cursor { return cursor{run.ID, run.Time} })
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, runPage{Runs: runs, Next: next})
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
