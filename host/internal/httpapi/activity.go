package httpapi

import (
	"cmp"
	"context"
	"math"
	"net/http"
	"slices"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/internal/text"
)

const (
	// maxPeriods and maxTimedRuns bound the work of one request, however many runs there are.
	maxPeriods   = 100
	maxTimedRuns = 200
)

var (
	periodLengths   = map[string]time.Duration{"hour": time.Hour, "day": 24 * time.Hour}
	failedStatuses  = []events.Status{events.StatusError, events.StatusMaxSteps, events.StatusOverBudget}
	startedStatuses = append([]events.Status{events.StatusRunning, events.StatusWaiting, events.StatusCompleted, events.StatusCancelled}, failedStatuses...)
)

// period is what became of the runs that started in one hour or day.
type period struct {
	Start  time.Time    `json:"start"`
	Runs   int          `json:"runs"`
	Failed int          `json:"failed"`
	Usage  events.Usage `json:"usage"`
	// Seconds is nil if no run completed.
	Seconds *runTimes `json:"seconds,omitempty"`
}

// runTimes is how long the latest completed runs of a period took, waits included.
type runTimes struct {
	Median float64 `json:"median"`
	P95    float64 `json:"p95"`
	Of     int     `json:"of"`
}

func getActivity(w http.ResponseWriter, r *http.Request) error {
	query := r.URL.Query()
	by := cmp.Or(query.Get("by"), "day")
	length, known := periodLengths[by]
	if !known {
		return invalid("by takes hour or day, and not %q", text.Line(by, 40))
	}
	since, sinceErr := text.ParseSinceIn(cmp.Or(query.Get("since"), (7*length).String()), time.UTC)
	filter := keel.Filter{Agent: query.Get("agent"), Tenant: query.Get("tenant"), User: query.Get("user"), Brief: true}
	if err := cmp.Or(badParameter("since", sinceErr), checkName("agent's name", filter.Agent), checkOwner(query)); err != nil {
		return err
	}
	first, now := since.UTC().Truncate(length), time.Now()
	if now.Sub(first) >= maxPeriods*length {
		return invalid("that is over the limit of %d %ss; give a later since", maxPeriods, by)
	}
	var periods []period
	for start := first; !start.After(now); start = start.Add(length) {
		filter.Since, filter.Until = start, start.Add(length-time.Nanosecond)
		p, err := measurePeriod(r.Context(), clientOf(r), filter)
		if err != nil {
			return err
		}
		periods = append(periods, p)
	}
	return writeList(w, "periods", periods)
}

func measurePeriod(ctx context.Context, client *auth.Client, f keel.Filter) (period, error) {
	f.Statuses = startedStatuses
	all, err := client.Total(ctx, f)
	p := period{Start: f.Since, Runs: all.Runs, Usage: all.Usage}
	if err != nil || all.Runs == 0 {
		return p, err
	}
	f.Statuses = failedStatuses
	failed, err := client.Total(ctx, f)
	if err != nil {
		return p, err
	}
	p.Failed = min(failed.Runs, p.Runs) // A run may start and fail between the two counts.
	p.Seconds, err = timeRuns(ctx, client, f)
	return p, err
}

func timeRuns(ctx context.Context, client *auth.Client, f keel.Filter) (*runTimes, error) {
	f.Statuses = []events.Status{events.StatusCompleted}
	var seconds []float64
	for run, err := range client.Runs(ctx, f) {
		if err != nil {
			return nil, err
		}
		seconds = append(seconds, max(run.Ended.Sub(run.Time).Seconds(), 0))
		if len(seconds) == maxTimedRuns {
			break
		}
	}
	if len(seconds) == 0 {
		return nil, nil
	}
	slices.Sort(seconds)
	quantile := func(q float64) float64 { return seconds[int(math.Ceil(q*float64(len(seconds))))-1] }
	return &runTimes{Median: quantile(0.5), P95: quantile(0.95), Of: len(seconds)}, nil
}
