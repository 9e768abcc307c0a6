package host_test

import (
	"fmt"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

func (r *rig) score(run, by, name string, value float64) {
	_, err := r.client.Score(r.ctx, run, events.Score{Name: name, Value: value, By: by, Note: "zqxnote"})
	require.NoError(r.t, err)
}

func TestScoresFindTheirRuns(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, oneAgent)
	ids := map[string]string{}
	for _, input := range []string{"bad", "mixed", "good", "unscored"} {
		ids[input] = r.run(keel.Prompt{Text: input})[0].Run
	}
	r.score(ids["good"], "ann", "helpful", 0)
	r.score(ids["good"], "ann", "helpful", 1) // She changed her mind.
	r.score(ids["mixed"], "ann", "helpful", 1)
	r.score(ids["mixed"], "bob", "helpful", 0)
	r.score(ids["mixed"], "bob", "tone", 0.5)
	r.score(ids["bad"], "ann", "helpful", -1)

	found := func(f keel.Filter) string {
		var inputs []string
		for _, run := range r.runs(f) {
			inputs = append(inputs, run.Input)
		}
		return strings.Join(inputs, " ")
	}
	for conditions, want := range map[string]string{
		"helpful<1": "mixed bad", "helpful <= -1": "bad", "helpful=1": "good mixed", "helpful!=1": "mixed bad", "helpful>0": "good mixed",
		"helpful": "good mixed bad", "helpful<1,tone>=0.5": "mixed", "other": "",
	} {
		assert.Equal(t, want, found(keel.Filter{Scores: strings.Split(conditions, ",")}), conditions)
	}
	down := keel.Filter{Scores: []string{"helpful<1"}}
	assert.Equal(t, "bad", found(keel.Filter{Scores: down.Scores, After: r.runs(down)[0].Cursor}))
	assert.Equal(t, "bad", found(keel.Filter{Scores: down.Scores, Search: "bad", Sort: keel.SortCost}))
	total, err := r.client.Total(r.ctx, down)
	require.NoError(t, err)
	assert.Equal(t, 2, total.Runs)
	for _, bad := range []string{"", "helpful<", "<1", "helpful<one", "helpful=NaN", "a b"} {
		_, err := r.client.Total(r.ctx, keel.Filter{Scores: []string{bad}})
		assert.ErrorIs(t, err, keel.ErrBadFilter, bad)
	}
}

func TestScoresHaveLimitsAndNoneIsLostInARace(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, oneAgent)
	run := r.run(keel.Prompt{Text: "hi"})[0].Run
	for _, bad := range []events.Score{{}, {Name: "a<b"}, {Name: "a", Value: math.Inf(1)}, {Name: "a", Value: math.NaN()}, {Name: "a", Note: strings.Repeat("x", 1001)}} {
		_, err := r.client.Score(r.ctx, run, bad)
		require.ErrorIs(t, err, keel.ErrBadScore)
	}
	_, err := r.client.Score(r.ctx, "r_none", events.Score{Name: "a"})
	require.ErrorIs(t, err, keel.ErrUnknownRun)

	var scoring sync.WaitGroup
	for i := range 20 {
		scoring.Go(func() {
			_, err := r.client.Score(r.ctx, run, events.Score{Name: fmt.Sprint("s", i), By: "ann"})
			assert.NoError(t, err)
		})
	}
	scoring.Wait()
	_, err = r.client.Score(r.ctx, run, events.Score{Name: "more", By: "ann"})
	require.ErrorIs(t, err, keel.ErrBadScore)
	r.score(run, "ann", "s0", 1)
	r.score(run, "bob", "more", 1)
	scores, err := r.client.Scores(r.ctx, run)
	require.NoError(t, err)
	assert.Len(t, scores, 21)
}

func TestScoresGoWithTheirRuns(t *testing.T) {
	for name, erase := range map[string]func(*rig) error{
		"delete": func(r *rig) error { return r.as(acmeAnn).client.DeleteSession(r.ctx, "", "s") },
		"erasure": func(r *rig) error {
			_, err := r.client.EraseUser(r.ctx, acmeAnn.Tenant, acmeAnn.User, keel.EraseOptions{})
			return err
		},
		"retention": func(r *rig) error {
			r.awaitEmptyInbox()
			_, err := r.client.Prune(r.ctx, time.Now().Add(time.Hour))
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, echo)
			r.start(1, oneAgent)
			r.score(r.as(acmeAnn).run(keel.Prompt{Session: "s", Text: "hi"})[0].Run, "ann", "helpful", 0)
			require.NotEmpty(t, r.streamsWith("zqxnote"))
			require.NoError(t, erase(r))
			assert.Empty(t, r.streamsWith("zqxnote"))
		})
	}
}

func TestUsageComparesTheVersionsOfAnAgent(t *testing.T) {
	var failed atomic.Bool
	r := newRig(t, func(_ keeltest.Request, reply *keeltest.Reply) {
		if failed.Swap(true) {
			reply.Say("ok")
			return
		}
		reply.Fail(503, "busy") // The retry waits for a timer, and still counts under its spec.
	})
	retries := strings.Replace(oneAgent, "retry_for: 0s", "retry_for: 1h", 1)
	var specs []string
	for _, values := range [][]float64{{0, 1}, {1}} {
		h := r.startWith(retries+fmt.Sprintf("    system: version %d\n", len(specs)), host.Options{})
		var log keeltest.Log
		for _, value := range values {
			log = r.run(keel.Prompt{Text: "hi"})
			r.score(log[0].Run, "ann", "helpful", value)
		}
		specs = append(specs, keeltest.All[events.StepStart](log)[0].Spec[:12])
		require.NoError(t, h.Close())
	}
	lines := func(by keel.UsageBy) (lines []string) {
		totals, err := r.client.Usage(r.ctx, keel.UsageFilter{By: by})
		require.NoError(t, err)
		for _, u := range totals {
			lines = append(lines, fmt.Sprintf("%s %s: %d runs, %d calls, %v", u.Agent, u.Spec, u.Runs, u.Tokens/callTokens, u.Scores["helpful"]))
		}
		return lines
	}
	assert.Equal(t, []string{"default " + specs[0] + ": 2 runs, 2 calls, {0.5 2}", "default " + specs[1] + ": 1 runs, 1 calls, {1 1}"}, lines(keel.BySpec))
	assert.Equal(t, []string{"default : 3 runs, 3 calls, {0.666666667 3}"}, lines(keel.ByAgent))
}
