package work_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bench/internal/work"
)

func TestOneWrongAnswerFailsALoad(t *testing.T) {
	var runs atomic.Int64
	run := work.Run(func(context.Context, string) (string, error) {
		if runs.Add(1) == 150 {
			return "tok00 ", nil
		}
		return work.Answer, nil
	})
	figures, err := run.Load(t.Context(), work.Order{AtOnce: 8, Count: 100})
	require.NoError(t, err)
	assert.Equal(t, 100, figures.Count)

	_, err = run.Load(t.Context(), work.Order{AtOnce: 8, Count: 100})
	assert.ErrorContains(t, err, `answered "tok00 "`)
}

func TestALoadWithACountAndATimeEndsAtTheFirstOfThem(t *testing.T) {
	nothing := func(context.Context) error { return nil }
	figures, err := work.Repeat(t.Context(), work.Order{Count: 5, For: time.Hour}, nothing)
	require.NoError(t, err)
	assert.Equal(t, 5, figures.Count)

	figures, err = work.Repeat(t.Context(), work.Order{Count: 1_000_000, For: time.Nanosecond}, nothing)
	require.NoError(t, err)
	assert.Less(t, figures.Count, 1_000_000)
}

func TestTheModelRefusesAResultThatWasCut(t *testing.T) {
	shape := work.Shape{Input: "go", Calls: 1, Padding: "long"}
	_, err := shape.Model("go", []string{"hello 0lo"}, nil)
	assert.ErrorContains(t, err, "as result 1")
}
