package host_test

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

// paying is a model that answers "pay" with two payments, one after the other, and then their results.
func paying(down *atomic.Bool) func(keeltest.Request, *keeltest.Reply) {
	return func(req keeltest.Request, reply *keeltest.Reply) {
		switch results := req.Results(); {
		case req.Prompt() != "pay" && !strings.Contains(req.Prompt(), "shop.due"):
			echo(req, reply)
		case len(results) == 1 && down.Load():
			reply.Fail(http.StatusServiceUnavailable, "down")
		case len(results) < 2:
			reply.Call("pay", "{}")
		default:
			reply.Say(strings.Join(results, "|"))
		}
	}
}

func payments(paid *atomic.Int32) tools.Tool {
	return tool("pay", func(context.Context, tools.Call) (string, error) { return fmt.Sprint("paid <", paid.Add(1), ">"), nil })
}

func (r *rig) record(run string) keel.Recording {
	recording, err := r.client.Record(r.ctx, run)
	require.NoError(r.t, err)
	return recording
}

func (r *rig) fork(run string, f keel.Fork) keeltest.Log {
	ref, err := r.client.Fork(r.ctx, run, f)
	require.NoError(r.t, err)
	return r.collect(ref.Run)
}

func (r *rig) retry(run string) keeltest.Log {
	ref, err := r.client.Retry(r.ctx, run)
	require.NoError(r.t, err)
	return r.collect(ref.Run)
}

func TestARecordingStandsAloneAndShowsAnyTampering(t *testing.T) {
	r := newRig(t, paying(new(atomic.Bool)))
	r.start(1, oneAgent+"    system: Be <exact>.\n", payments(new(atomic.Int32)))
	r.run(keel.Prompt{Session: "s", Text: "earlier"})
	run := r.run(keel.Prompt{Session: "s", Text: "pay"})[0].Run
	var saved bytes.Buffer
	_, err := r.record(run).WriteTo(&saved)
	require.NoError(t, err)

	read := func(lines string) keel.Recording {
		recording, err := keel.ReadRecording(strings.NewReader(lines))
		require.NoError(t, err)
		return recording
	}
	recording := read("\uFEFF" + strings.ReplaceAll(saved.String(), "\n", "\r\n"))
	require.NoError(t, recording.Verify())
	for step, sent := range r.model.Requests()[1:] {
		request, err := recording.Request(step + 1)
		require.NoError(t, err)
		assert.Equal(t, sent.System, request.System)
		assert.Equal(t, texts(sent.Messages), texts(request.Messages))
		assert.Len(t, request.Tools, len(sent.Tools))
	}
	_, err = recording.Request(4)
	assert.ErrorIs(t, err, keel.ErrNoStep)

	for _, edit := range [][3]string{
		{`"output":"paid <1>"`, `"output":"paid <9>"`, "hash"},
		{`"text":"earlier"`, `"text":"other"`, "hash"},
		{"Be <exact>.", "Be vague.", "not the one that the step pinned"},
		{`"status":"completed"`, `"status":"max_steps"`, "run.ended"},
		{`"type":"tool.start"`, `"type":"timer.fired"`, "timer.fired"},
	} {
		require.Contains(t, saved.String(), edit[0])
		assert.ErrorContains(t, read(strings.Replace(saved.String(), edit[0], edit[1], 1)).Verify(), edit[2])
	}
}

func TestAForkKeepsTheStepsBeforeItAndNothingLater(t *testing.T) {
	var paid atomic.Int32
	r := newRig(t, paying(new(atomic.Bool)))
	r.start(2, oneAgent+"    system: First.\n    persona: Kind.\n", payments(&paid))
	r.run(keel.Prompt{Session: "s", Text: "earlier", PromptOptions: events.PromptOptions{State: []byte(`{"a":1}`)}})
	original := r.run(keel.Prompt{Session: "s", Text: "pay"})
	run := original[0].Run
	r.run(keel.Prompt{Session: "s", Text: "later", PromptOptions: events.PromptOptions{State: []byte(`{"a":2}`)}})
	before, calls := r.session("s"), len(r.model.Requests())

	fork := r.fork(run, keel.Fork{At: 3, Model: "main/unnamed", System: new("Second."), Results: map[string]string{"id0": "refused"}, Session: "f"})
	assert.Equal(t, "refused|paid <2>", fork.Ended().Output)
	assert.EqualValues(t, 2, paid.Load())
	require.Len(t, r.model.Requests(), calls+1)
	assert.Equal(t, "unnamed", r.lastRequest().Model)
	assert.Equal(t, []string{"Second.\n\nKind."}, r.lastRequest().System)
	assert.Equal(t, []string{"earlier", "earlier", "pay", "", "refused", "", "paid <2>"}, texts(r.lastRequest().Messages))
	assert.JSONEq(t, `{"a":1}`, string(r.session("f").State))

	assert.Equal(t, "paid <1>|paid <3>", r.fork(run, keel.Fork{At: 2, Live: true}).Ended().Output)
	assert.Equal(t, "refused|paid <2>", r.fork(fork[0].Run, keel.Fork{At: 1}).Ended().Output, "a fork's first step follows what it kept")
	assert.Equal(t, before, r.session("s"))
	assert.Equal(t, original.Types(), r.collect(run).Types())

	require.NoError(t, r.client.DeleteSession(r.ctx, "", "s"))
	r.run(keel.Prompt{Session: "f", Text: "go on"})
	assert.Len(t, r.lastRequest().Messages, 9)

	for _, bad := range []keel.Fork{{At: 0}, {At: 2}, {At: 1, Results: map[string]string{"pay": "two calls"}}} {
		_, err := r.client.Fork(r.ctx, fork[0].Run, bad)
		assert.ErrorIs(t, err, keel.ErrCannotTakeUp)
	}
	_, err := r.client.Fork(r.ctx, fork[0].Run, keel.Fork{At: 1, Session: "f"})
	assert.ErrorIs(t, err, keel.ErrSessionExists)
}

func TestAForkOfACompactedRunSeesWhatTheRunSaw(t *testing.T) {
	r := newRig(t, summarizing(t, counting))
	r.start(1, smallWindow(""), counter(700))
	log := r.run(keel.Prompt{Text: "the task"})
	sent := r.lastRequest()
	r.fork(log[0].Run, keel.Fork{At: 31})
	assert.Equal(t, sent.Messages, r.lastRequest().Messages)
}

func TestARetryGoesOnFromTheLastStoredStep(t *testing.T) {
	var down atomic.Bool
	var paid atomic.Int32
	r := newRig(t, paying(&down))
	r.start(1, oneAgent, payments(&paid))
	r.run(keel.Prompt{Session: "s", Text: "earlier"})
	down.Store(true)
	failed := r.run(keel.Prompt{Session: "s", Text: "pay"})[0].Run
	again := r.retry(failed)
	require.Equal(t, events.StatusError, again.Ended().Status)

	down.Store(false)
	r.options(oneAgent+"    system: Today.\n", host.Options{})
	log := r.retry(failed)
	assert.Equal(t, "paid <1>|paid <2>", log.Ended().Output)
	assert.Equal(t, []string{"Today."}, r.lastRequest().System)
	assert.Equal(t, again[0].Run, keeltest.All[events.RunStarted](log)[0].Origin.Run)
	assert.Equal(t, log[0].Run, r.retry(failed)[0].Run, "it is not taken up twice")
	assert.EqualValues(t, 2, paid.Load())
	assert.Equal(t, []string{"earlier", "earlier", "pay", "", "paid <1>", "", "paid <2>", "paid <1>|paid <2>"}, texts(r.session("s").Messages))

	_, err := r.client.Retry(r.ctx, log[0].Run)
	assert.ErrorIs(t, err, keel.ErrCannotTakeUp)
}

func TestARetryAfterLaterTurnsMovesItsTurnToTheEnd(t *testing.T) {
	var down atomic.Bool
	r := newRig(t, paying(&down))
	r.start(1, oneAgent, payments(new(atomic.Int32)))
	down.Store(true)
	failed := r.run(keel.Prompt{Session: "s", Text: "pay"})[0].Run
	r.run(keel.Prompt{Session: "s", Text: "later"})
	r.retry(failed)
	down.Store(false)
	r.retry(failed)
	r.run(keel.Prompt{Session: "s", Text: "last"})
	assert.Equal(t, []string{"later", "later", "pay", "", "paid <1>", "", "paid <2>", "paid <1>|paid <2>", "last"}, texts(r.lastRequest().Messages))
	assert.Equal(t, 3, r.session("s").TurnCount)
	assert.Len(t, r.session("s").Turns, 3)
}

func TestARetryAnswersItsTriggerAndAForkDoesNot(t *testing.T) {
	var down atomic.Bool
	r := newRig(t, paying(&down))
	r.writeSkill("pay", "trigger: {type: event, event: shop.due, reply: shop.done}", "x")
	r.start(1, agentWithSkills, payments(new(atomic.Int32)))
	replies, err := r.nc.SubscribeSync("shop.done")
	require.NoError(t, err)
	next := func() (e events.Event) {
		msg, err := replies.NextMsgWithContext(r.ctx)
		require.NoError(t, err)
		require.NoError(t, e.UnmarshalJSON(msg.Data))
		return e
	}
	down.Store(true)
	require.NoError(t, r.nc.Publish("shop.due", []byte(`{"specversion":"1.0","id":"e1","source":"/shop","type":"due","data":"pay"}`)))
	failed := next().Run
	down.Store(false)
	r.fork(failed, keel.Fork{At: 2, Live: true})
	retried := r.retry(failed)
	reply := next()
	assert.Equal(t, []string{retried[0].Run, "e1"}, []string{reply.Run, reply.CausationID})
}

func TestARetryAfterARestoreAddsItsTurn(t *testing.T) {
	var down atomic.Bool
	r := newRig(t, paying(&down))
	r.start(1, oneAgent, payments(new(atomic.Int32)))
	r.run(keel.Prompt{Session: "s", Text: "first"})
	require.NoError(t, r.client.Snapshot(r.ctx, "", "s", "early"))
	r.run(keel.Prompt{Session: "s", Text: "second"})
	down.Store(true)
	failed := r.run(keel.Prompt{Session: "s", Text: "pay"})[0].Run
	r.session("s") // It waits for the turn.
	require.NoError(t, r.client.Restore(r.ctx, "", "s", "early"))
	down.Store(false)
	r.retry(failed)
	assert.Len(t, r.session("s").Turns, 2)
	assert.Equal(t, 2, r.session("s").TurnCount)
}

func TestAStepThatSentNoRequestShowsNone(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if isSummary(req) {
			reply.Fail(http.StatusBadRequest, "no")
		} else {
			reply.Say("ok")
		}
	})
	r.start(1, smallWindow(""))
	sentNone := func(log keeltest.Log) {
		require.Equal(t, 1, log[len(log)-1].Step)
		_, err := r.record(log[0].Run).Request(1)
		assert.ErrorIs(t, err, keel.ErrNoStep)
	}
	sentNone(r.run(keel.Prompt{Text: strings.Repeat("large ", 5000)}))
	require.Empty(t, r.model.Requests())

	r.run(keel.Prompt{Session: "s", Text: strings.Repeat("large ", 700)})
	sentNone(r.run(keel.Prompt{Session: "s", Text: strings.Repeat("large ", 700)}))
	assert.True(t, isSummary(r.lastRequest()))
}
