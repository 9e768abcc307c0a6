package host_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/host/hosttest"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/tools"
)

// cardNumber is what the model lets slip, and hooks must keep from everyone.
const cardNumber = "4111-secret"

func leaking(_ keeltest.Request, reply *keeltest.Reply) { reply.Say("It is ", cardNumber, ".") }

func checking(check func(*agents.Draft) error) agents.Hook {
	return agents.Hook{Check: func(_ context.Context, _ events.Ref, d *agents.Draft) error { return check(d) }}
}

func redacting() agents.Hook {
	return checking(func(d *agents.Draft) error {
		d.Text = strings.ReplaceAll(d.Text, cardNumber, "****")
		return nil
	})
}

func answering(answers map[string]string) agents.Hook {
	return agents.Hook{Answer: func(_ context.Context, _ events.Ref, p events.Prompt) (string, error) { return answers[p.Text], nil }}
}

// stalling is a check that tells of each call, and lasts until its run is cancelled or its host stops.
func stalling(entered chan<- string) agents.Hook {
	return agents.Hook{Check: func(ctx context.Context, _ events.Ref, d *agents.Draft) error {
		entered <- d.Text
		<-ctx.Done()
		return nil
	}}
}

func withHooks(hooks ...agents.Hook) host.Options { return host.Options{Hooks: hooks} }

// assertNoLeak checks a run's events, and then that the store forgets the original.
func (r *rig) assertNoLeak(log keeltest.Log) {
	r.t.Helper()
	all, err := json.Marshal(log)
	require.NoError(r.t, err)
	assert.NotContains(r.t, string(all), cardNumber)
	assert.Empty(r.t, keeltest.All[events.LLMChunk](log))
	keeltest.Eventually(r.t, "the original to be erased", func() bool { return r.streamsWith(cardNumber) == nil })
}

func TestAHookAnswersWithNoModel(t *testing.T) {
	r := newRig(t, echo)
	r.startWith(oneAgent, withHooks(answering(map[string]string{"hours?": "9 to 5"}), answering(map[string]string{"hours?": "never", "where?": "here"})))
	log := r.run(keel.Prompt{Session: "s", Text: "hours?"})
	assert.Equal(t, []string{"run.started", "hook.result", "run.ended"}, log.Types())
	assert.Equal(t, events.RunEnded{Status: events.StatusCompleted, Output: "9 to 5"}, log.Ended())
	assert.Equal(t, "here", r.ask("default", "where?").Output)
	assert.Empty(t, r.model.Requests())

	assert.Equal(t, "thanks", r.say("s", "thanks").Output)
	assert.Equal(t, []string{"hours?", "9 to 5", "thanks"}, texts(r.lastRequest().Messages))
	assert.Equal(t, "hours?", r.fork(log[0].Run, keel.Fork{At: 1}).Ended().Output, "a fork asks the model")
}

func TestAHooksAnswerIsCheckedAndMayBeRetried(t *testing.T) {
	r := newRig(t, echo)
	var calls atomic.Int32
	cache := agents.Hook{Answer: func(context.Context, events.Ref, events.Prompt) (string, error) {
		if calls.Add(1) == 1 {
			return "", errors.New("the cache is down")
		}
		return cardNumber, nil
	}}
	r.startWith(oneAgent, withHooks(cache, redacting()))
	failed := r.run(keel.Prompt{Text: "card?"})
	assert.Equal(t, &events.Error{Source: events.SourceHook, Message: "a hook could not answer: the cache is down"}, failed.Ended().Error)
	log := r.retry(failed[0].Run)
	assert.Equal(t, "****", log.Ended().Output)
	r.assertNoLeak(log)
	assert.Empty(t, r.model.Requests())
}

func TestAReplacedAnswerReachesNobody(t *testing.T) {
	r := newRig(t, leaking)
	sign := checking(func(d *agents.Draft) error {
		d.Text += fmt.Sprintf(" (%s, %d)", d.Prompt.Text, strings.Count(d.Text, "*"))
		return nil
	})
	r.startWith(oneAgent, withHooks(sign, redacting()))
	const checked = "It is ****. (card?, 4)"
	log := keeltest.Collect(t, r.client.Stream(r.ctx, "", keel.Prompt{Session: "s", Text: "card?"}))
	assert.Equal(t, checked, log.Ended().Output, "the first hook has the last word")
	assert.Equal(t, []events.HookResult{{Verdict: events.HookReplaced, Text: checked}}, keeltest.All[events.HookResult](log))
	r.assertNoLeak(log)

	assert.Equal(t, checked, r.say("s", "card?").Output)
	assert.Equal(t, []string{"card?", checked, "card?"}, texts(r.lastRequest().Messages))
	assert.Equal(t, checked, r.fork(log[0].Run, keel.Fork{At: 1}).Ended().Output)
	assert.Len(t, r.model.Requests(), 3)
}

func TestASubagentsAnswerIsChecked(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() == "card?" {
			leaking(req, reply)
		} else {
			callsFromPrompt(req, reply)
		}
	})
	sign := checking(func(d *agents.Draft) error {
		d.Text += fmt.Sprint(" ", d.FromSubagent)
		return nil
	})
	r.startWith(strings.Replace(helperAgents, "{subagents: {allow: [helper]}}", "{subagents: {allow: [helper, explore]}}\n    workspace: .", 1), withHooks(sign, redacting()))
	for _, name := range []string{"helper", "explore"} {
		log := r.run(keel.Prompt{Text: "agent__" + name + ` {"task":"card?"}`})
		assert.Equal(t, "It is ****. true false", log.Ended().Output)
		r.assertNoLeak(log)
		r.assertNoLeak(r.collect(keeltest.All[events.ToolCall](log)[0].ChildRun))
	}
}

func TestATriggersReplyAndAnHTTPStreamHaveTheCheckedAnswer(t *testing.T) {
	r := newRig(t, leaking)
	r.writeSkill("triage", "trigger: {type: event, event: shop.failed, reply: shop.triaged}", "Decide what to do.")
	h := r.startWith(agentWithSkills, host.Options{Hooks: []agents.Hook{redacting()}, HTTP: "127.0.0.1:0", HTTPToken: "a-token-for-this-test"})
	nextReply := r.subscribe("shop.triaged")
	require.NoError(t, r.nc.Publish("shop.failed", []byte(`{}`)))
	reply := nextReply()
	assert.Equal(t, "It is ****.", reply.Data.(events.RunEnded).Output)

	req, err := http.NewRequestWithContext(r.ctx, http.MethodGet, h.HTTPURL()+"/v1/runs/"+r.prompt(keel.Prompt{Text: "card?"})+"/events", nil)
	require.NoError(t, err)
	req.Header.Set("Authorization", "Bearer "+h.HTTPToken())
	res, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer res.Body.Close()
	stream, err := io.ReadAll(res.Body)
	require.NoError(t, err)
	assert.Contains(t, string(stream), "It is ****.")
	assert.NotContains(t, string(stream), cardNumber)
}

func TestACheckThatFailsLeavesNoAnswer(t *testing.T) {
	forever := make(chan struct{})
	t.Cleanup(func() { close(forever) })
	for message, check := range map[string]func(*agents.Draft) error{
		"the answer was refused: no cards": func(*agents.Draft) error { return errors.New("no cards") },
		"a hook panicked":                  func(d *agents.Draft) error { panic(d.Text) },
		"longer than its Timeout of 500ms": func(*agents.Draft) error { <-forever; return nil },
		"left it empty":                    func(d *agents.Draft) error { d.Text = ""; return nil },
		"the limit is 1 MiB":               func(d *agents.Draft) error { d.Text = strings.Repeat("x", 1<<20+1); return nil },
	} {
		t.Run(message, func(t *testing.T) {
			r := newRig(t, leaking)
			hook := checking(check)
			hook.Timeout = 500 * time.Millisecond
			r.startWith(oneAgent, withHooks(hook))
			log := r.run(keel.Prompt{Session: "s", Text: "card?"})
			require.NotNil(t, log.Ended().Error)
			assert.Equal(t, events.SourceHook, log.Ended().Error.Source)
			assert.Contains(t, log.Ended().Error.Message, message)
			assert.Empty(t, log.Ended().Output)
			assert.Len(t, r.model.Requests(), 1)
			r.assertNoLeak(log)

			r.say("s", "again")
			assert.Equal(t, []string{"again"}, texts(r.lastRequest().Messages))
		})
	}
}

func TestARunThatEndsOtherwiseShowsNoUncheckedText(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		reply.Text(cardNumber)
		if req.Prompt() == "call" {
			reply.Call("sleep", `{"ms":0}`)
			return
		}
		reply.Finish(req.Prompt())
	})
	entered := make(chan string, 1)
	r.startWith(oneAgent+"    max_steps: 1\n", withHooks(stalling(entered)))
	for prompt, status := range map[string]events.Status{"call": events.StatusMaxSteps, "length": events.StatusError, "content_filter": events.StatusError} {
		log := r.run(keel.Prompt{Text: prompt})
		assert.Equal(t, status, log.Ended().Status)
		r.assertNoLeak(log)
	}
	run := r.prompt(keel.Prompt{Text: "stop"})
	keeltest.Receive(t, "the check", entered)
	require.NoError(t, r.client.Cancel(r.ctx, run, events.CancelRequested{}))
	log := r.collect(run)
	assert.Equal(t, events.StatusCancelled, log.Ended().Status)
	r.assertNoLeak(log)
}

func TestTheSchemaHoldsForWhatHooksWrite(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() == "prose" {
			reply.Say(cardNumber)
			return
		}
		reply.Say(`{"card":"` + cardNumber + `"}`)
	})
	spoil := checking(func(d *agents.Draft) error {
		if d.Prompt.Text == "spoil" {
			d.Text += " Bye."
		}
		return nil
	})
	r.startWith(oneAgent+"    output_schema: {type: object, required: [card]}\n",
		withHooks(answering(map[string]string{"fits": `{"card":"none"}`, "unfit": "none"}), spoil, redacting()))
	assert.JSONEq(t, `{"card":"none"}`, string(r.say("", "fits").Result))
	assert.Contains(t, r.say("", "unfit").Error.Message, "a hook's answer is not valid against output_schema")
	assert.Contains(t, r.say("", "spoil").Error.Message, "a hook's answer is not valid against output_schema")
	assert.Len(t, r.model.Requests(), 1, "the model is not asked to repair a hook's mistake")

	log := r.run(keel.Prompt{Text: "prose"})
	assert.JSONEq(t, `{"card":"****"}`, string(log.Ended().Result), "it is asked to repair its own")
	r.assertNoLeak(log)
}

func TestAnAnswerWaitsForAWorkerWithTheHook(t *testing.T) {
	r := newRig(t, leaking)
	entered := make(chan string, 1)
	first := r.startWith(oneAgent, withHooks(stalling(entered)))
	r.startWith(oneAgent, host.Options{})
	var runs []string
	for range 6 {
		runs = append(runs, r.prompt(keel.Prompt{Text: "card?"}))
		assert.Contains(t, keeltest.Receive(t, "the check", entered), cardNumber)
	}
	require.NoError(t, first.Close())
	r.startWith(oneAgent, withHooks(redacting()))
	for _, run := range runs {
		assert.Equal(t, "It is ****.", r.collect(run).Ended().Output)
	}
	assert.Len(t, r.model.Requests(), len(runs))
}

func TestAnAnswerIsRefusedOnceNoWorkerHasTheHook(t *testing.T) {
	r := newRig(t, leaking)
	entered := make(chan string, 1)
	first := r.startWith(oneAgent, withHooks(stalling(entered)))
	run := r.prompt(keel.Prompt{Text: "card?"})
	keeltest.Receive(t, "the check", entered)
	require.NoError(t, first.Close())
	started := time.Now()
	r.startWith(oneAgent, host.Options{})
	log := r.collect(run)
	assert.Greater(t, log[len(log)-1].Time.Sub(started), kv.AdvertiseEvery, "one that has it may be on its way back")
	require.NotNil(t, log.Ended().Error)
	assert.Contains(t, log.Ended().Error.Message, "no process has the hook")
	r.assertNoLeak(log)
}

func TestSavedRunsWithHooksNeedNone(t *testing.T) {
	r := newRig(t, calling("look", "{}"))
	plain := host.Options{Tools: []tools.Tool{constantTool("look", "seen")}}
	opts := plain
	opts.Hooks = []agents.Hook{answering(map[string]string{"canned": "FINAL"}), checking(func(d *agents.Draft) error {
		if d.Prompt.Text == "refused" {
			return errors.New("no")
		}
		d.Text = "FINAL"
		return nil
	})}
	r.startWith(oneAgent, opts)
	for _, prompt := range []string{"canned", "replaced", "refused"} {
		var saved bytes.Buffer
		_, err := r.record(r.run(keel.Prompt{Text: prompt})[0].Run).WriteTo(&saved)
		require.NoError(t, err)
		hosttest.Check(t, r.options(oneAgent, plain), r.write(prompt+".jsonl", saved.String()))

		recording, err := keel.ReadRecording(strings.NewReader(saved.String()))
		require.NoError(t, err)
		require.NoError(t, recording.Verify())
		tampered := strings.NewReplacer(`"text":"FINAL"`, `"text":"other"`, `"verdict":"refused"`, `"verdict":"accepted"`).Replace(saved.String())
		recording, err = keel.ReadRecording(strings.NewReader(tampered))
		require.NoError(t, err)
		assert.Error(t, recording.Verify(), prompt)
	}
}
