package host_test

import (
	"context"
	"errors"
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
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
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
			callsOrListsPrompts(req, reply)
		}
	})
	var paid atomic.Int32
	r.start(2, withHelper, countingTool("pay", &paid)...)
	waiting := r.prompt(keel.Prompt{Text: "both", Session: "busy"})
	keeltest.Await[events.ToolResult](t, r.follow(waiting))
	cancelled := r.prompt(keel.Prompt{Text: "never", Session: "busy"})
	require.NoError(t, r.client.Cancel(r.ctx, cancelled, events.CancelRequested{}))
	r.say("talk", "one")
	r.say("", strings.Repeat("long ", 70_000))
	r.say("", `agent__helper {"task":"help"}`)
	require.Len(t, r.runs(keel.Filter{}), 7)

	r.write("keel.yaml", strings.ReplaceAll(withHelper, "$MODEL", r.model.URL)+"retention: 1s\n")
	keeltest.Eventually(t, "all but the waiting run, its sub-agent's and the one queued behind it", func() bool {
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
	r := newRig(t, callsOrListsPrompts)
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

func TestAFullStoreRefusesNewPromptsAndFinishesOldOnes(t *testing.T) {
	t.Parallel()
	// The account's limit is a hard one: nothing at all is stored beyond it.
	r := newRigOn(t, keeltest.Configured(t, keeltest.FreePort(t), `jetstream {store_dir: $STORE}
		no_auth_user: u
		accounts {A {users: [{user: u, password: p}], jetstream {max_file: 4MB}}}`), calling("slow", "{}"))
	release := make(chan struct{})
	slow := []tools.Tool{tool("slow", func(context.Context, tools.Call) (string, error) { <-release; return "done", nil })}
	r.startWith(oneAgent, host.Options{Tools: slow, Roles: []host.Role{host.RoleTools}})
	_, err := r.jetStream().Publish(r.ctx, "keel.prompt.default", []byte(`{"text":"not yet on its session's subject","id":"early"}`))
	require.NoError(t, err)
	queued := r.prompt(keel.Prompt{Text: "queued"})

	ballast, err := r.jetStream().CreateStream(r.ctx, jetstream.StreamConfig{Name: "ballast"})
	require.NoError(t, err)
	for range 37 {
		_, err := r.jetStream().Publish(r.ctx, "ballast", []byte(strings.Repeat("x", 100<<10)))
		require.NoError(t, err)
	}
	submit := func() error {
		_, err := r.client.Prompt(r.ctx, "", keel.Prompt{Text: "one more", ID: "same"})
		return err
	}
	keeltest.Eventually(t, "the client to be refused", func() bool { return errors.Is(submit(), keel.ErrFull) })
	_, err = r.jetStream().Publish(r.ctx, "keel.prompt.default.s", []byte("plain"))
	require.ErrorContains(t, err, "the store is full")
	assert.Contains(t, r.ask("default", "asked").Error.Message, "the store is full")

	r.startWith(oneAgent, host.Options{Tools: slow})
	close(release)
	for _, run := range []string{queued, events.RefOf("default", "", "early").Run} {
		keeltest.Eventually(t, "the run to start", func() bool { return len(r.runs(keel.Filter{Status: events.StatusQueued})) == 0 })
		assert.Equal(t, "done", r.collect(run).Ended().Output)
	}
	require.ErrorIs(t, submit(), keel.ErrFull)

	require.NoError(t, ballast.Purge(r.ctx))
	keeltest.Eventually(t, "prompts to be taken again", func() bool { return submit() == nil })
	assert.Equal(t, "done", r.ask("default", "asked again").Output)
}
