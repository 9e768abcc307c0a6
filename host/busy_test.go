package host_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

// holding is a model that answers "hold" only once released is closed.
func holding(released <-chan struct{}) func(keeltest.Request, *keeltest.Reply) {
	return func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() == "hold" {
			select {
			case <-released:
			case <-reply.Done():
				return
			}
		}
		echo(req, reply)
	}
}

func TestRejectTurnsAwayOnlyWhatFindsTheSessionBusy(t *testing.T) {
	released := make(chan struct{})
	r := newRig(t, holding(released))
	r.start(2, oneAgent+"    when_busy: reject\n")
	first := r.prompt(keel.Prompt{Session: "s", ID: "1", Text: "hold"})
	second := r.prompt(keel.Prompt{Session: "s", Text: "two"})
	r.prompt(keel.Prompt{Session: "s", ID: "1", Text: "hold"})

	assert.Contains(t, r.collect(second).Ended().Error.Message, "busy with the run "+first)
	assert.Equal(t, events.SourcePrompt, r.ask("default.s", "three").Error.Source)
	assert.Equal(t, "other", r.ask("default.t", "other").Output)
	close(released)
	assert.Equal(t, "hold", r.collect(first).Ended().Output)
	for range 20 {
		assert.Equal(t, "free", r.ask("default.s", "free").Output, "a prompt that follows an answer is never turned away")
	}
	assert.NotContains(t, texts(r.lastRequest().Messages), "two")

	ref, err := r.client.Retry(r.ctx, second)
	assert.NoError(t, err)
	assert.Equal(t, "two", r.collect(ref.Run).Ended().Output)
}

func TestInterruptCancelsTheRunUnderWay(t *testing.T) {
	for _, limit := range []string{"", "    max_running: 1\n"} {
		t.Run(strings.TrimSpace(limit), func(t *testing.T) {
			r := newRig(t, holding(nil))
			r.start(2, oneAgent+"    when_busy: interrupt\n"+limit)
			r.run(keel.Prompt{Session: "s", ID: "old", Text: "old"})
			first := r.prompt(keel.Prompt{Session: "s", Text: "hold"})
			keeltest.Await[events.StepStart](t, r.follow(first))
			r.prompt(keel.Prompt{Session: "s", ID: "old", Text: "old"})
			second := r.prompt(keel.Prompt{Session: "s", Text: "hold"})
			third := r.prompt(keel.Prompt{Session: "s", Text: "last"})

			assert.Equal(t, "last", r.collect(third).Ended().Output)
			assert.Contains(t, keeltest.All[events.CancelRequested](r.collect(first))[0].Reason, second, "a repeat interrupts nothing")
			assert.Equal(t, events.StatusCancelled, r.collect(second).Ended().Status)
		})
	}
}

func TestHooksRewriteRefuseAndHearTheEnd(t *testing.T) {
	r := newRig(t, echo)
	heard := make(chan string, 10)
	r.startWith(oneAgent, host.Options{Hooks: []agents.Hook{{
		Before: func(_ context.Context, _ events.Ref, p *events.Prompt) error {
			switch p.Text = strings.ReplaceAll(p.Text, "4111", "****"); p.Text {
			case "rude":
				return errors.New("mind your words")
			case "boom":
				panic("boom")
			}
			return nil
		},
		After: func(_ context.Context, _ events.Ref, ended events.RunEnded) { heard <- string(ended.Status) },
	}}})

	log := r.run(keel.Prompt{Text: "card 4111"})
	assert.Equal(t, "card ****", keeltest.All[events.RunStarted](log)[0].Input)
	assert.Equal(t, "completed", keeltest.Receive(t, "the hook", heard))
	assert.Contains(t, r.ask("default", "rude").Error.Message, "mind your words")
	assert.Equal(t, "error", keeltest.Receive(t, "the hook", heard))
	assert.Contains(t, r.ask("default", "boom").Error.Message, "the hook panicked")
	assert.Len(t, r.model.Requests(), 1)
}

func TestAHookMayRefuseAForkButDoesNotRewriteItAgain(t *testing.T) {
	r := newRig(t, echo)
	r.startWith(oneAgent, host.Options{Hooks: []agents.Hook{{Before: func(_ context.Context, ref events.Ref, p *events.Prompt) error {
		if p.Text = "[ann] " + p.Text; ref.Session == "barred" {
			return errors.New("not there")
		}
		return nil
	}}}})
	run := r.run(keel.Prompt{Text: "hi"})[0].Run
	assert.Equal(t, "[ann] hi", r.fork(run, keel.Fork{At: 1}).Ended().Output)
	assert.Contains(t, r.fork(run, keel.Fork{At: 1, Session: "barred"}).Ended().Error.Message, "not there")
}
