package httpapi

import (
	"cmp"
	"iter"
	"net/http"
	"net/url"
	"strconv"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/listing"
	"github.com/keel-agents/keel/internal/text"
)

// The query parameters of the two lists.
var (
	approvalParameters = []string{"agent", "tenant", "user", "label", "limit", "cursor"}
	runParameters      = append([]string{
		"session", "status", "since", "until", "unknown", "search", "skill", "tool", "model", "score", "origin", "trigger", "sort",
	}, approvalParameters...)
)

type runPage struct {
	Runs []keel.Run `json:"runs"`
	Next string     `json:"next,omitempty"`
}

func listRuns(w http.ResponseWriter, r *http.Request) error {
	filter, filterErr := readFilter(r.URL.Query())
	paging, err := readPaging(r.URL.Query())
	if err := cmp.Or(filterErr, err); err != nil {
		return err
	}
	filter.After, filter.Brief = paging.after.ID, true // Each prompt may have 512 KiB.
	runs, next, err := firstPage(clientOf(r).Runs(r.Context(), filter), paging.limit, func(run keel.Run) string { return run.Cursor })
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, runPage{Runs: runs, Next: next})
}

func readFilter(query url.Values) (keel.Filter, error) {
	f := keel.Filter{
		Agent: query.Get("agent"), Session: query.Get("session"), Tenant: query.Get("tenant"), User: query.Get("user"),
		Search: query.Get("search"), Skill: query.Get("skill"), Tool: query.Get("tool"), Model: query.Get("model"), Sort: keel.Sort(query.Get("sort")),
		Scores: query["score"], Origin: query.Get("origin"), Trigger: query.Get("trigger"),
	}
	if names := query["session"]; len(names) > 1 {
		f.Session, f.Sessions = "", names
	}
	var statusErr, labelErr, sinceErr, untilErr, unknownErr error
	f.Statuses, statusErr = listing.ParseStatuses(query["status"])
	f.Labels, labelErr = listing.ParseLabels(query["label"])
	f.Since, sinceErr = text.ParseSince(query.Get("since"))
	f.Until, untilErr = listing.ParseUntil(query.Get("until"))
	f.Unknown, unknownErr = strconv.ParseBool(cmp.Or(query.Get("unknown"), strconv.FormatBool(query.Has("unknown"))))
	if unknownErr != nil {
		return f, invalid("unknown takes true or false")
	}
	return f, cmp.Or(
		badParameter("status", statusErr), badParameter("label", labelErr), badParameter("since", sinceErr), badParameter("until", untilErr),
		badParameter("search", listing.CheckSearch(f.Search)), badParameter("sort", listing.Sort(f.Sort).Check()),
		badParameter("score", listing.CheckScores(f.Scores)), checkName("session's name", f.Session), checkName("agent's name", f.Agent), checkOwner(query),
	)
}

// checkOwner refuses an empty tenant or user, so that a backend's unset variable does not list everyone's runs.
func checkOwner(query url.Values) error {
	for _, name := range []string{"tenant", "user"} {
		if query.Has(name) && query.Get(name) == "" {
			return invalid("%s is empty; give a name, or leave the parameter out", name)
		}
	}
	return cmp.Or(checkName("tenant's name", query.Get("tenant")), checkName("user's name", query.Get("user")))
}

// badParameter returns the refusal of a parameter's value, or nil if err is.
func badParameter(name string, err error) error {
	if err == nil {
		return nil
	}
	return invalid("%s %v", name, err)
}

type approvalPage struct {
	Approvals []keel.Approval `json:"approvals"`
	Next      string          `json:"next,omitempty"`
}

// readCallFilter reads the query of a list of calls that wait.
func readCallFilter(query url.Values) (f keel.ApprovalFilter, limit int, err error) {
	labels, labelErr := listing.ParseLabels(query["label"])
	paging, err := readPaging(query)
	f = keel.ApprovalFilter{Agent: query.Get("agent"), Tenant: query.Get("tenant"), User: query.Get("user"), Labels: labels, After: paging.after.ID}
	return f, paging.limit, cmp.Or(badParameter("label", labelErr), checkOwner(query), err)
}

type unansweredPage struct {
	Calls []keel.Unanswered `json:"calls"`
	Next  string            `json:"next,omitempty"`
}

func listUnanswered(w http.ResponseWriter, r *http.Request) error {
	filter, limit, err := readCallFilter(r.URL.Query())
	filter.Kind = events.AnswerKind(r.URL.Query().Get("kind"))
	if err := cmp.Or(err, badParameter("kind", filter.Kind.Check())); err != nil {
		return err
	}
	calls, next, err := firstPage(clientOf(r).Unanswered(r.Context(), filter), limit, func(c keel.Unanswered) string { return c.Cursor })
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, unansweredPage{Calls: calls, Next: next})
}

func listApprovals(w http.ResponseWriter, r *http.Request) error {
	filter, limit, err := readCallFilter(r.URL.Query())
	if err != nil {
		return err
	}
	approvals, next, err := firstPage(clientOf(r).Approvals(r.Context(), filter), limit, func(a keel.Approval) string { return a.Cursor })
	if err != nil {
		return err
	}
	return writeJSON(w, http.StatusOK, approvalPage{Approvals: approvals, Next: next})
}

// firstPage returns the first items of a list that has cursors of its own, and the cursor for the rest, if any.
func firstPage[T any](all iter.Seq2[T, error], limit int, cursorOf func(T) string) (items []T, next string, _ error) {
	for item, err := range all {
		if err != nil {
			return nil, "", err
		}
		if len(items) == limit {
			return items, cursor{ID: cursorOf(items[limit-1])}.String(), nil
		}
		items = append(items, item)
	}
	return orEmpty(items), "", nil
}
