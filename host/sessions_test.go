package host_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/tools"
)

// Prompts that name their session in the body, or spell it loosely, must be moved
// to its subject. Moved in parallel, they would run out of order.
func TestASessionRunsItsPromptsInOrder(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		const count = 20
		r := newRigOn(t, server, echo)
		r.start(3, oneAgent)
		subjects := map[string]string{
			"direct": "keel.prompt.default.direct", "in the body": "keel.prompt.default", "a@b.c": "keel.prompt.default.a@b.c", "asked": "keel.ask.default",
		}
		for i := range count {
			for session, subject := range subjects {
				body := fmt.Sprintf(`{"text":"%s %d","id":"%[2]d","session":"%[1]s"}`, session, i)
				require.NoError(t, r.nc.PublishRequest(subject, nats.NewInbox(), []byte(body)))
			}
		}
		for session := range subjects {
			r.collect(events.RefOf("default", session, fmt.Sprint(count-1)).Run)
			var want, got []string
			for i := range count {
				want = append(want, fmt.Sprint(session, " ", i), fmt.Sprint(session, " ", i))
			}
			for _, req := range r.model.Requests() {
				if strings.HasPrefix(req.Prompt(), session) {
					got = texts(req.Messages)
				}
			}
			assert.Equal(t, want[:2*count-1], got, "each run saw all the turns before it")
		}
		r.awaitEmptyInbox()
		assert.Len(t, r.model.Requests(), count*len(subjects))
	})
}

func TestARepeatedPromptStartsNoSecondRun(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		r := newRigOn(t, server, echo)
		r.start(2, oneAgent)
		first := r.ask("default.s", `{"text":"one","id":"1"}`)
		assert.Equal(t, first, r.ask("default.s", `{"text":"changed","id":"1"}`))
		assert.Equal(t, first, r.ask("default", `{"specversion":"1.0","id":"1","source":"/x","type":"t","data":{"text":"again","session":"s"}}`))
		assert.NotEqual(t, first.Run, r.ask("default.other", `{"text":"one","id":"1"}`).Run, "an id belongs to its session")
		alone := r.ask("default", `{"text":"alone","id":"1"}`)
		assert.Equal(t, alone, r.ask("default", `{"text":"alone","id":"1"}`))

		r.ask("default.s", "two")
		requests := r.model.Requests()
		require.Len(t, requests, 4)
		assert.Equal(t, []string{"one", "one", "two"}, texts(requests[3].Messages), "a repeat writes no turn")
		r.awaitEmptyInbox()
	})
}

// The store is set as a kill would leave it, at each point between a session's writes.
func TestAKillBetweenWritesLeavesNoSessionStuck(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		r := newRigOn(t, server, echo)
		r.startWith(oneAgent, host.Options{Roles: []host.Role{host.RoleTools}})
		b := r.bus()
		store := kv.New(b)

		var waiting []string
		for writes, session := range []string{"after the claim", "after run.ended", "after freeing the head"} {
			ref := events.RefOf("default", session, "1")
			r.prompt(keel.Prompt{Text: "first", Session: session, ID: "1"})
			waiting = append(waiting, ref.Run, r.prompt(keel.Prompt{Text: "second", Session: session}))
			q, err := b.Inbox.Next(r.ctx, ref)
			require.NoError(t, err)
			require.NoError(t, store.SaveHead(r.ctx, ref, &kv.Head{Run: ref.Run, PromptSeq: q.Seq, Active: writes < 2}))
			if writes > 0 {
				var last bus.Record
				for i, data := range []events.Data{
					events.RunStarted{PromptSeq: q.Seq, Refused: "no"}, events.RunEnded{Status: events.StatusError, Error: &events.Error{Source: events.SourcePrompt, Message: "no"}},
				} {
					last, err = b.Runs.Append(r.ctx, events.Event{Ref: ref, Sequence: events.Sequence{Number: i + 1}, Data: data}, last.Seq)
					require.NoError(t, err)
				}
			}
		}

		r.start(2, oneAgent)
		for _, run := range waiting {
			r.collect(run)
		}
		r.awaitEmptyInbox()
		assert.Len(t, r.model.Requests(), 4)
	})
}

func TestEveryBadPromptEndsInAnEvent(t *testing.T) {
	keeltest.Heavy(t)
	r := newRig(t, echo)
	r.start(2, oneAgent)
	ended, err := r.nc.SubscribeSync("keel.run.*.*.*.run.ended")
	require.NoError(t, err)
	nearTheLimit := `{"text":"x","attachments":[{"data":"` + strings.Repeat("AAAA", 2<<20-12) + `"}]}`

	cases := []struct{ to, body, want string }{
		{"defaut", "hi", `unknown agent "defaut"; did you mean "default"?`},
		{"*.*", "hi", "unknown agent"},
		{strings.Repeat("é", 1000), "hi", "unknown agent"},
		{"default", "", "empty"},
		{"default.s", "\x89PNG\x00\xff", "not UTF-8"},
		{"default", strings.Repeat("x", 8<<20), "512 KiB"},
		{"default", nearTheLimit, "the server's limit"},
		{"default.s", `{"text":"hi","session":"t"}`, "name only one"},
		{"default", `{"text":"hi","session":"` + strings.Repeat("s", 5000) + `"}`, "limit is 1024"},
		{"default.s", `{"text":"hi","state":` + strings.Repeat(`{"a":`, 9000) + "1" + strings.Repeat("}", 9001), "64 deep"},
		{"default.s", `{"text":"hi","model":"main/costly"}`, "does not name the model"},
		{"default.s", `{"text":"hi","output_schema":{"type":"text"}}`, "output_schema"},
	}
	for _, c := range cases {
		answer := r.ask(c.to, c.body)
		require.NotNil(t, answer.Error, c.want)
		assert.Equal(t, events.SourcePrompt, answer.Error.Source)
		assert.Contains(t, answer.Error.Message, c.want)
		assert.Equal(t, []string{"run.started", "run.ended"}, r.collect(answer.Run).Types())

		require.NoError(t, r.nc.Publish("keel.prompt."+c.to, []byte(c.body)))
		for range 2 {
			msg, err := ended.NextMsg(keeltest.Patience)
			require.NoError(t, err, c.want)
			assert.Contains(t, string(msg.Data), strings.ReplaceAll(c.want, `"`, `\"`))
		}
	}
	longest := strings.Repeat("界", naming.MaxName/3)
	for _, session := range []string{"s", longest} {
		assert.Equal(t, "fine", r.run(keel.Prompt{Text: "fine", Session: session}).Ended().Output)
	}
	assert.Len(t, r.model.Requests()[0].Messages, 1, "refused prompts are not in the history")
	r.awaitEmptyInbox()
}

func TestAJetStreamPublishIsAcknowledged(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, oneAgent)
	ack, err := r.bus().JetStream().Publish(r.ctx, "keel.prompt.default", []byte(`{"text":"hi","id":"1"}`), jetstream.WithMsgID("x"))
	require.NoError(t, err)
	assert.Equal(t, "KEEL_PROMPTS", ack.Stream)
	assert.Equal(t, "hi", r.collect(events.RefOf("default", "", "1").Run).Ended().Output)
}

func TestSectionsAndStateStayWithTheSession(t *testing.T) {
	r := newRig(t, calling("state", "{}"))
	r.start(2, oneAgent+"    system: Be kind.\n    persona: Terse.\n",
		tool("state", func(_ context.Context, call tools.Call) (string, error) { return string(call.State), nil }))

	r.ask("default.s", `{"text":"1","sections":{"b":"B","a":"A"},"state":{"id":12345678901234567890,"cart":{"x":1,"y":2}}}`)
	answer := r.ask("default.s", `{"text":"2","sections":{"a":null,"b":"B2"},"state":{"cart":{"x":null}}}`)
	assert.Equal(t, `{"cart":{"y":2},"id":12345678901234567890}`, answer.Output)
	requests := r.model.Requests()
	assert.Equal(t, []string{"Be kind.\n\nTerse.\n\nA\n\nB"}, requests[0].System)
	assert.Equal(t, []string{"Be kind.\n\nTerse.\n\nB2"}, requests[2].System)
	assert.NotContains(t, string(requests[0].Body), "cart")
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
