//go:build unix

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/keeltest"
)

const twoModels = `
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
models:
  big: {provider: main, price: {input: 1000, output: 1000}}
  small: {provider: main}
agents:
  default: {model: big, workspace: ., permissions: {tools: {allow: ["*"]}}}
`

// describesRequest answers with the model that was asked, and how many messages it was sent.
func describesRequest(req keeltest.Request, reply *keeltest.Reply) {
	if strings.Contains(req.Prompt(), "{") {
		callsFromPrompt(req, reply)
		return
	}
	reply.Say(fmt.Sprintf("%s got %d.", req.Model, len(req.Messages)))
}

// script pipes lines to a command.
func (r *rig) script(code int, lines string, name string, args ...string) (stdout, stderr string) {
	r.t.Helper()
	cmd := r.command(name, args...)
	cmd.Stdin = strings.NewReader(lines)
	p := r.startCommand(cmd)
	require.Equal(r.t, code, r.exitCode(p))
	return p.stdout.String(), p.stderr.String()
}

// ask enters a line, and waits for what should follow.
func (t *terminal) ask(line, expected string) {
	t.r.t.Helper()
	t.say(line)
	t.expect(expected)
}

func TestChatCommands(t *testing.T) {
	r := newRig(t, twoModels, describesRequest)
	chat := r.onTerminal("runtime", "--chat")
	chat.ask("/help", "/compact")
	chat.ask("/compact", "nothing to compact")
	chat.ask("/model", "The model is big.")
	chat.ask("one", "big got 1.")
	chat.ask("/model smal", `did you mean "small"?`)
	chat.ask("/model nobody/m", `"nobody"`)
	chat.ask("/modl small", `did you mean "/model"?`)
	chat.ask("/model small", "now small")
	chat.ask("/etc is full", "small got 3.")
	chat.ask("/model main/unnamed", "now main/unnamed")
	chat.ask("/compact", "is compacted")
	chat.ask("three", "unnamed got 1.")
	assert.Contains(t, strings.Join(r.model.Requests()[3].System, "\n"), "no longer shown")
	chat.say("/cost")
	assert.Regexp(t, `has had 4 runs: \d+ tokens in.*\$\d`, chat.expect("The cost of 3 runs is not known"))
	chat.ask("/new", "a new conversation")
	chat.ask("/cost", "has had 0 runs")
	chat.ask("four", "unnamed got 1.")
	chat.say("/exit")
	chat.exitsCleanly()

	r.serve()
	answers, _ := r.script(0, "one\n/model big\ntwo\n/compact\nthree\n", "kctl", "chat", "--model", "small")
	assert.Equal(t, "small got 1.\nbig got 3.\nbig got 1.\n", answers)
	_, said := r.script(1, "/model main/unnamed\nnever sent\n", "kctl", "chat")
	assert.Contains(t, said, "does not name the model")
}

func TestChatFlags(t *testing.T) {
	r := newRig(t, twoModels, describesRequest)
	require.NoError(t, os.Mkdir(filepath.Join(r.dir, "sub"), 0o700))
	r.write("sub/a.txt", "inside")
	answers, said := r.script(0, "one\n", "runtime", "--chat", "--continue", "--model", "main/other")
	assert.Equal(t, "other got 1.\n", answers)
	assert.Contains(t, said, "no conversation to continue")
	answers, _ = r.script(0, `read_file {"path":"a.txt"}`, "runtime", "--chat", "--workspace", "sub")
	assert.Contains(t, answers, "inside")

	r.write(".env", "KEEL_CONTINUE=true\nKEEL_MODEL=small\n")
	answers, _ = r.script(0, "two\n", "runtime", "--chat")
	assert.Equal(t, "small got 3.\n", answers, "the latest of this folder, and not of sub")
	answers, _ = r.do(0, "runtime", "--prompt", "hi")
	assert.Equal(t, "small got 1.\n", answers)
	for _, args := range [][]string{
		{"--model", "small"}, {"--prompt", "hi", "--continue"}, {"--chat", "--continue", "--session", "s"},
		{"--chat", "--workspace", "missing"}, {"--chat", "--model", "smal"},
	} {
		r.do(2, "runtime", args...)
	}

	r.serve() // It ignores the variables.
	answers, said = r.script(0, "three\n", "runtime", "--chat")
	assert.Equal(t, "small got 5.\n", answers)
	assert.Contains(t, said, "The runtime at nats://")
}

func TestChatsShareAFolder(t *testing.T) {
	r := newRig(t, twoModels, describesRequest)
	first := r.onTerminal("runtime", "--chat", "--session", "first")
	first.ask("one", "big got 1.")
	second := r.onTerminal("runtime", "--chat", "--model", "small")
	second.ask("one", "small got 1.")
	_, said := r.script(1, "", "runtime", "--chat", "--session", "first")
	assert.Contains(t, said, "leave that chat first")
	first.kill()
	second.ask("two", "small got 3.")

	server := r.serve()
	second.say(`read_file {"path":".keel/token"}`)
	assert.NotContains(t, second.expect("completed in"), strings.TrimSpace(r.contentOf(".keel/token")), "the main store is protected too")
	second.say("/exit")
	second.exitsCleanly()

	beside := r.onTerminal("runtime", "--chat", "--continue")
	beside.ask("four", "big got 9.")
	r.stop(server)
	beside.ask("five", "big got 11.")
}
