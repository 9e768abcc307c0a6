package httpapi_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
)

func TestActivityCountsTheRunsWithinReach(t *testing.T) {
	r := newDesk(t, "")
	ann, gus := r.key("acme/ann", events.CallerUser), r.key("globex/gus", events.CallerUser)
	completed := r.promptAs(ann, "", "hi")
	r.finish(completed)
	r.finish(r.promptAs(ann, "", "fail"))
	r.waitingAs(ann, "", "refund")
	r.finish(r.promptAs(gus, "", "fail"))

	// The runs may fall on both sides of an hour.
	sums := func(who as, query string) (sum [3]int64) {
		for _, p := range r.do(200, "GET /v1/activity"+query, "", who...).Get("periods").Array() {
			sum = [3]int64{sum[0] + p.Get("runs").Int(), sum[1] + p.Get("failed").Int(), sum[2] + p.Get("seconds.of").Int()}
		}
		return sum
	}
	assert.Equal(t, [3]int64{4, 2, 1}, sums(root, ""))
	assert.Equal(t, [3]int64{3, 1, 1}, sums(ann, "?by=hour"))
	assert.Equal(t, [3]int64{1, 1, 0}, sums(root, "?tenant=globex"))
	assert.Zero(t, sums(ann, "?tenant=globex"))
	assert.Zero(t, sums(r.key("acme/vera", events.CallerViewer, "billing"), ""))

	run, err := r.host.Client().Run(r.ctx, completed)
	require.NoError(t, err)
	day := r.do(200, "GET /v1/activity?since="+run.Time.UTC().Format(time.DateOnly), "", ann...).Get("periods.0")
	assert.Equal(t, run.Time.UTC().Truncate(24*time.Hour), day.Get("start").Time())
	assert.InDelta(t, run.Ended.Sub(run.Time).Seconds(), day.Get("seconds.median").Float(), 0.002)
}

func (r *rig) tourActivity() {
	r.do(200, "GET /v1/activity?by=hour&since=2h", "")
	r.refused(400, "hour or day", "GET /v1/activity?by=week", "")
	r.refused(400, "100 hours", "GET /v1/activity?by=hour&since=7d", "")
}
