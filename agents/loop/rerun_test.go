package loop_test

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
)

// checkRerunRepeats reruns a log from each of its steps under its own setup. That must ask
// no model, and come to the same calls and the same end. It reports whether the log is one to check.
func checkRerunRepeats(t *testing.T, name string, all []events.Event) bool {
	r, err := loop.OpenRecording(all)
	require.NoError(t, err, name)
	s := loop.Fold(r.Log)
	if s.Ended == nil || s.Cancel != nil || s.Ended.Quota != nil || s.Last.Step == 0 { // What ended those is no part of a rerun.
		return false
	}
	outside := loop.Outside{
		Ask: func(loop.CallModel, string) (loop.ModelReply, error) {
			return loop.ModelReply{}, errors.New("it asked a model")
		},
		Wait: func(time.Duration, string) error { return errors.New("it waited") },
		UseSkillTool: func(use loop.UseSkillTool) *loop.SkillResult {
			calls := loop.CallsIn(r.Log)
			recorded := calls[slices.IndexFunc(calls, func(c loop.LoggedCall) bool { return c.CallID == use.Call.CallID })].Result
			if recorded.Status != events.ToolOK {
				return &loop.SkillResult{CallID: recorded.CallID, Err: errors.New(recorded.Output)}
			}
			return &loop.SkillResult{CallID: recorded.CallID, Output: recorded.Output}
		},
	}
	results := func(log []events.Event) (all []string) {
		for _, c := range loop.CallsIn(log) {
			if c.Result != nil {
				all = append(all, c.Name+" "+string(c.FinalArguments())+" "+string(c.Result.Status)+" "+c.Result.Output)
			}
		}
		return all
	}
	for i, e := range r.Log {
		if e.Type() != events.TypeStepStart {
			continue
		}
		rerun, err := r.Rerun(r.Setup(), loop.ChangeAfter(i), outside)
		if !assert.NoError(t, err, "%s from step %d", name, e.Step) || !assert.Nil(t, rerun.Unrecorded, "%s from step %d", name, e.Step) {
			continue
		}
		ended := loop.Fold(rerun.Log).Ended
		assert.Equal(t, []any{s.Ended.Status, s.Ended.Output}, []any{ended.Status, ended.Output}, "%s from step %d", name, e.Step)
		assert.Equal(t, results(r.Log), results(rerun.Log), "%s from step %d", name, e.Step)
	}
	return true
}

func TestARerunUnderARunsOwnSetupRepeatsItWithNoModel(t *testing.T) {
	checked := 0
	for _, path := range frozenSets(t) {
		for _, run := range readFrozenRuns(t, path) {
			if checkRerunRepeats(t, run.Name, run.Events) {
				checked++
			}
		}
	}
	assert.Greater(t, checked, 30)
}
