package loop_test

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/skills"
)

// TestScenarios runs the files in testdata. Each alternates a command with what the loop makes
// of it, below a line of ----. After a change that is meant, run with -rewrite and read the diff.
//
//	agent                      begins a new session; the input is YAML, as in agentConfig
//	prompt [skill=ID] [tools=A+B] [tenant=T] [user=U]
//	                           begins the session's next run; the input is the text
//	model [tokens=N] [finish=F] [delivery=N]
//	                           answers the model call; an input line "call ID TOOL ARGUMENTS" is a tool call
//	model-fails [fault=F] [retry-after=D]
//	                           fails the model call; the input is the message
//	model-refuses              fails it with a refusal that may be for its messages
//	model-streams              publishes the input as a chunk of its answer
//	result ID [status=S] [tokens=N] [delivery=N]
//	                           ends a tool, a sub-agent or a wait; the input is the output
//	hook [refuse]              ends the call of the hooks; the input is their text, or why they refuse
//	approve [ID], deny [ID]    answers a request for approval; the input is the reason
//	answer [ID] [status=error] answers a call; the input is the output, or the error
//	pause ID                   has a running tool acknowledge its job, or ask the input as a question
//	correct ID                 approves a call with other arguments, which are the input
//	void ID [late]             publishes the input as an event that matches a call's void_on; a late one is not delivered
//	steer                      queues the input as a later prompt of the session
//	cancel                     cancels the run
//	after DURATION             moves the clock, and fires the timers that fall due
//	kill                       kills the workers, so that their messages are delivered again
//	redeliver                  delivers those messages again while their workers live on
//	ticket N                   delivers a ticket under max_running
//	lose-events                marks a gap in the log
//	request                    prints the request of the model call in flight
//	error                      prints the source and the whole message of the error that ended the run
//
// With pad=N, a command's input is followed by N more bytes, so that it fills a context window.
//
// The output has a numbered line for each event that is appended, and an arrow for each other
// decision that matters. Every run that ends must also be well formed, and pass [loop.Verify].
func TestScenarios(t *testing.T) {
	var runs []frozenRun
	datadriven.Walk(t, "testdata", func(t *testing.T, path string) {
		var sim *simulator
		// latest is each of the file's runs as far as it has got.
		var latest [][]events.Event
		datadriven.RunTest(t, path, func(t *testing.T, d *datadriven.TestData) string {
			if d.Cmd == "agent" {
				sim = newSimulator(t, d.Input)
				return "ok"
			}
			require.NotNil(t, sim, "%s: a scenario begins with agent", d.Pos)
			sim.t = t
			sim.out.Reset()
			sim.command(d)
			sim.runUntilBlocked()
			if d.Cmd == "prompt" {
				latest = append(latest, nil)
			}
			if len(latest) > 0 && !sim.state.HasGaps {
				latest[len(latest)-1] = sim.recording()
			}
			return cmp.Or(padding.ReplaceAllString(sim.out.String(), "xxx…"), "nothing happens")
		})
		for i, recording := range latest {
			runs = append(runs, frozenRun{Name: fmt.Sprint(filepath.Base(path), "#", i+1), Events: recording})
		}
	})
	if *freeze && !t.Failed() {
		writeFrozenRuns(t, runs)
	}
}

// padding matches what pad=N adds, which the output shortens.
var padding = regexp.MustCompile(`x{10,}…?`)

func (sim *simulator) command(d *datadriven.TestData) {
	var first, skill, finish, fault, retryAfter, tools string
	var caller events.Caller
	var tokens, delivery, pad int
	status := string(events.ToolOK)
	for key, value := range map[string]any{
		"skill": &skill, "finish": &finish, "fault": &fault, "retry-after": &retryAfter, "status": &status, "tokens": &tokens, "delivery": &delivery,
		"pad": &pad, "tools": &tools, "tenant": &caller.Tenant, "user": &caller.User,
	} {
		if d.HasArg(key) {
			d.ScanArgs(sim.t, key, value)
		}
	}
	input := d.Input + strings.Repeat("x", pad)
	if len(d.CmdArgs) > 0 && d.CmdArgs[0].Vals == nil {
		first = d.CmdArgs[0].Key
	}

	switch d.Cmd {
	case "prompt":
		sim.prompt(events.RunStarted{Input: input, PromptOptions: events.PromptOptions{Skill: skill, Tools: splitList(tools), Caller: caller}})
	case "model":
		response := parseResponse(input)
		response.Finish, response.Usage = events.Finish(finish), events.Usage{Input: tokens}
		sim.endModelCall(delivery, response, nil)
	case "model-fails":
		err := errors.New(input)
		if fault != "" {
			err = &providers.Error{Fault: providers.Fault(fault), Message: input, RetryAfter: sim.duration(cmp.Or(retryAfter, "0s"))}
		}
		sim.endModelCall(delivery, events.LLMResponse{Usage: events.Usage{Input: tokens}}, err)
	case "model-refuses":
		sim.endModelCall(delivery, events.LLMResponse{}, &providers.Error{Fault: providers.Rejected, Message: input, Repairable: true})
	case "model-streams":
		sim.streamed[sim.state.Last.Sequence.Number] += input
	case "result":
		sim.endCall(delivery, events.ToolResult{CallID: first, Status: events.ToolStatus(status), Output: input, Usage: events.Usage{Input: tokens}})
	case "hook":
		sim.endHooks(input, first == "refuse")
	case "approve", "deny":
		answer := events.ApprovalResolved{CallID: first, Approved: d.Cmd == "approve", By: "ada", Reason: input, Request: d.Pos}
		sim.signal(func(s *loop.State) loop.Decision { return loop.DecideApproval(s, answer, sim.now) })
	case "answer":
		given := events.AnswerGiven{CallID: first, Output: input, Request: d.Pos}
		if status == string(events.ToolError) {
			given.Output, given.Error = "", input
		}
		sim.signal(func(s *loop.State) loop.Decision { return loop.DecideAnswer(s, given, sim.agent.MaxToolOutput) })
	case "pause":
		sim.pauseCall(first, input)
	case "correct":
		answer := events.ApprovalResolved{CallID: first, Approved: true, By: "ada", Request: d.Pos, Correction: &events.Correction{Arguments: json.RawMessage(input)}}
		in := loop.Input{Now: sim.now, Agent: sim.agent, History: sim.history}
		sim.signal(func(s *loop.State) loop.Decision { return loop.DecideCorrection(s, in, answer) })
	case "void":
		sim.stale[first] = input
		if !d.HasArg("late") {
			sim.withdraw(first)
		}
	case "steer":
		sim.inbox = append(sim.inbox, events.RunSteered{Run: fmt.Sprint("r_", len(sim.inbox)), Input: input, PromptSeq: uint64(len(sim.inbox) + 1)})
	case "cancel":
		sim.signal(func(s *loop.State) loop.Decision { return loop.DecideCancel(s, events.CancelRequested{By: "ada"}) })
	case "after":
		sim.pass(sim.duration(first))
	case "kill", "redeliver":
		sim.redeliver(d.Cmd == "kill")
	case "ticket":
		var ticket uint64
		_, err := fmt.Sscan(first, &ticket)
		require.NoError(sim.t, err)
		sim.signal(func(s *loop.State) loop.Decision { return loop.DecideTicket(s, ticket) })
	case "lose-events":
		sim.append(events.LogDamaged{Reason: "an event is missing"})
		sim.signal(loop.DecideDamage)
	case "request":
		sim.printRequest(sim.modelCall(delivery).pending.(loop.CallModel).Request)
	case "error":
		failure := sim.log.Ended().Error
		sim.println(string(failure.Source)+":", failure.Message)
	default:
		d.Fatalf(sim.t, "unknown command %q", d.Cmd)
	}
}

func (sim *simulator) duration(written string) time.Duration {
	d, err := time.ParseDuration(written)
	require.NoError(sim.t, err)
	return d
}

// splitList returns nil for "", as for a prompt that has no such option.
func splitList(list string) []string {
	if list == "" {
		return nil
	}
	return strings.Split(list, "+")
}

func parseResponse(input string) events.LLMResponse {
	var response events.LLMResponse
	var text []string
	for line := range strings.SplitSeq(input, "\n") {
		if words := strings.SplitN(line, " ", 4); len(words) == 4 && words[0] == "call" {
			response.ToolCalls = append(response.ToolCalls, events.NewToolCall(words[1], words[2], words[3]))
		} else {
			text = append(text, line)
		}
	}
	response.Text = strings.Join(text, "\n")
	return response
}

// agentConfig is the input of the agent command. All of it may be left out.
type agentConfig struct {
	System string
	// Old pins the agent as version 0.1.0 did, with no coercion and no templates in its prompt.
	Old bool
	// BeforeCallers pins it as versions did whose templates had no caller.
	BeforeCallers bool `yaml:"before_callers"`
	// Models is by default only p/main. The others are its fallbacks, but with memory.model the last is that.
	Models []struct {
		Name     string
		Window   int
		RetryFor time.Duration `yaml:"retry_for"`
		// PerMinute is the provider's rate limit.
		PerMinute int `yaml:"per_minute"`
	}
	// Tools are added to sleep, todo and wait_for_event. One named agent__NAME is a sub-agent, and ask_user is the loop's.
	Tools []struct {
		Name                      string
		Idempotent, Async, Client bool
		// Parameters is a JSON Schema, as JSON in a string. By default any object will do.
		Parameters string
		Approve    []struct {
			When           string
			Timeout        time.Duration
			Self, Fallback bool
			VoidOn         events.VoidOn `yaml:"void_on"`
		}
		Bind map[string]string
		// Warning makes the tool guarded, and is what it says of every call.
		Warning string
	}
	// Denied is the tools that exist, and that the agent may not use.
	Denied []string
	Skills []struct {
		ID, Body string
		Tools    []string
		// Patterns are the phrases in a prompt that match the skill.
		Patterns []string
		// Hidden is its disable-model-invocation.
		Hidden bool
	}
	OutputSchema  string                             `yaml:"output_schema"`
	MaxSteps      int                                `yaml:"max_steps"`
	MaxRunning    int                                `yaml:"max_running"`
	MaxToolOutput int                                `yaml:"max_tool_output"`
	WaitOn        []string                           `yaml:"wait_on"`
	WaitFilters   []struct{ Subject, Filter string } `yaml:"wait_filters"`
	Budget        events.Budget
	Memory        events.Memory
	// Steer is when_busy: steer.
	Steer bool
	// Hooks may have answer and check.
	Hooks []string
	// Instructions is the workspace's AGENTS.md.
	Instructions string
}

func newSimulator(t *testing.T, input string) *simulator {
	config := agentConfig{MaxSteps: 100, MaxToolOutput: 1000, Memory: events.Memory{Strategy: events.Summarize, Threshold: 0.8, KeepMessages: 5}}
	if input != "" {
		decoder := yaml.NewDecoder(strings.NewReader(input))
		decoder.KnownFields(true)
		require.NoError(t, decoder.Decode(&config))
	}
	sim := &simulator{
		now: epoch, history: &events.View{}, instructions: config.Instructions, hooks: config.Hooks,
		warnings: map[string]string{}, stale: map[string]string{}, nextFree: map[string]time.Time{},
	}
	spec := events.AgentSpec{
		Name: "main", System: config.System, Tools: loop.ToolSpecs(), Denied: config.Denied, WaitOn: config.WaitOn,
		MaxSteps: config.MaxSteps, MaxRunning: config.MaxRunning, MaxToolOutput: config.MaxToolOutput, MaxLoadBytes: 1000,
		Budget: config.Budget, Memory: config.Memory, CoerceArguments: !config.Old, PromptTemplates: !config.Old,
		CallerInPrompt: !config.Old && !config.BeforeCallers, Steer: config.Steer,
	}
	for _, entry := range config.WaitFilters {
		spec.WaitFilters = append(spec.WaitFilters, events.WaitOn(entry))
	}
	if config.OutputSchema != "" {
		spec.OutputSchema = json.RawMessage(config.OutputSchema)
	}
	for _, m := range config.Models {
		provider, id, _ := strings.Cut(m.Name, "/")
		spec.Models = append(spec.Models, events.ModelSpec{
			Provider: provider, ID: id, ContextWindow: cmp.Or(m.Window, 100_000), RetryFor: cmp.Or(m.RetryFor, time.Minute), RequestsPerMinute: m.PerMinute,
		})
	}
	if config.Memory.Model != "" {
		last := len(spec.Models) - 1
		spec.Models, spec.MemoryModel = spec.Models[:last], &spec.Models[last]
	}
	if spec.Models == nil {
		spec.Models = []events.ModelSpec{{Provider: "p", ID: "main", ContextWindow: 100_000, RetryFor: time.Minute}}
	}
	for _, tool := range config.Tools {
		if name, ok := strings.CutPrefix(tool.Name, events.SubagentPrefix); ok {
			spec.Tools = append(spec.Tools, loop.SubagentSpec(name, ""))
			continue
		}
		if tool.Name == loop.AskUser {
			spec.Tools = append(spec.Tools, loop.AskUserSpec())
			continue
		}
		var rules []events.Approval
		for _, rule := range tool.Approve {
			rules = append(rules, events.Approval{Tool: tool.Name, When: rule.When, Timeout: rule.Timeout, Self: rule.Self, Fallback: rule.Fallback, VoidOn: rule.VoidOn})
		}
		sim.warnings[tool.Name] = tool.Warning
		spec.Tools = append(spec.Tools, events.ToolSpec{
			Name: tool.Name, Idempotent: tool.Idempotent, Async: tool.Async, Client: tool.Client, Approve: rules, Bind: tool.Bind, Guarded: tool.Warning != "",
			Parameters: json.RawMessage(cmp.Or(tool.Parameters, `{"type":"object"}`)),
		})
	}
	spec.Tools = slices.DeleteFunc(spec.Tools, func(tool events.ToolSpec) bool { return tool.Needs == events.NeedsWaitOn && spec.WaitOn == nil })

	registry := skills.NewRegistry(skills.RegistryOptions{})
	for _, s := range config.Skills {
		skill := skills.Skill{ID: s.ID, Description: "About " + s.ID + ".", Body: s.Body, Tools: s.Tools, DisableModelInvocation: s.Hidden}
		if s.Patterns != nil {
			skill.Trigger = skills.Trigger{Type: skills.TriggerIntent, Patterns: s.Patterns}
		}
		require.NoError(t, registry.Add(skill))
	}
	sim.skills = registry.Snapshot()

	hash, err := loop.HashSpec(spec)
	require.NoError(t, err)
	sim.agent, err = loop.Compile(hash, spec)
	require.NoError(t, err)
	return sim
}
