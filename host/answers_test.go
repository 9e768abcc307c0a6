package host_test

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

const askingAgents = `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
tools:
  locate: {client: true, parameters: {type: object, properties: {zoom: {type: integer}}}}
agents:
  default:
    model: main/m
    max_running: 1
    permissions: {tools: {allow: [ask_user, locate, pick]}, subagents: {allow: [helper]}}
  helper:
    model: main/m
    permissions: {tools: {allow: [ask_user]}}
  any:
    model: main/m
    permissions: {tools: {allow: ["*"]}, subagents: {allow: [any]}}
  mute:
    model: main/m
    permissions: {tools: {deny: [ask_user]}}
`

// callsAsTold is a model whose prompt is its calls, such as `a {} | b {}`, and whose answer is their results.
func callsAsTold(req keeltest.Request, reply *keeltest.Reply) {
	if results := req.Results(); results != nil || !strings.Contains(req.Prompt(), "{") {
		reply.Say("got " + strings.Join(results, " | "))
		return
	}
	var calls []string
	for call := range strings.SplitSeq(req.Prompt(), " | ") {
		name, arguments, _ := strings.Cut(call, " ")
		calls = append(calls, name, arguments)
	}
	reply.Call(calls...)
}

// awaitUnanswered waits until exactly n calls wait for an answer.
func (r *rig) awaitUnanswered(n int) (open []keel.Unanswered) {
	keeltest.Eventually(r.t, fmt.Sprint(n, " unanswered calls"), func() bool {
		var err error
		open, err = keeltest.Items(r.client.Unanswered(r.ctx, keel.ApprovalFilter{}))
		return assert.NoError(r.t, err) && len(open) == n
	})
	return open
}

func TestQuestionsAndClientToolsWaitForTheirAnswers(t *testing.T) {
	r := newRig(t, callsAsTold)
	first := r.startWith(askingAgents, host.Options{})
	own := events.PromptOptions{ClientTools: []events.ClientTool{{Name: "clipboard"}}}
	run := r.prompt(keel.Prompt{Text: `ask_user {"question":"Where?","options":["here","there"]} | locate {"zoom":"3"} | clipboard {}`, PromptOptions: own})
	open := r.awaitUnanswered(3)
	assert.Equal(t, events.Question{Text: "Where?", Options: []string{"here", "there"}}, open[0].Question)
	assert.Equal(t, []events.AnswerKind{events.KindQuestion, events.KindClient, events.KindClient}, []events.AnswerKind{open[0].Kind, open[1].Kind, open[2].Kind})
	assert.JSONEq(t, `{"zoom":3}`, string(open[1].Arguments))
	assert.Contains(t, r.lastRequest().Tools, "clipboard")
	assert.Len(t, r.runs(keel.Filter{Status: events.StatusWaiting}), 1)
	r.awaitApprovals(0)
	assert.Equal(t, events.StatusCompleted, r.say("other", "hello").Status, "the waiting run holds no slot")

	require.NoError(t, first.Close())
	assert.Len(t, r.awaitUnanswered(3), 3, "the list needs no index")
	r.start(2, askingAgents)
	answer := func(reply keel.Reply) error { return r.client.Answer(r.ctx, run, reply) }
	require.ErrorContains(t, answer(keel.Reply{Output: "which?"}), "name one of")
	require.ErrorIs(t, answer(keel.Reply{CallID: open[0].CallID, Output: " "}), bus.ErrBadControl)
	require.ErrorIs(t, answer(keel.Reply{CallID: open[0].CallID, Output: strings.Repeat("x", events.MaxAnswer+1)}), bus.ErrBadControl)
	require.ErrorIs(t, r.client.Approve(r.ctx, run, keel.Verdict{CallID: open[0].CallID}), keel.ErrNotWaiting)
	require.NoError(t, answer(keel.Reply{CallID: open[0].CallID, Output: "elsewhere", By: "ann"}))
	require.ErrorIs(t, answer(keel.Reply{CallID: open[0].CallID, Output: "again"}), keel.ErrNotWaiting)
	require.NoError(t, answer(keel.Reply{CallID: open[1].CallID, Error: "no GPS"}))
	reply, err := r.nc.Request("keel.control.default."+run+".answer", []byte(`{"output": {"text": "copied"}}`), keeltest.Patience)
	require.NoError(t, err)
	assert.Contains(t, string(reply.Data), `"ok":true`)

	log := r.collect(run)
	assert.Equal(t, `got elsewhere | no GPS | {"text":"copied"}`, log.Ended().Output)
	assert.Equal(t, map[string]events.ToolStatus{"ask_user": events.ToolOK, "locate": events.ToolError, "clipboard": events.ToolOK}, statuses(log))
	assert.Equal(t, "ann", keeltest.All[events.AnswerGiven](log)[0].By)
	require.ErrorIs(t, answer(keel.Reply{Output: "late"}), keel.ErrNotWaiting)
}

func TestAskUserExistsOnlyWhereSomebodyAnswers(t *testing.T) {
	r := newRig(t, callsAsTold)
	r.start(1, askingAgents)
	offered := func(agent string, attended bool) []string {
		_, err := r.client.Ask(r.ctx, agent, keel.Prompt{Text: "hello", PromptOptions: events.PromptOptions{Attended: attended}})
		require.NoError(t, err)
		return r.lastRequest().Tools
	}
	assert.Contains(t, offered("helper", false), "ask_user")
	assert.NotContains(t, offered("any", false), "ask_user")
	assert.Contains(t, offered("any", true), "ask_user")
	assert.NotContains(t, offered("any", false), "ask_user")
	assert.NotContains(t, offered("mute", true), "ask_user")

	ref, err := r.client.Prompt(r.ctx, "any", keel.Prompt{
		Text: `agent__any {"task":"ask_user {\"question\":\"Sure?\"}"}`, PromptOptions: events.PromptOptions{Attended: true},
	})
	require.NoError(t, err)
	asked := r.awaitUnanswered(1)[0]
	assert.Equal(t, ref.Run, asked.ParentRun)
	ofParent, err := keeltest.Items(r.client.Unanswered(r.ctx, keel.ApprovalFilter{Run: ref.Run}))
	require.NoError(t, err)
	assert.Equal(t, []keel.Unanswered{asked}, ofParent)
	require.NoError(t, r.client.Answer(r.ctx, asked.Run, keel.Reply{Output: "yes"}))
	assert.Equal(t, "got got yes", r.collect(ref.Run).Ended().Output)
}

func TestAClientToolCannotTakeAnotherToolsName(t *testing.T) {
	r := newRig(t, callsAsTold)
	r.start(1, askingAgents)
	for says, own := range map[string][]events.ClientTool{
		"locate is the name of another":   {{Name: "locate"}},
		"exec is the name of another":     {{Name: "exec"}}, // The agent may not use it.
		"wait_for_event is the name":      {{Name: "wait_for_event"}},
		"agent__nobody is the name":       {{Name: "agent__nobody"}},
		"twice is the name of another":    {{Name: "twice"}, {Name: "twice"}},
		"must have 1 to 64 letters":       {{Name: "a b"}},
		"must have type: object":          {{Name: "a", Parameters: json.RawMessage(`{"type":"string"}`)}},
		"129 tools":                       make([]events.ClientTool, 129),
		"not a valid JSON Schema: it ref": {{Name: "a", Parameters: json.RawMessage(`{"$ref":"other.json"}`)}},
	} {
		ended := r.run(keel.Prompt{Text: "hello", PromptOptions: events.PromptOptions{ClientTools: own}}).Ended()
		require.NotNil(t, ended.Error, says)
		assert.Contains(t, ended.Error.Message, says)
	}
	assert.Empty(t, r.model.Requests())

	for says, entry := range map[string]string{
		"the name of another tool": "read_file: {client: true}",
		"which a client tool":      "sleep: {client: true}",
		"no subject or http":       "a: {client: true, subject: a.b}",
		"bind arguments":           "a: {client: true, bind: {id: session}}",
	} {
		_, err := host.Start(r.ctx, r.inNewFolder().options(oneAgent+"tools:\n  "+entry+"\n", host.Options{}))
		require.ErrorContains(t, err, says)
	}
}

func TestAWaitingCallIsCancelledRetriedAndForked(t *testing.T) {
	r := newRig(t, callsAsTold)
	r.start(1, askingAgents)
	own := events.PromptOptions{ClientTools: []events.ClientTool{{Name: "clipboard"}}}
	run := r.prompt(keel.Prompt{Text: `ask_user {"question":"Where?"} | clipboard {}`, PromptOptions: own})
	r.awaitUnanswered(2)
	require.NoError(t, r.client.Cancel(r.ctx, run, events.CancelRequested{}))
	assert.Equal(t, map[string]events.ToolStatus{"ask_user": events.ToolError, "clipboard": events.ToolUnknown}, statuses(r.collect(run)))
	r.awaitUnanswered(0)

	retry, err := r.client.Retry(r.ctx, run)
	require.NoError(t, err)
	assert.Equal(t, events.StatusCompleted, r.collect(retry.Run).Ended().Status)
	assert.Contains(t, r.lastRequest().Tools, "clipboard")

	fork, err := r.client.Fork(r.ctx, run, keel.Fork{At: 1})
	require.NoError(t, err)
	assert.Contains(t, r.answer(true).Reason, "began this call", "the client may have run it for the original")
	for _, call := range r.awaitUnanswered(2) {
		require.NoError(t, r.client.Answer(r.ctx, fork.Run, keel.Reply{CallID: call.CallID, Output: call.Name}))
	}
	assert.Equal(t, "got ask_user | clipboard", r.collect(fork.Run).Ended().Output)
}

func TestAToolAsksQuestionsAndGoesOnInAnotherProcess(t *testing.T) {
	pick := tools.Func("pick", "", func(_ context.Context, call tools.Call, _ struct{}) (tools.Result, error) {
		if len(call.Resume) > len("so far:") {
			return tools.Result{Output: call.Resume + call.Answer.Output}, nil
		}
		form := events.Question{Text: "How many?", Schema: json.RawMessage(`{"type":"object","properties":{"n":{"type":"integer"}}}`)}
		return tools.Result{Question: &form, Resume: "so far:" + call.Answer.Output}, nil
	})
	r := newRig(t, callsAsTold)
	first := r.startWith(askingAgents, host.Options{Tools: []tools.Tool{pick}})
	run := r.prompt(keel.Prompt{Text: "pick {}"})
	assert.Empty(t, r.awaitUnanswered(1)[0].Resume)
	require.NoError(t, first.Close())
	r.start(1, askingAgents, pick)
	require.ErrorIs(t, r.client.Answer(r.ctx, run, keel.Reply{Output: "many"}), bus.ErrBadControl)
	require.NoError(t, r.client.Answer(r.ctx, run, keel.Reply{Output: "2"}))
	r.awaitUnanswered(1)
	require.NoError(t, r.client.Answer(r.ctx, run, keel.Reply{Output: `{"n": 3}`}))
	assert.Equal(t, `got so far:{"n":2}{"n": 3}`, r.collect(run).Ended().Output)

	unattended, err := r.client.Ask(r.ctx, "any", keel.Prompt{Text: "pick {}"})
	require.NoError(t, err)
	assert.Contains(t, unattended.Output, "name ask_user in the agent's permissions")
}
