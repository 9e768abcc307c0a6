package host_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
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
	r := newRig(t, summing(t, paying(new(atomic.Bool))))
	config := strings.NewReplacer("retry_for: 0s", "api_key: sk-secret", "count,", "pay,").Replace(smallWindow("system: SYSTEM"))
	r.start(1, config, payments(new(atomic.Int32)))
	r.talkUntilCompacted()
	r.run(withState("pay", `{"big":12345678901234567890}`))
	var file bytes.Buffer
	require.NoError(t, r.client.ExportSession(r.ctx, &file, "", "s"))
	assert.NotContains(t, file.String(), "sk-secret")
	assert.Contains(t, file.String(), `"system": "SYSTEM"`)
	r.run(keel.Prompt{Session: "s", Text: "next"})

	other := newRigOn(t, keeltest.Server(t), summing(t, echo))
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

// traces returns the streams, buckets included, that have some text in a subject, a header or a body.
func (r *rig) traces(marker string) (streams []string) {
	js, err := jetstream.New(r.nc)
	require.NoError(r.t, err)
	for info := range js.ListStreams(r.ctx).Info() {
		stream, err := js.Stream(r.ctx, info.Config.Name)
		require.NoError(r.t, err)
		for seq := info.State.FirstSeq; seq > 0 && seq <= info.State.LastSeq; seq++ {
			if msg, err := stream.GetMsg(r.ctx, seq); err == nil && strings.Contains(fmt.Sprint(msg.Subject, msg.Header, string(msg.Data)), marker) {
				streams = append(streams, info.Config.Name)
				break
			}
		}
	}
	return streams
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
		return len(r.traces(marker)) == len(everywhere) && len(r.runs(keel.Filter{Status: events.StatusQueued})) == 1 && r.traces("keel.timer.set") != nil
	})
	require.ElementsMatch(t, everywhere, r.traces(marker))

	require.NoError(t, r.client.DeleteSession(r.ctx, "", marker))
	assert.Equal(t, events.StatusCancelled, keeltest.Receive(t, "the queued ask's answer", answer).Status)
	assert.Empty(t, r.traces(marker))
	assert.Empty(t, r.traces("keel.timer.set"))
	assert.Len(t, r.runs(keel.Filter{}), 1)
	assert.Equal(t, "KEPT", r.session("other").Messages[0].Text)
	assert.ErrorIs(t, r.client.DeleteSession(r.ctx, "", marker), keel.ErrUnknownSession)

	log := r.run(keel.Prompt{Session: marker, ID: "1", Text: "anew"})
	assert.Equal(t, []string{first, "anew"}, []string{log[0].Run, log.Ended().Output})
	assert.Len(t, r.lastRequest().Messages, 1)
}
