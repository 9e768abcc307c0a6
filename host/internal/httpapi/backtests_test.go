package httpapi_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/backtest"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

// keepBacktest stores a report of some runs, as kctl backtest does.
func (r *rig) keepBacktest(id string, runs ...string) {
	b, err := bus.New(r.host.Conn())
	require.NoError(r.t, err)
	store := kv.New(b)
	require.NoError(r.t, store.SaveBacktest(r.ctx, backtest.Report{ID: id, Started: time.Now()}))
	for _, run := range runs {
		ref, err := r.host.Client().Locate(r.ctx, run)
		require.NoError(r.t, err)
		side := &backtest.Run{Status: events.StatusCompleted, Calls: []backtest.Call{{Name: "refund", Arguments: []byte(`{"amount":7}`)}}}
		require.NoError(r.t, store.SaveBacktestResult(r.ctx, id, backtest.Result{
			Ref: ref, Outcome: backtest.Changed, Causes: []string{"the answer changed"}, Input: "from " + ref.User, Before: side, After: side,
			Checks: []backtest.Check{{Expect: "true", Passed: true}},
		}))
	}
}

func TestABacktestShowsACallerOnlyTheRunsWithinItsReach(t *testing.T) {
	r := newDesk(t, "")
	ann, gus := r.key("acme/ann", events.CallerUser), r.key("globex/gus", events.CallerUser)
	viewer, root := r.key("acme/vera", events.CallerViewer), r.key("root", events.CallerOperator)
	anns, guss := r.promptAs(ann, "s", "hi"), r.promptAs(gus, "s", "hi")
	r.finish(anns)
	r.finish(guss)
	r.keepBacktest("bt_1", guss, anns)
	r.keepBacktest("bt_2", guss)

	assert.Equal(t, `[["bt_2","bt_1"],[1,2]]`, r.do(200, "GET /v1/backtests", "", root...).Get("[backtests.#.id,backtests.#.summary.runs]").Raw)
	assert.Equal(t, `[["bt_1"],[1]]`, r.do(200, "GET /v1/backtests", "", viewer...).Get("[backtests.#.id,backtests.#.summary.runs]").Raw)
	assert.NotContains(t, r.raw(viewer, "/v1/backtests/bt_1"), guss)
	r.do(404, "GET /v1/backtests/bt_2", "", viewer...)
	r.do(403, "GET /v1/backtests", "", ann...)

	first := r.do(200, "GET /v1/backtests/bt_1?limit=1", "", root...)
	rest := r.do(200, "GET /v1/backtests/bt_1?limit=1&cursor="+first.Get("next").Str, "", root...)
	assert.Equal(t, []string{guss, anns, ""}, []string{first.Get("results.0.run").Str, rest.Get("results.0.run").Str, rest.Get("next").Str})
	assert.Equal(t, `{"amount":7}`, rest.Get("results.0.after.calls.0.arguments").Raw)
	next := r.do(200, "GET /v1/backtests?limit=1", "", root...).Get("next").Str
	assert.Equal(t, `["bt_1"]`, r.do(200, "GET /v1/backtests?cursor="+next, "", root...).Get("backtests.#.id").Raw)

	r.do(204, "DELETE /v1/agents/default/sessions/s", "", gus...)
	assert.Equal(t, `[["bt_1"],[1]]`, r.do(200, "GET /v1/backtests", "", root...).Get("[backtests.#.id,backtests.#.summary.runs]").Raw)
}

func (r *rig) tourBacktests() {
	assert.Empty(r.t, r.do(200, "GET /v1/backtests", "").Get("backtests").Array())
	r.do(404, "GET /v1/backtests/*", "")
	run := r.prompt("hi")
	r.finish(run)
	r.keepBacktest("bt_1", run)
	r.do(200, "GET /v1/backtests/bt_1", "")
	r.do(400, "GET /v1/backtests?limit=0", "")
	r.do(400, "GET /v1/backtests/bt_1?cursor=x", "")
}
