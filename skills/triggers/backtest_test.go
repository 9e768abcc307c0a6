package triggers

import (
	"fmt"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/skills"
)

func (w *world) backtest(skill skills.Skill, since, until time.Time) Report {
	report, err := Backtest(w.ctx, w.bus, skill, since, until)
	require.NoError(w, err)
	return report
}

func TestABacktestAgreesWithTheLiveTrigger(t *testing.T) {
	w := setUp(t)
	w.stream(jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.>"}, AllowDirect: true})
	for i := range 300 {
		w.publish("shop.a", fmt.Sprintf(`{"specversion":"1.0","id":"%d","data":{"n":%[1]d}}`, i%250))
	}
	w.publish("shop.a", `{}`)
	w.publish("shop.b", `{"n":1}`)
	// These are near the gaps between the events, so the batches depend on the stored times.
	for i, rule := range []*events.Batching{nil, {Key: "{{ data.n % 3 }}", Quiet: "1ms", MaxWait: "3ms", Max: 7}, {Quiet: "300us"}} {
		skill := on(fmt.Sprint("s", i), "shop.a", skills.Trigger{Start: "all", Filter: "data.n % 10 != 0", Batch: rule})
		consumers := w.info("SHOP").State.Consumers
		report := w.backtest(skill, time.Time{}, time.Time{})
		assert.Equal(t, consumers, w.info("SHOP").State.Consumers)
		assert.Empty(t, w.inbox(skill.ID))
		assert.Equal(t, []int{301, 30, 1, 45}, []int{report.Events, report.Filtered, report.Errors, report.Repeats})
		require.Len(t, report.Failures, 1)
		assert.Contains(t, report.Failures[0].Error, "no such key: n")
		assert.Equal(t, "SHOP:301", report.Failures[0].Events[0].ID)

		w.start(skill)
		w.await(skill.ID, func(t keel.Trigger) bool { return t.Errors == 1 && t.Waiting == 0 })
		assert.Len(t, w.inbox(skill.ID), report.Runs)
	}
}

func TestABacktestKeepsToItsTimes(t *testing.T) {
	w := setUp(t)
	skill := batched("shop.a", "", 9, skills.Trigger{Start: "2999-01-01"})
	_, err := Backtest(w.ctx, w.bus, skill, time.Time{}, time.Time{})
	require.ErrorContains(t, err, "no stream holds shop.a")
	w.shop()
	var stored []time.Time
	for range 4 {
		w.publish("shop.a", "1")
		stored = append(stored, w.info("SHOP").State.LastTime)
		time.Sleep(time.Millisecond) // A coarse clock would give two the same time.
	}
	report := w.backtest(skill, stored[1], stored[2])
	assert.Equal(t, []int{2, 1, 1}, []int{report.Events, report.Runs, report.Pending})
	assert.Equal(t, stored[1].UTC(), report.First)
	assert.Equal(t, Hour{Start: stored[2].UTC().Add(24 * time.Hour).Truncate(time.Hour), Runs: 1}, report.Hours[len(report.Hours)-1])
}

func TestABacktestReadsTheArchive(t *testing.T) {
	w := setUp(t)
	w.logRuns("sealed", 3)
	w.sealAll()
	w.logRuns("live", 2)
	report := w.backtest(on("s", anyEnd, skills.Trigger{Filter: "data.output != 'sealed1'"}), time.Now().Add(-time.Hour), time.Time{})
	assert.Equal(t, []int{5, 4}, []int{report.Events, report.Runs})
}

func TestABacktestCountsRunsInTheHourThatTheRateAllows(t *testing.T) {
	w := setUp(t)
	nine := time.Date(2026, 1, 1, 9, 0, 0, 0, time.UTC)
	skill := skills.Skill{ID: "s", Trigger: skills.Trigger{Type: skills.TriggerSchedule, Cron: "@every 30s", PerMinute: 1}}
	report := w.backtest(skill, nine, nine.Add(time.Hour-time.Second))
	assert.Equal(t, []Hour{{nine, 119, 60}, {nine.Add(time.Hour), 0, 59}}, report.Hours)
	assert.Equal(t, 59, report.Pending)
}

func TestABacktestStopsAChainAsTheLiveTriggerDoes(t *testing.T) {
	w := setUp(t)
	w.shop()
	for i, rule := range []*events.Batching{nil, {Quiet: "1d", Max: 2}} {
		subject := fmt.Sprint("shop.", i)
		for id := range 6 {
			w.publish(subject, fmt.Sprintf(`{"specversion":"1.0","id":"%d","triggerdepth":1,"triggerchain":"loop%d"}`, id, i))
		}
		skill := on(fmt.Sprint("s", i), subject, skills.Trigger{Start: "all", PerCause: 2, Batch: rule})
		report := w.backtest(skill, time.Time{}, time.Time{})
		require.Equal(t, []int{2, 4 - 2*i}, []int{report.Runs, report.Errors})
		assert.Contains(t, report.Failures[0].Error, "per_cause")

		w.start(skill)
		w.await(skill.ID, func(t keel.Trigger) bool { return t.Fired == 2 && int(t.Errors) == report.Errors })
	}
}
