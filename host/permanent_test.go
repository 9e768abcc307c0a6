package host_test

import (
	"context"
	"encoding/json"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
)

func TestAnAnswerThatCannotBeStoredEndsItsRun(t *testing.T) {
	r := newRig(t, echo)
	answers := map[string]events.LLMResponse{
		"Opaque.Data is not JSON": {Opaque: &events.Opaque{Data: json.RawMessage("not JSON")}},
		"Opaque.Data":             {Opaque: &events.Opaque{Data: json.RawMessage(strings.Repeat("[", 9999) + strings.Repeat("]", 9999))}},
		"NaN":                     {Usage: events.Usage{Input: 1, Output: 1, Dollars: math.NaN()}},
		"fine":                    {Text: "fine"},
	}
	r.startWith("agents: {default: {model: go/m}}", host.Options{Providers: []providers.Service{{
		Name: "go", Provider: providers.Func(func(_ context.Context, req providers.Request) (events.LLMResponse, error) {
			return answers[req.Messages[len(req.Messages)-1].Text], nil
		}),
	}}})
	for _, cause := range []string{"Opaque.Data is not JSON", "Opaque.Data", "NaN"} {
		ended := r.run(keel.Prompt{Session: "s", Text: cause}).Ended()
		require.Equal(t, events.StatusError, ended.Status)
		assert.Contains(t, ended.Error.Message, cause)
		assert.Equal(t, "fine", r.say("s", "fine").Output)
	}
}

func (r *rig) limitMessages(stream string, bytes int32) {
	config := r.stream(stream).CachedInfo().Config
	config.MaxMsgSize = bytes
	_, err := r.jetStream().UpdateStream(r.ctx, config)
	require.NoError(r.t, err)
}

func TestWhatAStreamRefusesHoldsUpNoSession(t *testing.T) {
	const limit, refusal = 8000, "message size exceeds maximum"
	large := strings.Repeat("x", limit)
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		switch req.Prompt() {
		case "large answer":
			reply.Say(large)
		case "large result":
			reply.Call("dump", "{}")
		default:
			reply.Say("fine")
		}
	})
	r.start(1, oneAgent, tool("dump", func(context.Context, tools.Call) (string, error) { return large, nil }))

	r.limitMessages("KEEL_RUNS", limit)
	for _, prompt := range []string{"large answer", "large result", large} {
		ended := r.run(keel.Prompt{Session: "s", Text: prompt}).Ended()
		require.Equal(t, events.StatusError, ended.Status)
		assert.Contains(t, ended.Error.Message, refusal)
		assert.Equal(t, "fine", r.say("s", "next").Output)
	}
	r.limitMessages("KEEL_RUNS", -1)

	r.limitMessages("KV_KEEL_SESSIONS", limit)
	assert.Equal(t, large, r.say("turn", "large answer").Output)
	assert.Equal(t, "fine", r.say("turn", "next").Output)

	r.limitMessages("KEEL_PROMPTS", limit)
	body := `{"id":"1","session":"routed","text":"` + large[:limit-50] + `"}`
	_, err := r.jetStream().Publish(r.ctx, "keel.prompt.default", []byte(body))
	require.NoError(t, err)
	r.awaitEmptyInbox()
	assert.Contains(t, r.collect(events.RefOf("default", "routed", "1").Run).Ended().Error.Message, refusal)
}
