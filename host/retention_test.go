package host_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

const withHelper = `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
agents:
  helper: {model: main/m}
  default:
    model: main/m
    approve: [pay]
    permissions: {tools: {allow: ["*"]}, subagents: {allow: [helper]}}
`

func (r *rig) subjectsIn(stream, filter string) int {
	info, err := r.stream(stream).Info(r.ctx, jetstream.WithSubjectFilter(filter))
	require.NoError(r.t, err)
	return len(info.State.Subjects)
}

func TestRetentionErasesWholeEndedRunsAndNothingElse(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() == "both" && req.Results() == nil {
			reply.Call("agent__helper", `{"task":"help"}`, "pay", "{}")
		} else {
			dutiful(req, reply)
		}
	})
	var paid atomic.Int32
	r.start(2, withHelper, tallied("pay", &paid)...)
	waiting := r.prompt(keel.Prompt{Text: "both", Session: "busy"})
	keeltest.Await[events.ToolResult](t, r.follow(waiting))
	cancelled := r.prompt(keel.Prompt{Text: "never", Session: "busy"})
	require.NoError(t, r.client.Cancel(r.ctx, cancelled, events.CancelRequested{}))
	r.say("talk", "one")
	r.say("", strings.Repeat("long ", 70_000))
	r.say("", `agent__helper {"task":"help"}`)
	require.Len(t, r.runs(keel.Filter{}), 7)

	r.write("keel.yaml", strings.ReplaceAll(withHelper, "$MODEL", r.model.URL)+"retention: 1s\n")
	keeltest.Eventually(t, "all but the waiting run, its sub-agent's and the one in line behind it", func() bool {
		return r.subjectsIn("KEEL_RUNS", "keel.log.*.*.*.run.started") == 3
	})
	assert.Zero(t, r.subjectsIn("OBJ_KEEL_BLOBS", "$O.KEEL_BLOBS.C.>"))
	assert.Equal(t, 2, r.subjectsIn("KV_KEEL_SESSIONS", "$KV.KEEL_SESSIONS.*.*.head"))
	assert.Equal(t, "one,two", r.say("talk", "two").Output)

	require.NoError(t, r.client.Approve(r.ctx, waiting, keel.Verdict{}))
	keeltest.Eventually(t, "an empty log", func() bool { return r.subjectsIn("KEEL_RUNS", ">")+r.subjectsIn("KEEL_CHUNKS", ">") == 0 })
	assert.Equal(t, "both,after", r.say("busy", "after").Output)
	assert.EqualValues(t, 1, paid.Load())
}

func TestPruningThatIsCutShortIsFinishedByTheNext(t *testing.T) {
	r := newRig(t, dutiful)
	r.start(1, withHelper)
	for range 6 {
		r.say("", `agent__helper {"task":"help"}`)
	}
	// Each pass is stopped at about its first purge.
	var stop atomic.Pointer[context.CancelFunc]
	_, err := r.nc.Subscribe("$JS.API.STREAM.PURGE.KEEL_RUNS", func(*nats.Msg) {
		if cancel := stop.Load(); cancel != nil {
			(*cancel)()
		}
	})
	require.NoError(t, err)
	cut := 0
	keeltest.Eventually(t, "an empty log", func() bool {
		ctx, cancel := context.WithCancel(r.ctx)
		defer cancel()
		stop.Store(&cancel)
		if _, err := r.client.Prune(ctx, time.Now()); err != nil {
			require.ErrorIs(t, err, context.Canceled)
			cut++
		}
		return r.subjectsIn("KEEL_RUNS", ">") == 0
	})
	assert.Positive(t, cut)
	assert.Zero(t, r.subjectsIn("KV_KEEL_SESSIONS", ">")+r.subjectsIn("KEEL_CHUNKS", ">")+r.subjectsIn("KEEL_PROMPTS", ">"))
	assert.Len(t, r.model.Requests(), 18, "nothing ran again")
}
