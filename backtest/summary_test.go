package backtest_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/backtest"
)

func TestARateHasItsWilsonInterval(t *testing.T) {
	for _, c := range []struct {
		changed, runs int
		low, high     float64
	}{{0, 10, 0, 0.2775}, {5, 10, 0.2366, 0.7634}, {10, 10, 0.7225, 1}, {41, 1000, 0.0304, 0.0551}} {
		var s backtest.Summary
		for i := range c.runs {
			outcome := backtest.Same
			if i < c.changed {
				outcome = backtest.Changed
			}
			s.Add(backtest.Result{Outcome: outcome})
		}
		assert.InDelta(t, c.low, s.Differs.Low, 0.0001)
		assert.InDelta(t, c.high, s.Differs.High, 0.0001)
	}
}

func TestRepeatsOfOneRunDoNotNarrowTheInterval(t *testing.T) {
	var s backtest.Summary
	for range 10 {
		s.Add(backtest.Result{Outcome: backtest.Same, Repeats: []backtest.Repeat{{Outcome: backtest.Same}, {Outcome: backtest.Changed}}})
	}
	assert.Equal(t, []int{10, 20}, []int{s.Noise.Count, s.Noise.Of})
	assert.InDelta(t, 0.2366, s.Noise.Low, 0.0001)
}

func TestASummaryDoesNotGrowWithItsCauses(t *testing.T) {
	var s backtest.Summary
	for i := range 1000 {
		s.Add(backtest.Result{Outcome: backtest.Changed, Causes: []string{fmt.Sprint("cause ", i), "shared"}})
	}
	assert.Len(t, s.Causes, 201)
	assert.Equal(t, backtest.Cause{Cause: "shared", Runs: 1000, Examples: make([]string, 3)}, s.Causes[0])
}
