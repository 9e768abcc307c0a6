//go:build unix

package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/backtest"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// shopConfig has a model that costs a cent for each call of the test's server.
const shopConfig = `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
models:
  m: {provider: main, id: m, price: {input: 0, output: 1000}}
  small: {provider: main, id: small, context_window: 2000}
agents:
  default:
    model: m
    system: Be plain.
    memory: {notes: true}
    approve: [{tool: pay, when: args.amount > 500}]
    permissions: {tools: {allow: [look, pay]}, skills: {allow: ["*"]}, subagents: {allow: [helper, explore]}}
  helper: {model: m, permissions: {tools: {allow: [look]}}}
  brief: {model: small, max_steps: 1, permissions: {tools: {allow: [look]}}}
tools:
  look: {subject: shop.look, idempotent: true}
  pay: {subject: shop.pay}
`

// shop is a runtime with runs to backtest, whose tools count their calls.
type shop struct {
	*rig
	process *process
	calls   atomic.Int32
}

// clerk makes the calls that a prompt spells out, one a step, and then answers. Its system prompt changes how.
func clerk(req keeltest.Request, reply *keeltest.Reply) {
	system, results := strings.Join(req.System, " "), req.Results()
	wanted := strings.Split(req.Prompt(), "; ")
	switch {
	case strings.Contains(system, "Summarize"):
		reply.Say("The story so far.")
	case req.Prompt() == "fail", strings.Contains(system, "Break."):
		reply.Fail(http.StatusBadRequest, "no")
	case len(results) < len(wanted) && strings.HasSuffix(wanted[len(results)], "}"):
		name, arguments, _ := strings.Cut(wanted[len(results)], " ")
		if strings.Contains(system, "Halve.") {
			arguments = strings.Replace(arguments, "70", "35", 1)
		}
		reply.Call(name, arguments)
	case strings.Contains(system, "Pay twice.") && len(results) == 1:
		reply.Call("pay", `{"amount":70}`)
	case strings.Contains(system, "Shout."):
		reply.Say(strings.ToUpper(fmt.Sprint("done ", results)))
	default:
		reply.Say(fmt.Sprint("done ", results))
	}
}

func newShop(t testing.TB, model func(keeltest.Request, *keeltest.Reply), moreConfig ...string) *shop {
	s := &shop{rig: newRig(t, shopConfig+strings.Join(moreConfig, "\n"), model)}
	require.NoError(t, os.MkdirAll(filepath.Join(s.dir, "skills/tone"), 0o700))
	s.write("skills/tone/SKILL.md", "---\nname: tone\ndescription: How to write.\n---\nBe kind.")
	s.process = s.serve()
	s.service("shop.*", func(msg *nats.Msg) string {
		s.calls.Add(1)
		return msg.Subject + string(msg.Data)
	})
	return s
}

func (s *shop) ask(agent string, p keel.Prompt) string {
	answer, err := s.client.Ask(s.ctx, agent, p)
	require.NoError(s.t, err)
	return answer.Run
}

func (s *shop) say(text string) string { return s.ask("", keel.Prompt{Text: text}) }

// candidate writes new.yaml, which is the config with some pairs of old and new text replaced.
func (s *shop) candidate(edits ...string) {
	s.write("new.yaml", strings.NewReplacer(edits...).Replace(s.read("keel.yaml")))
}

// backtest returns the results by run, and what was printed for people.
func (s *shop) backtest(code int, args ...string) (map[string]backtest.Result, string) {
	s.t.Helper()
	lines, summary := s.do(code, "kctl", append([]string{"backtest", "--json"}, args...)...)
	results := map[string]backtest.Result{}
	for line := range strings.Lines(lines) {
		var result backtest.Result
		require.NoError(s.t, json.Unmarshal([]byte(line), &result))
		results[result.Run] = result
	}
	return results, summary
}

func (s *shop) try(code int, args ...string) (map[string]backtest.Result, string) {
	s.t.Helper()
	return s.backtest(code, append(args, "--config", "new.yaml")...)
}

// asked returns how many requests the model got during a function.
func (s *shop) asked(during func()) int {
	before := len(s.model.Requests())
	during()
	return len(s.model.Requests()) - before
}

// stored returns the last sequence of each stream that a backtest must leave alone, and the sessions' turns.
func (s *shop) stored() map[string]uint64 {
	b, err := bus.New(s.nc)
	require.NoError(s.t, err)
	last := map[string]uint64{}
	for _, name := range []string{bus.RunStream, bus.PromptStream, "KV_KEEL_NOTES"} {
		info, err := b.Streams.Info(s.ctx, name)
		require.NoError(s.t, err)
		last[name] = info.State.LastSeq
	}
	sessions, err := keeltest.Items(s.client.Sessions(s.ctx, ""))
	require.NoError(s.t, err)
	for _, session := range sessions {
		last["turns"] += uint64(session.TurnCount)
	}
	return last
}

// decided starts a run that waits for approval, and answers it.
func (s *shop) decided(text string, answer func(run string) error) string {
	run := s.prompt(text)
	keeltest.Await[events.ApprovalRequested](s.t, s.follow(run))
	require.NoError(s.t, answer(run))
	s.collect(run)
	return run
}

func TestABacktestOfEveryKindOfRunHasNoEffect(t *testing.T) {
	s := newShop(t, clerk)
	paid, small, once := s.say(`look {"id":1}; pay {"amount":70}`), s.say(`pay {"amount":5}`), s.say(`pay {"amount":70}`)
	denied := s.decided(`pay {"amount":700}`, func(run string) error { return s.client.Deny(s.ctx, run, keel.Verdict{Reason: "too much"}) })
	approved := s.decided(`pay {"amount":800}`, func(run string) error { return s.client.Approve(s.ctx, run, keel.Verdict{}) })
	cancelled := s.decided(`pay {"amount":900}`, func(run string) error { return s.client.Cancel(s.ctx, run, events.CancelRequested{}) })
	parent, failed := s.say(`agent__helper {"task":"look {}"}; agent__explore {"task":"hi"}`), s.say("fail")
	loaded := s.say(`load_skill {"id":"tone"}; remember {"text":"likes tea"}; nonsense {}`)
	limited := s.ask("brief", keel.Prompt{Text: "look {}"})
	refused := s.ask("", keel.Prompt{Text: "hi", PromptOptions: events.PromptOptions{Skill: "manners"}})
	image := events.Attachment{Name: "a.png", MediaType: "image/png", Data: []byte(strings.Repeat("x", 300<<10))}
	pictured := s.ask("", keel.Prompt{Text: "see", PromptOptions: events.PromptOptions{Attachments: []events.Attachment{image}}})
	var compacted string
	for range 4 {
		run := s.ask("brief", keel.Prompt{Session: "long", Text: strings.Repeat("words ", 400)})
		if len(keeltest.All[events.ContextCompacted](s.collect(run))) > 0 {
			compacted = run
		}
	}
	require.NotEmpty(t, compacted)
	waiting := s.prompt(`pay {"amount":999}`)
	keeltest.Await[events.ApprovalRequested](t, s.follow(waiting))
	keeltest.Eventually(t, "every turn to be stored", func() bool { return s.stored()["turns"] == 15 })
	calls, stored := s.calls.Load(), s.stored()
	usage, _ := s.do(0, "kctl", "usage")

	assert.Zero(t, s.asked(func() {
		for _, args := range [][]string{nil, {"--ask"}} {
			results, summary := s.backtest(0, args...)
			assert.Len(t, results, 18)
			assert.Contains(t, summary, "18 runs: 18 same")
			assert.Contains(t, summary, "Left out 1 run that had not ended")
		}

		s.candidate("> 500", "> 50", "Be plain.", "Be plain. Shout.")
		report, _ := s.do(1, "kctl", "backtest", "--config", "new.yaml", "--agent", "default", "--status", "completed")
		assert.Contains(t, report, "all: the system prompt changed")
		assert.Contains(t, report, "+Be plain. Shout.")
		assert.Contains(t, report, "2 runs: pay would now need approval  (such as "+once)

		s.candidate("system: Be plain.", "system: Be plain.\n    budget: {tokens: 200}", "max_steps: 1", "max_steps: 2")
		results, summary := s.try(1)
		assert.Contains(t, summary, "3 runs would pass the budget")
		assert.Equal(t, []string{"would go on past the limit that was reached"}, results[limited].Causes)

		// Only a rule differs, so every request is one that the run made.
		s.candidate("> 500", "> 50")
		results, _ = s.try(1, "--ask")
		assert.Equal(t, backtest.Changed, results[paid].Outcome)
		assert.True(t, results[paid].After.Calls[1].Approval)
		assert.Equal(t, backtest.Same, results[small].Outcome)

		s.candidate("> 500", "> 5000")
		results, _ = s.try(1, "--ask", "--tool", "pay")
		assert.Equal(t, backtest.Changed, results[approved].Outcome)
		for _, run := range []string{denied, cancelled} {
			assert.Contains(t, results[run].Causes, "would run a call to pay that has no recorded result")
		}
	}))

	s.candidate("Be plain.", "Shout.", "tools:\n  look", "mcp:\n  files: {command: touch, args: [started]}\ntools:\n  look")
	results, _ := s.try(1, "--ask")
	assert.Equal(t, `DONE [SHOP.LOOK{"ID":1} SHOP.PAY{"AMOUNT":70}]`, results[paid].After.Output)
	assert.Contains(t, results[denied].After.Output, "TOO MUCH")
	assert.Equal(t, strings.ToUpper(results[parent].Before.Output), results[parent].After.Output)
	assert.Contains(t, results[loaded].After.Output, "BE KIND")
	for run, outcome := range map[string]backtest.Outcome{
		paid: backtest.Changed, pictured: backtest.Changed, cancelled: backtest.Diverged, failed: backtest.Failed, refused: backtest.Same, compacted: backtest.Same,
	} {
		assert.Equal(t, outcome, results[run].Outcome, results[run].Input)
	}

	s.candidate("Be plain.", "Be plain and good.")
	results, _ = s.try(0, "--ask", "--status", "completed")
	assert.NotEmpty(t, results[paid].Changes, "the request differs, and what comes of it does not")

	s.candidate("Be plain.", "Halve.")
	report, _ := s.do(1, "kctl", "backtest", "--config", "new.yaml", "--ask", "--search", "look pay")
	assert.Regexp(t, `step 2 +pay {"amount":70} +│ pay {"amount":35}`, report)
	assert.Contains(t, report, "1 run would call pay with other arguments")

	s.candidate("Be plain.", "Pay twice.")
	results, _ = s.try(1, "--ask", "--tool", "pay")
	assert.Contains(t, results[once].Causes, "would make a new call to pay", "a recorded payment answers only one call")

	results, summary := s.backtest(0, "--ask", "--model", "main/other", "--session", "long")
	assert.Equal(t, "main/other", results[compacted].After.Model)
	assert.Contains(t, summary, "all: the model changed to main/other")
	assert.Contains(t, summary, "an unknown amount, since main/other has no price")

	require.NoError(t, os.MkdirAll(filepath.Join(s.dir, "more/manners"), 0o700))
	s.write("more/manners/SKILL.md", "---\nname: manners\ndescription: How to greet.\n---\nShout.")
	s.candidate("providers:", "skills: {paths: [skills, more]}\nproviders:", "  helper: {", "  helpers: {", "[helper,", "[")
	results, _ = s.try(1, "--ask")
	assert.Equal(t, "DONE []", results[refused].After.Output)
	_, summary = s.try(1, "--agent", "helper")
	assert.Contains(t, summary, `unknown agent "helper"`)

	assert.Equal(t, calls, s.calls.Load())
	assert.Equal(t, stored, s.stored())
	assert.NoFileExists(t, filepath.Join(s.dir, "started"))
	usageNow, _ := s.do(0, "kctl", "usage")
	assert.Equal(t, usage, usageNow)
}

func TestABacktestOfSealedRuns(t *testing.T) {
	s := newShop(t, clerk, "seal_after: 100ms")
	s.ask("", keel.Prompt{Session: "s", Text: "first"})
	run := s.ask("", keel.Prompt{Session: "s", Text: `pay {"amount":70}`})
	keeltest.AwaitSealed(t, s.nc)
	s.backtest(0)
	s.candidate("Be plain.", "Shout.")
	results, _ := s.try(1, "--ask")
	assert.Equal(t, `DONE [SHOP.PAY{"AMOUNT":70}]`, results[run].After.Output)
	assert.True(t, slices.ContainsFunc(s.model.Requests(), func(req keeltest.Request) bool {
		return strings.Contains(req.System[0], "Shout.") && len(req.Messages) == 5
	}), "the session's earlier turn is sent too")
}
