package loop

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
)

func TestTheRetryOfAForkThatHasNoLineageGetsOne(t *testing.T) {
	plan, err := PlanRetry([]events.Event{
		{Data: events.RunStarted{Input: "go", Origin: &events.Origin{Kind: events.OriginFork, Run: "r_original"}}},
		{Data: events.RunEnded{Status: events.StatusError}},
	})
	require.NoError(t, err)
	assert.Equal(t, &events.Lineage{ForkOf: "r_original"}, plan.Lineage)
}

func TestAForksWarningSaysHowTheOriginalsCallEnded(t *testing.T) {
	pay := events.NewToolCall("c", "pay", `{"a":1,"b":2}`)
	bound := events.NewToolCall("c", "pay", `{"a":1,"b":2,"session":"original"}`)
	again := FindApprovalWarnings{ToolCall: events.NewToolCall("d", "pay", `{"b":2,"a":1.0}`), Final: []byte(`{"b":2,"a":1.0,"session":"fork"}`)}
	ended := func(status events.ToolStatus) events.Data { return events.ToolResult{CallID: "c", Status: status} }
	started := events.ToolStart{CallID: "c"}

	for says, after := range map[string][]events.Data{
		"already made this call (r_1 c)":                         {bound, started, ended(events.ToolOK)},
		"already made this call, which ended with an error":      {bound, started, ended(events.ToolError)},
		"began this call, and its outcome is unknown":            {bound, started},
		"has not made this call so far":                          {bound},
		"did not make this call":                                 {ended(events.ToolDenied), events.StepEnd{}, events.RunEnded{}},
		"may have made this call: its log is deleted or damaged": {events.LogDamaged{}},
	} {
		var log []events.Event
		for _, data := range append([]events.Data{events.RunStarted{}, events.StepStart{}, events.LLMResponse{ToolCalls: []events.ToolCall{pay}}}, after...) {
			log = append(log, events.Event{Ref: events.Ref{Run: "r_1"}, Data: data})
		}
		earlier := EarlierCalls{Tool: "pay"}
		earlier.Add(log)
		assert.Contains(t, earlier.ForkWarning(again), "this is a fork, and the original "+says)
	}
}
