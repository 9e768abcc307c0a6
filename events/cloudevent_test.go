package events_test

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/cloudevents/sdk-go/v2/event"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
)

// internal/compat converts a sample of every type. These are the events that have no sample.
func TestUnusualEventsSurviveTheSDK(t *testing.T) {
	for name, e := range map[string]events.Event{
		"an unknown type":         {Data: events.Raw{Kind: "moon.rose", JSON: json.RawMessage(`{"z":1,"a":"<b>"}`)}},
		"data that is not inline": {Data: events.Raw{Kind: events.TypeToolResult}, DataRef: "nats-object://KEEL_BLOBS/a"},
		"huge numbers":            {Data: events.NewToolCall("c1", "sum", `{"a":1e400,"b":12345678901234567890}`)},
		"a chain of triggers":     {Data: events.TimerFired{}, TriggerDepth: 2, TriggerChain: "c", Time: time.Unix(1, 1).UTC()},
	} {
		e.Ref, e.Sequence = events.RefOf("support", ` Zoë's "chat" `, "p1"), events.Sequence{Number: 1}
		ce, err := e.CloudEvent()
		require.NoError(t, err, name)
		back, err := events.FromCloudEvent(ce)
		require.NoError(t, err, name)
		assert.Equal(t, e, back, name)
	}
}

func TestFromCloudEventTakesOnlyTheEventsOfARun(t *testing.T) {
	withData := func(data string) event.Event {
		ce, err := events.Event{Ref: events.Ref{Run: "r_1"}, Sequence: events.Sequence{Number: 1}, Data: events.LLMChunk{}}.CloudEvent()
		require.NoError(t, err)
		require.NoError(t, ce.SetData(event.ApplicationJSON, []byte(data)))
		return ce
	}
	e, err := events.FromCloudEvent(withData(`{"text":"hi"}`))
	require.NoError(t, err)
	assert.Equal(t, events.LLMChunk{Text: "hi"}, e.Data)

	foreign := withData("{}")
	foreign.SetExtension("sequence", nil)
	for fault, ce := range map[string]event.Event{
		"not a valid CloudEvent": {}, "not an event of a run": foreign, "not JSON": withData(`{},"run":"r_2"`), "decode llm.chunk": withData("[]"),
	} {
		_, err := events.FromCloudEvent(ce)
		assert.ErrorContains(t, err, fault)
	}
	_, err = events.Event{}.CloudEvent()
	assert.ErrorContains(t, err, "no data")
}
