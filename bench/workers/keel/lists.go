package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bench/internal/work"
	"github.com/keel-agents/keel/events"
)

// pages is the task that times a query's first page, each time for another old run, and checks how many runs it has.
func (w *worker) pages(list func(context.Context, url.Values) (int, error)) work.Handler {
	return func(ctx context.Context, o work.Order) (work.Figures, error) {
		var took []time.Duration
		all, err := work.Repeat(ctx, work.Order{Count: o.Count, For: o.For}, func(ctx context.Context) error {
			query, err := w.queryOf(ctx, o)
			if err != nil {
				return err
			}
			began := time.Now()
			listed, err := list(ctx, query)
			took = append(took, time.Since(began))
			if err != nil {
				return err
			}
			// Only a store of a few hundred runs may have less than a page before an old one.
			if listed > o.Finds || listed < min(o.Finds, o.Stored/20+1) {
				return fmt.Errorf("?%s listed %d runs, and not %d", query.Encode(), listed, o.Finds)
			}
			return nil
		})
		if err != nil {
			return work.Figures{}, err
		}
		return work.Summarize(took, all.Elapsed), nil
	}
}

// queryOf fills in the placeholders of an order's query from an old run.
func (w *worker) queryOf(ctx context.Context, o work.Order) (url.Values, error) {
	n := oldNumber(o.Stored)
	query := strings.NewReplacer("{word}", wordOf(n), "{session}", endedRef(n).Session).Replace(o.Query)
	if strings.Contains(query, "{time}") {
		run, err := w.client.Run(ctx, endedRef(n).Run)
		if err != nil {
			return nil, err
		}
		query = strings.ReplaceAll(query, "{time}", run.Time.UTC().Format(time.RFC3339Nano))
	}
	return url.ParseQuery(query)
}

func (w *worker) listByClient(ctx context.Context, query url.Values) (listed int, err error) {
	filter, err := filterOf(query)
	if err != nil {
		return 0, err
	}
	for _, err := range w.client.Runs(ctx, filter) {
		if err != nil {
			return 0, err
		}
		listed++
		if listed == work.Page {
			break
		}
	}
	return listed, nil
}

// filterOf is the client's form of a query of GET /v1/runs.
func filterOf(query url.Values) (f keel.Filter, err error) {
	f = keel.Filter{
		Agent: query.Get("agent"), Session: query.Get("session"), Search: query.Get("search"),
		Skill: query.Get("skill"), Tool: query.Get("tool"), Model: query.Get("model"), Sort: keel.Sort(query.Get("sort")),
	}
	for status := range strings.SplitSeq(query.Get("status"), ",") {
		if status != "" {
			f.Statuses = append(f.Statuses, events.Status(status))
		}
	}
	if query.Has("until") {
		f.Until, err = time.Parse(time.RFC3339Nano, query.Get("until"))
	}
	return f, err
}

func (w *worker) listOverHTTP(ctx context.Context, query url.Values) (int, error) {
	query.Set("limit", strconv.Itoa(work.Page))
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, w.host.HTTPURL()+"/v1/runs?"+query.Encode(), nil)
	if err != nil {
		return 0, err
	}
	req.Header.Set("Authorization", "Bearer "+w.host.HTTPToken())
	res, err := http.DefaultClient.Do(req)
	if err != nil {
		return 0, err
	}
	defer res.Body.Close()
	if res.StatusCode != http.StatusOK {
		return 0, fmt.Errorf("GET %s: %s", req.URL.RequestURI(), res.Status)
	}
	var page struct {
		Runs []keel.Run `json:"runs"`
	}
	err = json.NewDecoder(res.Body).Decode(&page)
	return len(page.Runs), err
}

func (w *worker) listApprovals(ctx context.Context, o work.Order) (work.Figures, error) {
	began, listed := time.Now(), 0
	for _, err := range w.client.Approvals(ctx, keel.ApprovalFilter{}) {
		if err != nil {
			return work.Figures{}, err
		}
		listed++
	}
	if listed != o.Finds {
		return work.Figures{}, fmt.Errorf("listed %d approvals, and not %d", listed, o.Finds)
	}
	return work.Figures{Count: listed, Elapsed: time.Since(began)}, nil
}
