package host_test

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
)

// smallWindow is an agent whose model takes 2,000 tokens, with more of its settings.
func smallWindow(settings string) string {
	return `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
models:
  small: {provider: main, id: m, context_window: 2000}
agents:
  default:
    model: small
    permissions: {tools: {allow: [count, todo, read_file]}}
    ` + settings
}

func isSummary(req keeltest.Request) bool {
	return strings.Contains(strings.Join(req.System, ""), "Fold in the earlier summary")
}

// summarizing makes a model sum up when it is asked to, and refuse what is over its window.
func summarizing(t *testing.T, handle func(keeltest.Request, *keeltest.Reply)) func(keeltest.Request, *keeltest.Reply) {
	var summaries atomic.Int32
	return func(req keeltest.Request, reply *keeltest.Reply) {
		assert.LessOrEqual(t, len(req.Body)/4, 2000, "a request is over the window")
		if isSummary(req) {
			reply.Say(fmt.Sprint("SUMMARY-", summaries.Add(1)))
		} else {
			handle(req, reply)
		}
	}
}

func padded(i, size int) string { return fmt.Sprintf("%d %s", i, strings.Repeat("x", size)) }

// talkUntilCompacted sends prompts to the session s, and returns the first run that compacts.
func (r *rig) talkUntilCompacted() keeltest.Log {
	for i := range 30 {
		if log := r.run(keel.Prompt{Session: "s", Text: padded(i, 500)}); keeltest.All[events.ContextCompacted](log) != nil {
			return log
		}
	}
	require.FailNow(r.t, "nothing was compacted")
	return nil
}

func TestARequestIsAssembledInOrderAndOnlyGrows(t *testing.T) {
	r := newRig(t, summarizing(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if req.Prompt() == "work" && req.Results() == nil {
			reply.Call("read_file", `{"path":"./notes.txt"}`, "todo", `{"items":[{"text":"PLAN-ITEM","status":"pending"}]}`)
		} else {
			reply.Say("ok")
		}
	}))
	r.write("AGENTS.md", "\uFEFFGUIDE one\r\nGUIDE two\r\n")
	r.write("notes.txt", "notes")
	r.write("skills/a/SKILL.md", "---\nname: SKILL-a\ndescription: Does a.\n---\nBody")
	r.start(1, strings.Replace(smallWindow("system: SYSTEM\n    persona: PERSONA"), "permissions: {", `permissions: {skills: {allow: ["*"]}, `, 1))

	r.run(keel.Prompt{Session: "s", Text: "work", PromptOptions: events.PromptOptions{Sections: map[string]*string{"a": new("SECTION")}}})
	first, second := r.model.Requests()[0], r.model.Requests()[1]
	assert.Equal(t, first.System, second.System)
	assert.Equal(t, first.Messages, second.Messages[:1])

	r.talkUntilCompacted()
	assert.Regexp(t, `(?s)^SYSTEM.*PERSONA.*SECTION.*GUIDE one\nGUIDE two.*SKILL-a.*SUMMARY-1.*\nnotes.txt.*PLAN-ITEM`, strings.Join(r.lastRequest().System, "|"))
}

func TestLinkedInstructionsAreReadOnlyIfTheyAreMarkdownInTheWorkspace(t *testing.T) {
	r := newRig(t, ok)
	r.start(1, oneAgent)
	for target, read := range map[string]bool{r.write("CLAUDE.md", "MARK"): true, r.write(".env", "KEY=MARK"): false, r.inNewFolder().write("a.md", "MARK"): false} {
		link := filepath.Join(r.dir, "AGENTS.md")
		require.NoError(t, os.Symlink(target, link))
		r.run(keel.Prompt{Text: "hi"})
		assert.Equal(t, read, strings.Contains(string(r.lastRequest().Body), "MARK"), target)
		require.NoError(t, os.Remove(link))
	}
}

func TestTheInstructionsComeFromTheAgentsHost(t *testing.T) {
	r := newRig(t, ok)
	r.write("AGENTS.md", "GUIDE")
	config := oneAgent + "    host: far\n"
	r.startWith(config, host.Options{Roles: []host.Role{host.RoleAgents}})
	r.run(keel.Prompt{Text: "hi"})
	assert.Empty(t, r.lastRequest().System, "this process's disk is not the agent's")
	r.startWith(config, host.Options{Roles: []host.Role{host.RoleTools}, HostName: "far"})
	r.run(keel.Prompt{Text: "hi"})
	assert.Contains(t, string(r.lastRequest().Body), "GUIDE")
}

func TestEachStrategyKeepsWhatItSays(t *testing.T) {
	for strategy, kept := range map[string]int{"summarize": 5, "handoff": 1, "trim": 9} {
		t.Run(strategy, func(t *testing.T) {
			r := newRig(t, summarizing(t, ok))
			var summaries atomic.Int32
			r.startWith(smallWindow("memory: {strategy: "+strategy+"}"), host.Options{ModelMiddleware: []providers.Middleware{func(next providers.Provider) providers.Provider {
				return providers.Func(func(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
					if req.Compaction {
						summaries.Add(1)
					}
					return next.Generate(ctx, req)
				})
			}}})
			log := r.talkUntilCompacted()
			compacted, sent := keeltest.All[events.ContextCompacted](log)[0], r.lastRequest()
			assert.EqualValues(t, strategy, compacted.Strategy)
			assert.Len(t, sent.Messages, kept)
			assert.Equal(t, events.RoleUser, sent.Messages[0].Role)
			assert.Empty(t, keeltest.All[events.LLMRetry](log))
			if strategy == "trim" {
				assert.Zero(t, summaries.Load())
			} else {
				assert.EqualValues(t, 1, summaries.Load(), "it passes through middleware")
				assert.Equal(t, 200, log.Ended().Usage.Input, "it counts")
				assert.Contains(t, strings.Join(sent.System, ""), "SUMMARY-1")
				assert.Contains(t, string(r.model.Requests()[len(r.model.Requests())-2].Body), padded(0, 100))
			}

			r.run(keel.Prompt{Session: "s", Text: "next"})
			assert.Equal(t, sent.System, r.lastRequest().System)
			assert.Equal(t, sent.Messages, r.lastRequest().Messages[:kept])
			session, err := r.client.Session(r.ctx, "", "s")
			require.NoError(t, err)
			assert.Equal(t, padded(0, 500), session.Messages[0].Text, "the record is whole")
			assert.Len(t, session.Messages, 2*session.TurnCount)
		})
	}
}

// counting is a model that calls count until the number in its result is 30.
func counting(req keeltest.Request, reply *keeltest.Reply) {
	if results := req.Results(); results != nil && strings.HasPrefix(results[len(results)-1], "30 ") {
		reply.Say("done")
	} else {
		reply.Call("count", "{}")
	}
}

func counter(size int) tools.Tool {
	var calls atomic.Int32
	return tool("count", func(context.Context, tools.Call) (string, error) { return padded(int(calls.Add(1)), size), nil })
}

func TestALongRunCompactsAsItGoesAndKeepsItsTask(t *testing.T) {
	for _, strategy := range []string{"summarize", "handoff", "trim"} {
		t.Run(strategy, func(t *testing.T) {
			r := newRig(t, summarizing(t, counting))
			r.start(2, smallWindow("memory: {strategy: "+strategy+"}"), counter(700))
			log := r.run(keel.Prompt{Session: "s", Text: "the task"})
			assert.Equal(t, "done", log.Ended().Output)
			assert.Greater(t, len(keeltest.All[events.ContextCompacted](log)), 2)
			assert.Equal(t, "the task", r.lastRequest().Messages[0].Text)
			assert.Len(t, keeltest.All[events.StepStart](log), 31, "a compaction is no step")
		})
	}
}

func TestCompactionLeavesRoomForTheNextSteps(t *testing.T) {
	rules := strings.Repeat("rule ", 800)
	for name, c := range map[string]struct {
		settings, task string
		result         int
	}{
		"a large system prompt": {"system: " + rules, "the task", 100},
		"a large task":          {"", rules, 100},
		"large results":         {"", "the task", 1000},
		"few messages":          {"memory: {max_messages: 8}", "the task", 1},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
				assert.LessOrEqual(t, len(req.Body)/4, 2000)
				if isSummary(req) {
					reply.Say(strings.Repeat("long ", 1000))
				} else {
					counting(req, reply)
				}
			})
			r.start(1, strings.Replace(smallWindow(c.settings), ", todo, read_file", "", 1), counter(c.result))
			log := r.run(keel.Prompt{Text: c.task})
			assert.Equal(t, "done", log.Ended().Output)
			assert.LessOrEqual(t, len(keeltest.All[events.ContextCompacted](log)), 15, "in 31 steps")
		})
	}
}

func TestASummaryLeavesTheAnswerItsShareOfTheWindow(t *testing.T) {
	r := newRig(t, summarizing(t, func(_ keeltest.Request, reply *keeltest.Reply) { reply.Say(padded(0, 6000)) }))
	r.start(1, strings.Replace(smallWindow(""), "2000", "2000, max_output_tokens: 1000", 1))
	r.talkUntilCompacted()
	for _, req := range r.model.Requests() {
		assert.LessOrEqual(t, len(req.Body)/4, 1000)
	}
}

func TestASummaryThatOverflowsIsAskedForMoreBriefly(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if len(req.Body) > 3500 {
			reply.Fail(http.StatusBadRequest, "This model's maximum context length is 2000 tokens.")
		} else {
			reply.Say(padded(0, 7000))
		}
	})
	r.start(1, strings.Replace(smallWindow(""), "count, todo, read_file", "", 1))
	log := r.talkUntilCompacted()
	assert.Equal(t, events.StatusCompleted, log.Ended().Status)
	assert.Len(t, keeltest.All[events.LLMRetry](log), 2, "each is a quarter shorter")
}

func TestAFailedSummarySaysSoAndHidesNothing(t *testing.T) {
	var fixed atomic.Bool
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if isSummary(req) && !fixed.Load() {
			reply.Fail(http.StatusBadRequest, "refused")
		} else {
			reply.Say(padded(0, 7000))
		}
	})
	r.start(1, smallWindow(""))
	r.run(keel.Prompt{Session: "s", Text: "FIRST"})
	log := r.run(keel.Prompt{Session: "s", Text: "second"})
	assert.Contains(t, log.Ended().Error.Message, "refused; that was the call for a summary")
	fixed.Store(true)
	assert.Equal(t, events.StatusCompleted, r.retry(log[0].Run).Ended().Status)
	assert.Contains(t, string(r.model.Requests()[3].Body), "FIRST", "after the refused summary and its probe")
}
