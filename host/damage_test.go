package host_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
)

func (r *rig) awaitDamageReport(what string) {
	r.t.Helper()
	b, err := bus.New(r.nc)
	require.NoError(r.t, err)
	keeltest.Eventually(r.t, "a report of "+what, func() bool {
		asides, _ := b.Damage.List(r.ctx)
		return strings.Contains(fmt.Sprint(asides), what)
	})
}

func TestAMessageThatCannotBeDecodedBlocksNothing(t *testing.T) {
	r := newRig(t, callsOrListsPrompts)
	var paid atomic.Int32
	r.start(2, oneAgent+"    approve: [pay]\n    max_running: 1\n", countingTool("pay", &paid)...)
	r.say("talk", "one")
	harmed, unharmed := r.prompt(keel.Prompt{Text: "pay {}", Session: "harmed"}), r.prompt(keel.Prompt{Text: "pay {}", Session: "s"})
	for _, run := range []string{harmed, unharmed} {
		keeltest.Await[events.ApprovalRequested](t, r.follow(run))
	}
	var watched atomic.Value
	go func() {
		for e, err := range r.client.Watch(r.ctx) {
			if ended, ok := e.Data.(events.RunEnded); ok || err != nil {
				watched.Store(fmt.Sprint(ended.Output, err))
			}
		}
	}()

	spec, err := r.stream("KV_KEEL_SPECS").GetLastMsgForSubject(r.ctx, "$KV.KEEL_SPECS.>")
	require.NoError(t, err)
	reported := []string{
		"keel.log.r_none.default.x.run.started", "keel.log.r_none.default.x.tool.call.pay", "keel.log." + unharmed + ".default.s.timer.fired",
		"keel.timer.due.nonsense", "keel.ticket.default.nonsense", "$KV.KEEL_SESSIONS.default.talk.head", "$KV.KEEL_REGISTRY.nobody",
	}
	for _, subject := range append(reported, "keel.log.short", "$KV.KEEL_TRIGGERS.x", "$KV.KEEL_WAITS.x.y", "keel.chunk.a.b.c.1") {
		_, err := r.jetStream().Publish(r.ctx, subject, []byte("\xc1 nonsense"))
		require.NoError(t, err)
	}
	// With Keel's header it may have been an event, so its run cannot know what it has done.
	_, err = r.jetStream().PublishMsg(r.ctx, &nats.Msg{
		Subject: "keel.log." + harmed + ".default.harmed.approval.resolved", Data: []byte("{"), Header: nats.Header{"Content-Type": {"application/cloudevents+json"}},
	})
	require.NoError(t, err)

	assert.NotEmpty(t, r.runs(keel.Filter{}))
	_, err = r.client.Triggers(r.ctx)
	require.NoError(t, err)
	_, err = r.client.Tools(r.ctx)
	require.NoError(t, err)
	_, err = keeltest.Items(r.client.Approvals(r.ctx, keel.ApprovalFilter{}))
	require.NoError(t, err)
	require.NoError(t, r.client.Approve(r.ctx, unharmed, keel.Verdict{}))
	assert.Equal(t, events.StatusCompleted, r.collect(unharmed).Ended().Status)
	assert.Contains(t, keeltest.Await[events.RunEnded](t, r.follow(harmed)).Error.Message, "its log is damaged")
	assert.Equal(t, "on", r.say("harmed", "on").Output)
	assert.Equal(t, "one,two", r.say("talk", "two").Output)
	assert.EqualValues(t, 1, paid.Load())
	keeltest.Eventually(t, "the watcher", func() bool { r.say("", "seen"); return watched.Load() == "seen<nil>" })
	for _, subject := range reported {
		r.awaitDamageReport(subject)
	}
	for _, name := range []string{"KEEL_RUNS", "KEEL_TIMERS", "KEEL_TICKETS"} {
		keeltest.Eventually(t, "every queue to be empty", func() bool {
			pending := 0
			for c := range r.stream(name).ListConsumers(r.ctx).Info() {
				pending += c.NumAckPending + int(c.NumPending)
			}
			return pending == 0
		})
	}

	_, err = r.jetStream().Publish(r.ctx, spec.Subject, []byte("nonsense"))
	require.NoError(t, err)
	r.start(1, oneAgent+"    approve: [pay]\n    max_running: 1\n", countingTool("pay", &paid)...)
	for range 6 {
		assert.Equal(t, "pinned again", r.say("", "pinned again").Output)
	}
}

// embed starts a host on a store of its own, and points the rig at it.
func (r *rig) embed(data string, all []tools.Tool) *host.Host {
	opts := r.options(oneAgent+"    approve: [refund]\n", host.Options{Tools: all, Data: data, Sync: time.Second})
	h, err := host.Start(r.ctx, opts)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { require.NoError(r.t, h.Close()) })
	r.nc, r.client = h.Conn(), h.Client()
	return h
}

// Each case takes a store as it was at a later time, and puts some of its files back
// to an earlier one. That is what a power cut does to files that were not flushed.
func TestAStoreThatLostTailsGoesOn(t *testing.T) {
	t.Parallel()
	var paid atomic.Int32
	all := append(countingTool("pay", &paid), countingTool("refund", new(atomic.Int32))...)
	base := &rig{t: t, ctx: keeltest.Context(t), model: keeltest.NewModel(t, callsOrListsPrompts), dir: t.TempDir()}
	early, late := filepath.Join(t.TempDir(), "early"), filepath.Join(t.TempDir(), "late")

	h := base.embed(late, all)
	base.say("talk", "one")
	refund := base.prompt(keel.Prompt{Text: "refund {}", Session: "shop"})
	keeltest.Await[events.ApprovalRequested](t, base.follow(refund))
	require.NoError(t, h.Close())
	require.NoError(t, os.CopyFS(early, os.DirFS(late)))

	h = base.embed(late, all)
	require.NoError(t, base.client.Approve(base.ctx, refund, keel.Verdict{}))
	base.collect(refund)
	base.say("talk", "two")
	base.say("talk", "pay {}")
	base.say("talk", "three")
	nap := base.prompt(keel.Prompt{Text: `sleep {"ms":2000}`, Session: "talk"})
	base.prompt(keel.Prompt{Text: "queued", Session: "talk"})
	keeltest.Await[events.ToolCall](t, base.follow(nap))
	keeltest.Eventually(t, "the timer", func() bool { return base.stream("KEEL_TIMERS").CachedInfo().State.LastSeq > 0 })
	require.NoError(t, h.Close())

	streams := func(data string) string { return filepath.Join(data, "jetstream", "$G", "streams") }
	revert := func(paths ...string) func(*testing.T, string) {
		return func(t *testing.T, data string) {
			for _, path := range paths {
				require.NoError(t, os.RemoveAll(filepath.Join(streams(data), path)))
				require.NoError(t, os.CopyFS(filepath.Join(streams(data), path), os.DirFS(filepath.Join(streams(early), path))))
			}
		}
	}
	edit := func(stream string, change func([]byte) []byte) func(*testing.T, string) {
		return func(t *testing.T, data string) {
			blocks, _ := filepath.Glob(filepath.Join(streams(data), stream, "msgs", "*.blk"))
			block, err := os.ReadFile(blocks[len(blocks)-1])
			require.NoError(t, err)
			require.NoError(t, os.WriteFile(blocks[len(blocks)-1], change(block), 0o600))
		}
	}
	cut := func(block []byte) []byte { return block[:len(block)*2/3] }
	flipLast := func(subject string) func([]byte) []byte {
		return func(block []byte) []byte {
			block[bytes.LastIndex(block, []byte(subject))+len(subject)+8] ^= 0x10
			return block
		}
	}
	flip := func(block []byte) []byte { block[len(block)*2/3] ^= 0x10; return block }
	flipLength := func(block []byte) []byte { block[1] ^= 0x10; return block }
	const earlier = `one,two,pay {},three,`

	for name, c := range map[string]struct {
		harm   func(*testing.T, string)
		report string
		// history is how the conversation must still begin.
		history string
	}{
		"the log":                     {edit("KEEL_RUNS", cut), "KEEL_RUNS", "one,"},
		"the log and its consumers":   {revert("KEEL_RUNS"), "", "one,"},
		"the log, consumers ahead":    {revert("KEEL_RUNS/msgs"), "", "one,"},
		"the consumers alone":         {revert("KEEL_RUNS/obs", "KEEL_PROMPTS/obs"), "", "one,"},
		"the inbox and consumers":     {revert("KEEL_PROMPTS"), "KEEL_PROMPTS", "one,"},
		"the inbox, consumers ahead":  {revert("KEEL_PROMPTS/msgs"), "KEEL_PROMPTS", "one,"},
		"the sessions":                {revert("KV_KEEL_SESSIONS"), "KV_KEEL_SESSIONS", "one,"},
		"the timers":                  {revert("KEEL_TIMERS/msgs"), "", "one,"},
		"the pinned agents":           {edit("KV_KEEL_SPECS", cut), "the pinned agent", "one,"},
		"a bit of the log":            {edit("KEEL_RUNS", flip), "", "one,"},
		"a bit of a head":             {edit("KV_KEEL_SESSIONS", flipLast("default.talk.head")), "talk.head", earlier},
		"a bit of a run's last event": {edit("KEEL_RUNS", flipLast("tool.call.sleep")), "talk.log.damaged", "one,"},
		"a bit of a queued prompt":    {edit("KEEL_PROMPTS", flipLast("keel.prompt.default.talk")), "keel.prompt.default.talk", earlier},
		"a bit of a running prompt":   {edit("KEEL_PROMPTS", flipLast("sleep")), "keel.prompt.default.talk", earlier},
		"a bit of a pinned agent":     {edit("KV_KEEL_SPECS", flip), "KV_KEEL_SPECS", "one,"},
		"a bit of a length":           {edit("KV_KEEL_SESSIONS", flipLength), "was restored", earlier},
		"a bit of the sessions":       {edit("KV_KEEL_SESSIONS", flip), "", "one,"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := &rig{t: t, ctx: keeltest.Context(t), model: base.model, dir: t.TempDir()}
			data := filepath.Join(keeltest.StoreDir(t), "data")
			require.NoError(t, os.CopyFS(data, os.DirFS(late)))
			c.harm(t, data)
			h := r.embed(data, all)
			if c.report != "" {
				r.awaitDamageReport(c.report)
			}
			_ = r.client.Approve(r.ctx, refund, keel.Verdict{}) // Its answer may be what was lost.

			// Enough of them to use again each sequence that was lost.
			for i := range 6 {
				text := fmt.Sprint("new", i)
				said := r.say("talk", text).Output
				require.True(t, strings.HasPrefix(said, c.history) && strings.HasSuffix(said, text), said)
			}
			assert.Equal(t, events.StatusCompleted, r.say("shop", "more").Status)
			keeltest.Eventually(t, "every run to end", func() bool {
				return !slices.ContainsFunc(r.runs(keel.Filter{}), func(run keel.Run) bool { return run.Ended.IsZero() })
			})
			for _, run := range r.runs(keel.Filter{}) {
				keeltest.Await[events.RunEnded](t, r.client.Replay(r.ctx, run.ID))
			}
			assert.EqualValues(t, 1, paid.Load())
			assert.Empty(t, h.Failed())
		})
	}
}

func TestALostTimerIsPutBackForASubagentThatLongSinceBeganToWait(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	config := strings.Replace(helperAgents, "look, rm, slow", "sleep", 1)
	h := r.startWith(config, host.Options{})
	run := r.prompt(keel.Prompt{Text: `agent__helper {"task":"sleep {\"ms\":600000}"}`})
	keeltest.Eventually(t, "the timer", func() bool { return r.stream("KEEL_TIMERS").CachedInfo().State.Msgs > 0 })
	keeltest.Eventually(t, "the hand-offs to be acknowledged", func() bool {
		handoffs, err := r.stream("KEEL_RUNS").Consumer(r.ctx, "keel-agents")
		return err == nil && handoffs.CachedInfo().NumAckPending == 0
	})
	require.NoError(t, h.Close())
	require.NoError(t, r.stream("KEEL_TIMERS").Purge(r.ctx))
	for range 1000 {
		_, err := r.nc.Request("keel.log.r_x.default.s.run.ended", nil, keeltest.Patience)
		require.NoError(t, err)
	}

	r.start(1, config)
	r.awaitDamageReport("had lost a timer")
	require.NoError(t, r.client.Cancel(r.ctx, run, events.CancelRequested{}))
	assert.Equal(t, events.StatusCancelled, r.collect(run).Ended().Status)
}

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
