package host_test

import (
	"regexp"
	"slices"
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

func toolsByAgent(h *host.Host) map[string][]string {
	all := map[string][]string{}
	for _, spec := range h.Specs() {
		all[spec.Name] = nil
		for _, tool := range spec.Tools {
			all[spec.Name] = append(all[spec.Name], tool.Name)
		}
	}
	return all
}

func TestTheDefaultAgentHasAPromptAndAnExplorer(t *testing.T) {
	r := newRig(t, echo)
	h := r.startWith("", host.Options{})
	has := toolsByAgent(h)
	assert.Equal(t, []string{"cwd", "exists", "find_text", "glob", "ls", "read_file"}, has["explore"])
	named := regexp.MustCompile(`\b(\w+_\w+|glob|edit|exec|todo)\b`)
	for _, spec := range h.Specs() {
		mentioned := named.FindAllString(spec.System, -1)
		assert.NotEmpty(t, mentioned)
		assert.Subset(t, has[spec.Name], mentioned, "%s's prompt names only tools that it has", spec.Name)
	}
	r.write("notes.txt", "buy milk")
	assert.Contains(t, r.say("", `agent__explore {"task": "What is in notes.txt?"}`).Output, "buy milk")

	require.NoError(t, h.Agents().Add(agents.Agent{Name: "explore", Permissions: agents.Permissions{Tools: agents.Rule{Allow: []string{"exec"}}}}))
	assert.Equal(t, []string{"exec"}, toolsByAgent(h)["explore"], "a user's own wins")
	require.NoError(t, h.Agents().Remove("explore"))
	assert.Equal(t, has, toolsByAgent(h))
}

const exploringAgents = `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
agents:
  all: {model: main/other, permissions: {subagents: {allow: ["*"]}}}
  boss: {model: main/other, permissions: {subagents: {allow: [explore]}}}
  default: {model: main/other}
  tenant:
    model: main/own
    workspace: work/{{ session }}
    permissions: {tools: {allow: [read_file]}, subagents: {allow: [explore]}}
    approve: [read_file]
`

func TestThePresetHasNoMoreThanItsCaller(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if slices.Contains(req.Tools, "agent__explore") {
			calling("agent__explore", `{"task":"look"}`)(req, reply)
			return
		}
		calling("read_file", `{"path":"a.txt"}`, "find_text", `{"text":"private"}`, "write_file", `{"path":"b","content":""}`, "ls", "{}")(req, reply)
	})
	h := r.startWith(exploringAgents, host.Options{Tools: []tools.Tool{constantTool("ls", "it may write", tools.Idempotent())}})
	assert.NotContains(t, toolsByAgent(h)["all"], "agent__explore", "a pattern does not opt in")
	r.write("work/ann/a.txt", "Ann's")
	r.write("work/bob/a.txt", "Bob's private notes")

	ref, err := r.client.Prompt(r.ctx, "tenant", keel.Prompt{Session: "ann", Text: "go"})
	require.NoError(t, err)
	assert.Equal(t, "read_file", r.answer(true).Name)
	child := r.collect(keeltest.All[events.ToolCall](r.collect(ref.Run))[0].ChildRun)
	assert.Equal(t, map[string]events.ToolStatus{
		"read_file": events.ToolOK, "find_text": events.ToolOK, "write_file": events.ToolDenied, "ls": events.ToolDenied,
	}, statuses(child))
	assert.Contains(t, child.Ended().Output, "Ann's")
	assert.NotContains(t, child.Ended().Output, "Bob's")
	for _, req := range r.model.Requests() {
		assert.Equal(t, "own", req.Model)
	}
}
