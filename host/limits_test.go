package host_test

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/scripted"
	"github.com/keel-agents/keel/tools"
)

func TestAPromptOverALimitEndsWithIt(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, oneAgent)
	deep := strings.Repeat(`{"not":`, 64) + "{}" + strings.Repeat("}", 64)
	for body, want := range map[string]string{
		strings.Repeat("x", events.MaxPromptText+1):                          "the limit is 512 KiB",
		`{"text":"hi","id":"` + strings.Repeat("x", naming.MaxName+1) + `"}`: "the limit is 1024",
		`{"text":"hi","state":` + string(patch("a", 512<<10)) + `}`:          "may have 512 KiB",
		`{"text":"hi","state":` + deep + `}`:                                 "may nest 64 deep",
		`{"text":"hi","output_schema":` + deep + `}`:                         "may nest 64 deep",
	} {
		assert.ErrorContains(t, r.ask("default", body).Error, want)
	}
	assert.Empty(t, r.model.Requests())
}

func TestAStepWithTooManyCallsFailsAndRunsNone(t *testing.T) {
	r := newRig(t, calling(slices.Repeat([]string{"work", "{}"}, events.MaxCalls+1)...))
	r.start(1, oneAgent, tool("work", func(context.Context, tools.Call) (string, error) { return "done", nil }))
	log := r.run(keel.Prompt{Text: "go"})
	assert.ErrorContains(t, log.Ended().Error, "501 tool calls and the limit is 500")
	assert.Empty(t, keeltest.All[events.ToolCall](log))
	assert.Len(t, r.model.Requests(), 1)
}

func TestAnAnswerThatIsTooLargeFailsItsStep(t *testing.T) {
	r := newRig(t, echo)
	huge := scripted.New(func(providers.Request) events.LLMResponse {
		return events.LLMResponse{Reasoning: strings.Repeat("x", events.MaxContent+1)}
	})
	r.startWith(oneAgent, host.Options{Providers: []providers.Service{{Name: "main", Provider: huge}}})
	assert.ErrorContains(t, r.ask("default", "go").Error, "the limit is 32 MiB")
}

func patch(key string, size int) json.RawMessage {
	return fmt.Appendf(nil, `{%q:%q}`, key, strings.Repeat("x", size))
}

func returning(name string, result tools.Result) tools.Tool {
	return tools.Func(name, "A tool for a test.", func(context.Context, tools.Call, struct{}) (tools.Result, error) { return result, nil })
}

// inOrder is a model that calls the tools that the prompt names, one in each step.
func inOrder(req keeltest.Request, reply *keeltest.Reply) {
	if names, done := strings.Fields(req.Prompt()), len(req.Results()); done < len(names) {
		reply.Call(names[done], "{}")
	} else {
		reply.Say("done")
	}
}

func (r *rig) stateKeys(session string) []string {
	s, err := r.client.Session(r.ctx, "", session)
	require.NoError(r.t, err)
	var state map[string]string
	require.NoError(r.t, json.Unmarshal(s.State, &state))
	return slices.Sorted(maps.Keys(state))
}

func TestToolsCannotGrowTheStatePastItsLimit(t *testing.T) {
	r := newRig(t, inOrder)
	r.start(1, oneAgent, returning("b", tools.Result{State: patch("b", 400_000)}), returning("c", tools.Result{State: patch("c", 400_000)}),
		returning("forget", tools.Result{State: json.RawMessage(`{"a":null}`)}))

	results := keeltest.All[events.ToolResult](r.run(keel.Prompt{Text: "b c", Session: "s", PromptOptions: events.PromptOptions{State: patch("a", 400_000)}}))
	require.Len(t, results, 2)
	assert.Equal(t, []events.ToolStatus{events.ToolOK, events.ToolError}, []events.ToolStatus{results[0].Status, results[1].Status})
	assert.Regexp(t, "^the tool ran, but .* the limit is 1 MiB", results[1].Output)

	assert.Equal(t, map[string]events.ToolStatus{"forget": events.ToolOK, "c": events.ToolOK}, statuses(r.run(keel.Prompt{Text: "forget c", Session: "s"})))
	assert.EventuallyWithT(t, func(t *assert.CollectT) { assert.Equal(t, []string{"b", "c"}, r.stateKeys("s")) }, keeltest.Patience, 10*time.Millisecond)
}

func TestParallelCallsCannotAddUpPastTheStatesLimit(t *testing.T) {
	r := newRig(t, calling("a", "{}", "b", "{}"))
	var begun sync.WaitGroup
	begun.Add(2)
	adding := func(key string) tools.Tool {
		return tools.Func(key, "Adds to the state.", func(context.Context, tools.Call, struct{}) (tools.Result, error) {
			begun.Done()
			begun.Wait()
			return tools.Result{State: patch(key, 600_000)}, nil
		})
	}
	r.start(2, oneAgent, adding("a"), adding("b"))
	assert.ElementsMatch(t, []events.ToolStatus{events.ToolOK, events.ToolError}, slices.Collect(maps.Values(statuses(r.run(keel.Prompt{Text: "go"})))))
}

func TestPromptsCannotGrowTheStatePastItsLimit(t *testing.T) {
	r := newRig(t, echo)
	r.start(1, oneAgent)
	adding := func(key string) events.RunEnded {
		return r.run(keel.Prompt{Text: "hi", Session: "s", PromptOptions: events.PromptOptions{State: patch(key, 400_000)}}).Ended()
	}
	assert.Nil(t, adding("a").Error)
	assert.Nil(t, adding("b").Error)
	assert.ErrorContains(t, adding("c").Error, "the limit is 1 MiB")
	assert.Equal(t, []string{"a", "b"}, r.stateKeys("s"))
}

func TestANumberBeyondAnyFloatIsStoredAndReadBack(t *testing.T) {
	r := newRig(t, calling("work", `{"n":1e400}`))
	r.start(1, oneAgent)
	log := r.run(keel.Prompt{Text: "go", PromptOptions: events.PromptOptions{State: json.RawMessage(`{"n":-1e400}`)}})
	assert.Equal(t, events.StatusCompleted, log.Ended().Status)
}

func TestAResultThatCannotBeKeptIsAnError(t *testing.T) {
	r := newRig(t, inOrder)
	r.start(1, oneAgent,
		returning("large", tools.Result{Attachments: []events.Attachment{{Data: make([]byte, events.MaxContent+1)}}}),
		returning("deep", tools.Result{State: json.RawMessage(strings.Repeat(`{"a":`, 65) + "1" + strings.Repeat("}", 65))}))
	results := keeltest.All[events.ToolResult](r.run(keel.Prompt{Text: "large deep"}))
	require.Len(t, results, 2)
	assert.Contains(t, results[0].Output, "the limit is 32 MiB")
	assert.Contains(t, results[1].Output, "more than 64 deep")
}

func TestPromptsPastASessionsBacklogAreRefusedAtOnce(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() == "wait" {
			calling("pay", "{}")(req, reply)
		} else {
			echo(req, reply)
		}
	})
	r.start(2, oneAgent+"    max_backlog: 3\n", tool("pay", func(context.Context, tools.Call) (string, error) { return "paid", nil }, tools.Sensitive()))
	first := r.prompt(keel.Prompt{Text: "wait", Session: "s"})
	keeltest.Await[events.ApprovalRequested](t, r.follow(first))
	var kept []string
	for _, id := range []string{"2", "3", "3"} {
		kept = append(kept, r.prompt(keel.Prompt{Text: "fits", Session: "s", ID: id}))
	}

	const refusal = "3 prompts ahead of this one, which is its agent's max_backlog"
	var refused, sessionless []string
	for i := range 8 {
		id := fmt.Sprint("more-", i)
		require.NoError(t, r.nc.Publish("keel.prompt.default", fmt.Appendf(nil, `{"text":"over","session":"s","id":%q}`, id)))
		require.NoError(t, r.nc.Publish("keel.prompt.default", fmt.Appendf(nil, `{"text":"alone","id":%q}`, id)))
		refused, sessionless = append(refused, events.RefOf("default", "s", id).Run), append(sessionless, events.RefOf("default", "", id).Run)
	}
	assert.ErrorContains(t, r.ask("default.s", "over").Error, refusal)
	for i := range refused {
		assert.ErrorContains(t, r.collect(refused[i]).Ended().Error, refusal)
		assert.Equal(t, "alone", r.collect(sessionless[i]).Ended().Output, "the shared subject has no limit")
	}

	require.NoError(t, r.client.Approve(r.ctx, first, keel.Verdict{}))
	for _, run := range kept {
		assert.Equal(t, "fits", r.collect(run).Ended().Output)
	}
}
