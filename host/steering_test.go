package host_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

const steeredAgent = oneAgent + "    when_busy: steer\n    approve: [gate]\n"

// gated is a model that answers with all that the user has said. For the prompt "gate" it first calls
// that tool, whose approval keeps the run waiting for as long as a test likes.
func gated(req keeltest.Request, reply *keeltest.Reply) {
	if req.Prompt() == "gate" && req.Results() == nil {
		reply.Call("gate", "{}")
		return
	}
	reply.Say(saidByUser(req.Messages))
}

func saidByUser(messages []events.Message) string {
	var said []string
	for _, m := range messages {
		if m.Role == events.RoleUser {
			said = append(said, strings.Split(m.Text, "\n\n")...) // The provider joins a steering prompt to one before it.
		}
	}
	return strings.Join(said, ",")
}

// awaitEnd follows a prompt to its end, which may be that of a run which it joined.
func (r *rig) awaitEnd(run string) events.RunEnded {
	r.t.Helper()
	return keeltest.Await[events.RunEnded](r.t, r.follow(run))
}

// atGate starts a run in a session, and returns once it waits for approval.
func (r *rig) atGate(session string) string {
	run := r.prompt(keel.Prompt{Session: session, Text: "gate"})
	keeltest.Await[events.ApprovalRequested](r.t, r.follow(run))
	return run
}

func (r *rig) awaitQueued(n int) {
	keeltest.Eventually(r.t, "queued prompts", func() bool { return len(r.runs(keel.Filter{Status: events.StatusQueued})) == n })
}

func TestSteeringPromptsJoinTheRunAndGetItsAnswer(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		r := newRigOn(t, server, gated)
		r.start(2, steeredAgent, constantTool("gate", "open"))
		first := r.atGate("s")
		second := r.prompt(keel.Prompt{Session: "s", ID: "b", Text: "b", PromptOptions: events.PromptOptions{Labels: map[string]string{"k": "v"}}})
		r.prompt(keel.Prompt{Session: "s", ID: "b", Text: "b"})
		var asked, requested events.Answer
		var waiters sync.WaitGroup
		waiters.Go(func() { asked = r.say("s", "c") })
		r.awaitQueued(2)
		waiters.Go(func() { requested = r.ask("default.s", "d") })
		r.awaitQueued(3)
		r.answer(true)
		waiters.Wait()

		const want = "gate,b,c,d"
		log := r.collect(first)
		assert.Equal(t, want, log.Ended().Output)
		assert.Len(t, r.model.Requests(), 2)
		for _, answer := range []events.Answer{asked, requested, r.ask("default.s", `{"id":"b","text":"b"}`)} {
			assert.Equal(t, events.RunEnded{Status: events.StatusCompleted, Output: want, Joined: first}, answer.RunEnded)
		}

		followed, err := keeltest.Items(r.follow(second))
		require.NoError(t, err)
		assert.Equal(t, []string{"run.started", "run.steered", "run.steered", "run.steered", "step.start", "llm.response", "step.end", "run.ended"}, keeltest.Log(followed).Types())
		assert.True(t, slices.IsSortedFunc(followed, func(a, b events.Event) int { return strings.Compare(a.Sequence.String(), b.Sequence.String()) }))
		assert.Equal(t, []string{"run.started", "run.resumed", "run.ended"}, keeltest.Collect(t, r.client.Replay(r.ctx, second)).Types())
		labelled := r.runs(keel.Filter{Labels: map[string]string{"k": "v"}})
		require.Len(t, labelled, 1)
		assert.Equal(t, first, labelled[0].Joined)

		assert.Equal(t, want+",e", r.say("s", "e").Output, "the history has each once")
		r.awaitEmptyInbox()
		assert.Len(t, r.session("s").Turns, 2)
		var export bytes.Buffer
		require.NoError(t, r.client.ExportSession(r.ctx, &export, "", "s"))
		_, err = r.client.ImportSession(r.ctx, &export, "", "copy")
		require.NoError(t, err)
		assert.Equal(t, want+",e,f", r.say("copy", "f").Output)

		fork, err := r.client.Fork(r.ctx, first, keel.Fork{At: 2})
		require.NoError(t, err)
		assert.Equal(t, want, r.collect(fork.Run).Ended().Output)
		_, err = r.client.Fork(r.ctx, second, keel.Fork{At: 1})
		assert.ErrorContains(t, err, "joined the run "+first)
	})
}

func TestAPromptDuringTheFinalAnswerGetsOneMoreStep(t *testing.T) {
	for name, c := range map[string]struct {
		config string
		joins  bool
	}{
		"with steps left":   {"", true},
		"under max_running": {"    max_running: 1\n", true},
		"at max_steps":      {"    max_steps: 1\n", false},
		"with no budget":    {"    budget: {tokens: 1}\n", false},
	} {
		t.Run(name, func(t *testing.T) {
			released := make(chan struct{})
			r := newRig(t, holding(released))
			r.start(1, steeredAgent+c.config)
			first := r.prompt(keel.Prompt{Session: "s", Text: "hold"})
			keeltest.Await[events.StepStart](t, r.follow(first))
			second := r.prompt(keel.Prompt{Session: "s", Text: "more"})
			close(released)

			ended := r.awaitEnd(second)
			assert.Equal(t, "more", ended.Output)
			assert.Equal(t, c.joins, ended.Joined == first)
			assert.Equal(t, events.StatusCompleted, r.collect(first).Ended().Status)
			assert.Equal(t, []string{"hold", "hold", "more"}, texts(r.lastRequest().Messages))
		})
	}
}

func TestPromptsThatRaceTheEndsOfRunsAreEachInOneRunInOrder(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) { reply.Say(saidByUser(req.Messages)) })
	r.start(3, steeredAgent)
	var sent, runs []string
	for i := range 40 {
		sent = append(sent, fmt.Sprint("p", i))
		runs = append(runs, r.prompt(keel.Prompt{Session: "s", Text: sent[i]}))
		if i%4 == 3 {
			keeltest.Await[events.LLMResponse](t, r.follow(runs[i]))
		}
	}
	for i, run := range runs {
		assert.Contains(t, strings.Split(r.awaitEnd(run).Output, ","), sent[i])
	}
	r.awaitEmptyInbox()
	assert.Equal(t, strings.Join(sent, ","), saidByUser(r.session("s").Messages))
}

func TestAPromptThatCannotJoinWaitsItsTurnAndKeepsTheOrder(t *testing.T) {
	r := newRig(t, gated)
	r.startWith(steeredAgent, host.Options{Tools: []tools.Tool{constantTool("gate", "open")}, Hooks: []agents.Hook{{
		Before: func(_ context.Context, _ events.Ref, p *events.Prompt) error {
			if p.Text == "rude" {
				return errors.New("be polite")
			}
			p.Text = strings.ReplaceAll(p.Text, "secret", "b")
			return nil
		},
		Answer: func(_ context.Context, _ events.Ref, p events.Prompt) (string, error) {
			return map[string]string{"faq": "canned"}[p.Text], nil
		},
	}}})
	for name, p := range map[string]keel.Prompt{
		"tools":    {Text: "c", PromptOptions: events.PromptOptions{Tools: []string{}}},
		"model":    {Text: "c", Model: "main/m"},
		"state":    {Text: "c", PromptOptions: events.PromptOptions{State: json.RawMessage(`{"plan":"pro"}`)}},
		"sections": {Text: "c", PromptOptions: events.PromptOptions{Sections: map[string]*string{"tone": new("Be brief.")}}},
		"hook":     {Text: "faq"},
	} {
		first := r.atGate(name)
		rude := r.prompt(keel.Prompt{Session: name, Text: "rude"})
		withdrawn := r.prompt(keel.Prompt{Session: name, Text: "never mind"})
		require.NoError(t, r.client.Cancel(r.ctx, withdrawn, events.CancelRequested{}))
		r.prompt(keel.Prompt{Session: name, Text: "secret"})
		p.Session = name
		alone := r.prompt(p)
		last := r.prompt(keel.Prompt{Session: name, Text: "d"})
		r.answer(true)

		assert.Equal(t, "gate,b", r.collect(first).Ended().Output, name)
		assert.Contains(t, r.collect(rude).Ended().Error.Message, "be polite")
		assert.Empty(t, r.collect(alone).Ended().Joined, name)
		assert.Equal(t, "gate,b,"+p.Text+",d", r.awaitEnd(last).Output, name)
	}
}

func TestSteeringSurvivesACancelAndAFailure(t *testing.T) {
	var failing sync.Once
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		answer := func() { gated(req, reply) }
		switch req.Prompt() {
		case "hang":
			answer = func() { <-reply.Done() }
		case "fail":
			failing.Do(func() { answer = func() { reply.Fail(500, "down") } })
		}
		answer()
	})
	r.start(2, steeredAgent, constantTool("gate", "open"))

	first := r.atGate("before")
	second := r.prompt(keel.Prompt{Session: "before", Text: "b"})
	require.NoError(t, r.client.Cancel(r.ctx, first, events.CancelRequested{}))
	assert.Equal(t, "gate,b", r.collect(second).Ended().Output, "a prompt that was not taken runs next")

	first = r.atGate("after")
	second = r.prompt(keel.Prompt{Session: "after", Text: "hang"})
	r.answer(true)
	keeltest.Await[events.StepStart](t, r.follow(second))
	run, err := r.client.Run(r.ctx, second)
	require.NoError(t, err)
	assert.Equal(t, events.StatusWaiting, run.Status)
	require.NoError(t, r.client.Cancel(r.ctx, second, events.CancelRequested{}))
	assert.Equal(t, events.StatusCancelled, r.collect(first).Ended().Status, "a cancel of the prompt stops the run that it joined")
	assert.Equal(t, events.StatusCancelled, r.awaitEnd(second).Status)
	assert.Equal(t, "gate,hang,c", r.say("after", "c").Output)

	first = r.atGate("failed")
	second = r.prompt(keel.Prompt{Session: "failed", Text: "fail"})
	r.answer(true)
	assert.Equal(t, events.SourceProvider, r.awaitEnd(second).Error.Source)
	retry, err := r.client.Retry(r.ctx, first)
	require.NoError(t, err)
	assert.Equal(t, "gate,fail", r.collect(retry.Run).Ended().Output)
}

func TestACompactionKeepsThePromptAndItsSteeringInView(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		switch last := req.Messages[len(req.Messages)-1]; {
		case len(req.Messages) == 1:
			reply.Call("gate", "{}")
		case last.Role == events.RoleUser:
			reply.Call("one", "{}")
		case last.Text == "1":
			reply.Call("two", "{}")
		default:
			reply.Say(saidByUser(req.Messages))
		}
	})
	r.start(1, steeredAgent+"    memory: {strategy: trim, max_messages: 4}\n", constantTool("gate", "open"), constantTool("one", "1"), constantTool("two", "2"))
	first := r.atGate("s")
	r.prompt(keel.Prompt{Session: "s", Text: "only the tests"})
	r.answer(true)

	log := r.collect(first)
	assert.NotEmpty(t, keeltest.All[events.ContextCompacted](log))
	assert.Equal(t, []string{"gate\n\nonly the tests", "", "2"}, texts(r.lastRequest().Messages))
}

func TestATriggersSteeringPromptGetsItsReply(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if len(req.Messages) == 1 {
			reply.Call("gate", "{}")
			return
		}
		reply.Say(fmt.Sprint(strings.Count(saidByUser(req.Messages), "shop.alert"), " alerts"))
	})
	publish := r.shopStream()
	r.writeSkill("s", "trigger: {type: event, event: shop.alert, session: incident, reply: verdicts}", "x")
	r.start(1, strings.Replace(steeredAgent, "permissions: {", `permissions: {skills: {allow: ["*"]}, `, 1), constantTool("gate", "open"))
	verdict := r.subscribe("verdicts")
	require.NoError(t, r.nc.Flush())
	publish("shop.alert", "one")
	r.awaitApprovals(1)
	publish("shop.alert", "two")
	r.awaitQueued(1)
	r.answer(true)

	a, b := verdict(), verdict()
	assert.NotEqual(t, a.CausationID, b.CausationID)
	assert.Equal(t, []string{"2 alerts", "2 alerts"}, []string{a.Data.(events.RunEnded).Output, b.Data.(events.RunEnded).Output})
}
