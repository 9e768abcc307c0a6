package host_test

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"runtime"
	"slices"
	"strings"
	"sync"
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
	"github.com/keel-agents/keel/tools"
)

func withState(text, state string) keel.Prompt {
	return keel.Prompt{Session: "s", Text: text, PromptOptions: events.PromptOptions{State: []byte(state)}}
}

func TestARestoreGoesBackAndCanBeUndone(t *testing.T) {
	r := newRig(t, holding(nil))
	r.start(2, oneAgent)
	r.run(withState("one", `{"n":1}`))
	require.NoError(t, r.client.Snapshot(r.ctx, "", "s", "früh. *"))
	r.run(withState("two", `{"n":2}`))
	require.NoError(t, r.client.Restore(r.ctx, "", "s", "früh. *"))
	assert.JSONEq(t, `{"n":1}`, string(r.session("s").State))
	r.run(keel.Prompt{Session: "s", Text: "three"})
	assert.Equal(t, []string{"one", "one", "three"}, texts(r.lastRequest().Messages))

	require.NoError(t, r.client.Restore(r.ctx, "", "s", keel.BeforeRestore))
	assert.Equal(t, []string{"one", "one", "two", "two"}, texts(r.session("s").Messages))
	assert.ErrorIs(t, r.client.Restore(r.ctx, "", "s", "other"), keel.ErrUnknownSnapshot)
	assert.ErrorIs(t, r.client.Snapshot(r.ctx, "", "other", "a"), keel.ErrUnknownSession)
	held := r.prompt(keel.Prompt{Session: "s", Text: "hold"})
	keeltest.Await[events.StepStart](t, r.follow(held))
	assert.ErrorIs(t, r.client.Restore(r.ctx, "", "s", "früh. *"), keel.ErrBusy)
	for info, err := range r.client.Sessions(r.ctx, "") {
		require.NoError(t, err)
		assert.Equal(t, keel.SessionInfo{Agent: "default", Name: "s", ActiveRun: held, TurnCount: 2, Updated: info.Updated}, info)
	}
}

func TestTheVisibleHistoryHasNoRepairs(t *testing.T) {
	r := newRig(t, ok)
	r.start(1, oneAgent+"    output_schema: {type: object}\n")
	r.run(keel.Prompt{Session: "s", Text: "hi"})
	assert.Len(t, r.lastRequest().Messages, 3)
	assert.Equal(t, []string{"hi", "ok", "ok"}, texts(r.session("s").Messages))
}

func TestAnExportGoesOnInAnotherStore(t *testing.T) {
	r := newRig(t, summarizing(t, paying(new(atomic.Bool))))
	config := strings.NewReplacer("retry_for: 0s", "api_key: sk-secret", "count,", "pay,").Replace(smallWindow("system: SYSTEM"))
	r.start(1, config, payments(new(atomic.Int32)))
	r.talkUntilCompacted()
	r.run(withState("pay", `{"big":12345678901234567890}`))
	var file bytes.Buffer
	require.NoError(t, r.client.ExportSession(r.ctx, &file, "", "s"))
	assert.NotContains(t, file.String(), "sk-secret")
	assert.Contains(t, file.String(), `"system": "SYSTEM"`)
	r.run(keel.Prompt{Session: "s", Text: "next"})

	other := newRigOn(t, keeltest.Server(t), summarizing(t, echo))
	other.start(1, config, payments(new(atomic.Int32)))
	for damaged, why := range map[string]string{
		file.String()[:file.Len()/2]:                                      "damaged",
		strings.ReplaceAll(file.String(), "paid <1>", "paid <7>"):         "checksum",
		strings.Replace(file.String(), `"version": 1`, `"version": 2`, 1): "newer version",
		"{}": "no session export",
		strings.NewReplacer(`"checksum"`, `"x"`, `"role": "tool"`, `"role": "assistant"`).Replace(file.String()): "is not the result",
	} {
		_, err := other.client.ImportSession(r.ctx, strings.NewReader(damaged), "", "")
		assert.ErrorContains(t, err, why)
		_, err = other.client.Session(r.ctx, "", "s")
		assert.ErrorIs(t, err, keel.ErrUnknownSession)
	}

	var relaid bytes.Buffer
	json.HTMLEscape(&relaid, bytes.ReplaceAll(file.Bytes(), []byte("\n"), []byte("\r\n")))
	_, err := other.client.ImportSession(r.ctx, &relaid, "", "copy")
	require.NoError(t, err)
	other.run(keel.Prompt{Session: "copy", Text: "next"})
	assert.Equal(t, r.lastRequest().Messages, other.lastRequest().Messages)
	assert.Equal(t, `{"big":12345678901234567890}`, string(other.session("copy").State))
	_, err = other.client.ImportSession(r.ctx, &file, "", "copy")
	assert.ErrorIs(t, err, keel.ErrSessionExists)
}

func TestDeletingASessionLeavesNoTraceOfIt(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("it starts a background task in the sandbox")
	}
	const marker = "MARKER"
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		switch {
		case req.Prompt() == "delegate":
			reply.Call("agent__default", `{"task":"wait `+marker+`"}`, "exec_async", `{"command":"echo `+marker+`; sleep 600"}`, "sleep", `{"ms":3600000}`)
		case req.Prompt() == "wait "+marker:
			reply.Call("wait_for_event", `{"subject":"shop.x","filter":"data.a == '`+marker+`'","timeout":"1h"}`)
		default:
			reply.Say(req.Prompt()[:min(len(req.Prompt()), 20)])
		}
	})
	r.start(2, strings.Replace(oneAgent, "permissions: {", `permissions: {subagents: {allow: [default]}, `, 1)+
		"    auto_approve: [exec_async]\n    wait_on: [shop.x]\n    exec: {sandbox: false}\n")
	r.run(keel.Prompt{Session: "other", Text: "KEPT"})
	first := r.run(keel.Prompt{Session: marker, ID: "1", Text: strings.Repeat(marker, 50_000)})[0].Run
	require.NoError(t, r.client.Snapshot(r.ctx, "", marker, marker))
	r.prompt(keel.Prompt{Session: marker, Text: "delegate"})
	answer := make(chan events.Answer)
	go func() { answer <- r.ask("default."+marker, "queued") }()
	everywhere := []string{"KEEL_PROMPTS", "KEEL_RUNS", "KEEL_CHUNKS", "KEEL_TASKS", "KV_KEEL_SESSIONS", "KV_KEEL_WAITS", "OBJ_KEEL_BLOBS"}
	keeltest.Eventually(t, "the session to be everywhere", func() bool {
		return len(r.streamsWith(marker)) == len(everywhere) && len(r.runs(keel.Filter{Status: events.StatusQueued})) == 1 && r.streamsWith("keel.timer.set") != nil
	})
	require.ElementsMatch(t, everywhere, r.streamsWith(marker))

	require.NoError(t, r.client.DeleteSession(r.ctx, "", marker))
	assert.Equal(t, events.StatusCancelled, keeltest.Receive(t, "the queued ask's answer", answer).Status)
	assert.Empty(t, r.streamsWith(marker))
	assert.Empty(t, r.streamsWith("keel.timer.set"))
	assert.Len(t, r.runs(keel.Filter{}), 1)
	assert.Equal(t, "KEPT", r.session("other").Messages[0].Text)
	assert.ErrorIs(t, r.client.DeleteSession(r.ctx, "", marker), keel.ErrUnknownSession)

	log := r.run(keel.Prompt{Session: marker, ID: "1", Text: "anew"})
	assert.Equal(t, []string{first, "anew"}, []string{log[0].Run, log.Ended().Output})
	assert.Len(t, r.lastRequest().Messages, 1)
}

func TestPromptsThatRaceADeleteNeitherBreakTheSessionNorKeepItsPast(t *testing.T) {
	r := newRig(t, ok)
	r.start(2, oneAgent)
	for round := range 6 {
		session := fmt.Sprint("s", round)
		r.run(keel.Prompt{Session: session, Text: "SECRET"})
		deleting, done := context.WithCancel(r.ctx)
		var racing sync.WaitGroup
		racing.Go(func() {
			for i := 0; i < 10 && bus.Pause(deleting, time.Duration(1+round)*time.Millisecond) == nil; i++ {
				_, err := r.client.Prompt(r.ctx, "", keel.Prompt{Session: session, Text: "racing"})
				assert.NoError(t, err)
			}
		})
		assert.NoError(t, r.client.DeleteSession(r.ctx, "", session))
		done()
		racing.Wait()

		assert.Equal(t, "ok", r.run(keel.Prompt{Session: session, Text: "after"}).Ended().Output)
		assert.NotContains(t, texts(r.session(session).Messages), "SECRET")
		assert.Empty(t, r.streamsWith("SECRET"))
	}
}

func TestWithNoRuntimeASubagentsSessionGoesOnlyWithItsParents(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() == "delegate" {
			reply.Call("agent__default", `{"task":"MARKER"}`)
		} else {
			reply.Call("sleep", `{"ms":3600000}`)
		}
	})
	h := r.startWith(strings.Replace(oneAgent, "permissions: {", "permissions: {subagents: {allow: [default]}, ", 1), host.Options{})
	parent := r.prompt(keel.Prompt{Session: "s", Text: "delegate"})
	keeltest.Eventually(t, "the sub-agent to sleep", func() bool { return r.streamsWith("keel.timer.set") != nil })
	require.NoError(t, h.Close())

	call := keeltest.Await[events.ToolCall](t, r.follow(parent))
	assert.ErrorIs(t, r.client.DeleteSession(r.ctx, "", events.ChildOf(events.Ref{Run: parent}, call).Session), keel.ErrBusy)
	require.NoError(t, r.client.DeleteSession(r.ctx, "", "s"))
	assert.Empty(t, r.streamsWith("MARKER"))
	assert.Empty(t, r.runs(keel.Filter{}))
}

func TestAListingPassesOverARunThatIsErasedMeanwhile(t *testing.T) {
	r := newRig(t, ok)
	r.start(1, oneAgent)
	for _, session := range []string{"oldest", "erased", "newest"} {
		r.run(keel.Prompt{Session: session, Text: "hi"})
	}
	var listed []string
	for run, err := range r.client.Runs(r.ctx, keel.Filter{}) {
		require.NoError(t, err)
		listed = append(listed, run.Session)
		if len(listed) == 1 {
			require.NoError(t, r.client.DeleteSession(r.ctx, "", "erased"))
		}
	}
	assert.Equal(t, []string{"newest", "oldest"}, listed)
}

// tap is a connection that shows each write to a function first.
type tap struct {
	net.Conn
	before func(sent []byte) error
}

func (t tap) Dial(network, address string) (conn net.Conn, err error) {
	t.Conn, err = net.Dial(network, address)
	return &t, err
}

func (t tap) Write(sent []byte) (int, error) {
	if err := t.before(sent); err != nil {
		return 0, err
	}
	return t.Conn.Write(sent)
}

// tapped returns a client that calls before ahead of each request that has some text. An error keeps it from being sent.
func (r *rig) tapped(marker string, before func() error) *keel.Client {
	nc, err := nats.Connect(r.server.URL, nats.NoReconnect(), nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}),
		nats.SetCustomDialer(tap{before: func(sent []byte) error {
			if !bytes.Contains(sent, []byte(marker)) {
				return nil
			}
			return before()
		}}))
	require.NoError(r.t, err)
	r.t.Cleanup(nc.Close)
	client, err := keel.New(nc)
	require.NoError(r.t, err)
	return client
}

// withNoSlotFree starts a worker, and once each session has a turn, keeps any other run from starting.
func (r *rig) withNoSlotFree(sessions ...string) {
	held := make(chan struct{})
	r.start(1, oneAgent+"    max_running: 1\n", tool("hold", func(ctx context.Context, _ tools.Call) (string, error) {
		close(held)
		<-ctx.Done()
		return "", nil
	}))
	for _, session := range sessions {
		r.run(keel.Prompt{Session: session, Text: "SECRET"})
	}
	holder := r.prompt(keel.Prompt{Text: "hold"})
	keeltest.Receive(r.t, "the slot to be taken", held)
	r.t.Cleanup(func() { assert.NoError(r.t, r.client.Cancel(context.Background(), holder, events.CancelRequested{})) })
}

func callingHold(req keeltest.Request, reply *keeltest.Reply) {
	if req.Prompt() == "hold" {
		reply.Call("hold", "{}")
	} else {
		reply.Say("ok")
	}
}

func TestAPromptEndsWhereverItFallsInADelete(t *testing.T) {
	r := newRig(t, callingHold)
	moments := map[string]string{
		"a": "GET.KEEL_RUNS", "b": "GET.KEEL_PROMPTS", "c": "KEEL_TASKS", "d": "PUB $KV.KEEL_SESSIONS",
		"e": "PURGE.KEEL_TICKETS", "f": "PURGE.KEEL_RUNS", "g": "PURGE.KV_KEEL_SESSIONS",
	}
	r.withNoSlotFree(slices.Collect(maps.Keys(moments))...)
	for session, moment := range moments {
		racing := keel.Prompt{Session: session, ID: "racing", Text: "racing"}
		run := events.RefOf(keel.DefaultAgent, session, racing.ID).Run
		ends, err := r.nc.SubscribeSync("keel.run.*.*." + run + ".run.ended")
		require.NoError(t, err)
		client := r.tapped(moment, sync.OnceValue(func() error {
			_, err := r.client.Prompt(r.ctx, "", racing)
			return err
		}))
		require.NoError(t, client.DeleteSession(r.ctx, "", session))

		if err := r.client.Cancel(r.ctx, run, events.CancelRequested{}); err != nil {
			require.ErrorIs(t, err, keel.ErrUnknownRun)
			require.NoError(t, r.nc.Flush())
			ended, _, _ := ends.Pending()
			require.Equal(t, 1, ended, "the prompt at %s was erased with no end", moment)
		}
		_, err = ends.NextMsgWithContext(r.ctx)
		require.NoError(t, err)
	}
	assert.Empty(t, r.streamsWith("SECRET"))
}

func TestADeleteGivesUpIfPromptsKeepComing(t *testing.T) {
	r := newRig(t, callingHold)
	r.withNoSlotFree("s")
	sent := 0
	const listOfTheInbox = `{"seq":1,"next_by_subj":"keel.prompt.\u003e"}` // Each round of a delete makes one.
	client := r.tapped(listOfTheInbox, func() error {
		sent++
		_, err := r.client.Prompt(r.ctx, "", keel.Prompt{Session: "s", Text: fmt.Sprint(sent)})
		return err
	})
	assert.ErrorIs(t, client.DeleteSession(r.ctx, "", "s"), keel.ErrBusy)
	assert.Len(t, r.runs(keel.Filter{Session: "s", Status: events.StatusCancelled}), sent)
}

func TestAForkThatIsCutShortCanBeMadeAgain(t *testing.T) {
	r := newRig(t, echo)
	h := r.startWith(oneAgent, host.Options{})
	first := r.run(keel.Prompt{Session: "s", Text: "earlier"})[0].Run
	run := r.run(keel.Prompt{Session: "s", Text: "forked"})[0].Run
	for _, moment := range []string{".turn.", ".head", ".order.", "PUB keel.prompt."} {
		fork := keel.Fork{At: 1, Session: fmt.Sprint("f", len(moment))}
		if strings.HasPrefix(moment, ".") {
			moment = "PUB $KV.KEEL_SESSIONS.default." + fork.Session + moment
		}
		ctx, kill := context.WithCancel(r.ctx)
		_, err := r.tapped(moment, func() error { kill(); return net.ErrClosed }).Fork(ctx, run, fork)
		require.Error(t, err)

		r.fork(run, fork)
		assert.Equal(t, []string{"earlier", "earlier", "forked"}, texts(r.lastRequest().Messages))
		_, err = r.client.Fork(r.ctx, run, fork)
		assert.ErrorIs(t, err, keel.ErrSessionExists)
	}

	require.NoError(t, h.Close())
	for _, want := range []error{nil, keel.ErrSessionExists} {
		_, err := r.client.Fork(r.ctx, first, keel.Fork{At: 1, Session: "queued"})
		assert.ErrorIs(t, err, want)
	}
}
