//go:build unix

package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/term"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/keeltest"
)

const (
	chatConfig = `
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
agents:
  default: &agent
    model: main/m
    permissions: {tools: {allow: ["*"]}, subagents: {allow: [helper]}, mcps: {allow: ["*"]}}
    approve: [{tool: exists, timeout: 2s}]
  helper: *agent
`
	question = "[a]lways: "
	ctrlC    = "\x03"
	ctrlD    = "\x04"
)

// callsFromPrompt calls the tools that a prompt lists, as in `ls {} && cwd {}`, and repeats their results.
func callsFromPrompt(req keeltest.Request, reply *keeltest.Reply) {
	var calls []string
	for call := range strings.SplitSeq(req.Prompt(), " && ") {
		if name, arguments, _ := strings.Cut(call, " "); strings.HasPrefix(arguments, "{") {
			calls = append(calls, name, arguments)
		}
	}
	switch {
	case req.Results() != nil:
		reply.Say("Results: ", strings.Join(req.Results(), " | "))
	case calls != nil:
		reply.Call(calls...)
	case req.Prompt() == "long":
		reply.Text("Once upon")
		<-reply.Done()
	default:
		reply.Say(fmt.Sprintf("Heard %q.", req.Prompt()))
	}
}

func writes(path string) string {
	return fmt.Sprintf(`write_file {"path":%q,"content":"text\n"}`, path)
}

func delegates(task string) string {
	quoted, _ := json.Marshal(task) // It escapes &, so that only the helper splits the task.
	return `agent__helper {"task":` + string(quoted) + `}`
}

// terminal is a command on a pseudo-terminal.
type terminal struct {
	*process
	r        *rig
	keyboard *os.File
	mode     *term.State // As it was before the command.
	seen     int         // How much of the output has been expected.
}

func (r *rig) onTerminal(name string, args ...string) *terminal {
	return r.onTerminalWith([]string{"NO_COLOR=1"}, name, args...)
}

func (r *rig) onTerminalWith(env []string, name string, args ...string) *terminal {
	keyboard, tty, err := pty.Open()
	require.NoError(r.t, err)
	r.t.Cleanup(func() { tty.Close(); keyboard.Close() })
	mode, err := term.GetState(int(keyboard.Fd()))
	require.NoError(r.t, err)
	cmd := r.command(name, args...)
	cmd.Env = append(cmd.Env, env...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = tty, tty, tty
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	p := r.startCommand(cmd)
	go func() { _, _ = io.Copy(&p.stdout, keyboard) }()
	return &terminal{process: p, r: r, keyboard: keyboard, mode: mode}
}

func (t *terminal) press(keys string) {
	_, err := t.keyboard.WriteString(keys)
	require.NoError(t.r.t, err)
}

// expect waits for text after what was last expected, and returns all up to its end.
func (t *terminal) expect(text string) (shown string) {
	t.r.t.Helper()
	keeltest.Eventually(t.r.t, fmt.Sprintf("%q on the terminal", text), func() (found bool) {
		shown, _, found = strings.Cut(t.stdout.String()[t.seen:], text)
		return found
	})
	t.seen += len(shown + text)
	return strings.ReplaceAll(shown+text, "\r\n", "\n")
}

// say waits for the chat's prompt, and enters a line.
func (t *terminal) say(line string) {
	t.r.t.Helper()
	t.expect("\n> ")
	t.press(line + "\r")
}

// answer waits for a question, and returns what was shown with it.
func (t *terminal) answer(line string) string {
	t.r.t.Helper()
	shown := t.expect(question)
	t.press(line + "\r")
	return shown
}

func (t *terminal) exitsCleanly() {
	t.r.t.Helper()
	assert.Zero(t.r.t, t.r.exitCode(t.process))
	mode, err := term.GetState(int(t.keyboard.Fd()))
	require.NoError(t.r.t, err)
	assert.Equal(t.r.t, t.mode, mode, "the terminal is as it was")
}

func TestChatStreamsAndOutlivesCtrlC(t *testing.T) {
	r := newRig(t, chatConfig, callsFromPrompt)
	chat := r.onTerminal("runtime", "--chat")
	chat.say("long")
	chat.expect("Once upon")
	chat.press(ctrlC)
	assert.NotContains(t, chat.expect("cancelled in"), "\x1b", "nothing is erased")

	chat.expect("\n> ")
	chat.press("never sent" + ctrlC + "hllo\x01\x1b[Ce\r")
	chat.expect(`Heard "hello".`)
	chat.say("\x1b[A again")
	chat.expect(`Heard "hello again".`)
	chat.say("see \x1b[200~one\r\ttwo\r\x1b[201~ and\\\rmore")
	chat.expect(`Heard "see one\n\ttwo\n and\nmore".`)
	assert.Equal(t, "long", r.model.Requests()[3].Messages[0].Text, "it is one session")

	chat.expect("\n> ")
	chat.press(ctrlD)
	chat.expect("--session chat-")
	chat.exitsCleanly()
}

func TestChatAsksWithWhatWillRun(t *testing.T) {
	r := newRig(t, chatConfig, callsFromPrompt)
	r.write("a.txt", "one\ntwo\n")
	chat := r.onTerminal("runtime", "--chat")
	chat.say(`edit {"path":"a.txt","old_text":"one\ntwo","new_text":"one\n2"}`)
	assert.Contains(t, chat.answer("a bit shorter, please"), "├ a.txt\n│  one\n│ -two\n│ +2\n└ Allow edit?")
	assert.Contains(t, chat.answer("y"), "is no answer")
	chat.expect("completed in")
	assert.Equal(t, "one\n2\n", r.contentOf("a.txt"))

	chat.say(writes("a.txt") + " && " + writes("b.txt"))
	assert.Contains(t, chat.answer("n keep that one"), "│ -one\n│ -2\n│ +text\n")
	assert.Contains(t, chat.answer("always"), "b.txt (a new file of 5 bytes)\n│ +text\n")
	chat.expect("The reason: keep that one | Wrote")
	chat.say(writes("c.txt"))
	assert.NotContains(t, chat.expect("completed in"), question)
	assert.Equal(t, "one\n2\ntext\ntext\n", r.contentOf("a.txt")+r.contentOf("b.txt")+r.contentOf("c.txt"))

	chat.say(`todo {"items":[{"text":"look","status":"completed"},{"text":"leap","status":"in_progress"}]}`)
	chat.expect("[x] look\r\n[>] leap")
	chat.say(`rm {"path":"a.txt"}`)
	assert.Contains(t, chat.expect(question), `"path": "a.txt"`, "always was for one tool")
	chat.press(ctrlC)
	chat.expect("cancelled in")
	chat.say("/exit")
	chat.exitsCleanly()
	assert.FileExists(t, filepath.Join(r.dir, "a.txt"))
}

func TestChatAsksForSubagentsAndAfterAKill(t *testing.T) {
	r := newRig(t, chatConfig, callsFromPrompt)
	chat := r.onTerminal("runtime", "--chat", "--session", "s")
	chat.say(delegates(delegates(writes("a.txt") + " && " + writes("b.txt"))))
	assert.Contains(t, chat.answer("n"), "the sub-agent helper asks to run write_file\n├ a.txt")
	chat.expect(question)
	chat.kill()

	chat = r.onTerminal("runtime", "--chat", "--session", "s")
	assert.Regexp(t, "write_file\n├ b.txt.*\n.*\n└", chat.answer("y"))
	chat.expect("completed in")
	assert.NoFileExists(t, filepath.Join(r.dir, "a.txt"))
	assert.Equal(t, "text\n", r.contentOf("b.txt"))

	chat.say(writes("c.txt"))
	chat.expect(question)
	chat.signal(syscall.SIGTERM)
	chat.exitsCleanly()
}

func TestChatDropsStaleKeysAndStaleQuestions(t *testing.T) {
	typed := make(chan struct{})
	r := newRig(t, chatConfig, func(req keeltest.Request, reply *keeltest.Reply) {
		reply.Text("Wait. ")
		select {
		case <-typed:
			callsFromPrompt(req, reply)
		case <-reply.Done():
		}
	})
	r.serve()
	chat, ask := r.onTerminal("kctl", "chat"), r.onTerminal("kctl", "ask", writes("b.txt"))
	chat.say(writes("a.txt"))
	for _, early := range []*terminal{chat, ask} {
		early.expect("Wait.")
		early.press("y\ry")
	}
	ask.expect("y\r\ny") // The terminal's echo shows that the keys have arrived.
	close(typed)
	ask.answer("no")
	ask.expect("not approved")
	ask.exitsCleanly()

	chat.expect(question)
	waiting, err := keeltest.Items(r.client.Approvals(r.ctx, keel.ApprovalFilter{}))
	require.NoError(t, err)
	require.Len(t, waiting, 1)
	require.NoError(t, r.client.Deny(r.ctx, waiting[0].Run, keel.Verdict{By: "ana"}))
	chat.expect("denied by ana")

	chat.say(`exists {"path":"a.txt"}`)
	chat.expect("nobody answered before it expired")
	chat.say("hello")
	chat.expect(`Heard "hello".`)
	assert.Empty(t, r.contentOf("a.txt")+r.contentOf("b.txt"))
}

func TestChatShowsNoControlCharacterRaw(t *testing.T) {
	const hostile = "\x1b]0;title\x07\x1b[2J\u009b\x7f\u202e"
	r := newRig(t, chatConfig, func(req keeltest.Request, reply *keeltest.Reply) {
		reply.Text(hostile)
		if req.Results() != nil {
			reply.Say(req.Results()...)
		} else {
			reply.Call("read_file", `{"path":"a.txt"}`, "exec", `{"command":"rm x\r\u001b[2Jls`+strings.Repeat(`\n`, 100)+`true"}`)
		}
	})
	r.write("a.txt", "some text "+hostile+" and more text")
	for _, format := range []string{"--json=false", "--json"} {
		chat := r.onTerminal("runtime", "--chat", format)
		chat.say("go")
		shown := chat.answer("n")
		assert.Contains(t, shown, "│ rm x⟨CR⟩⟨U+001B⟩[2Jls\n│ ⟨99 blank lines⟩\n│ true\n")
		assert.NotRegexp(t, "\x1b]|\x07|\x1b\\[2J|\u009b|\x7f|\u202e", shown+chat.expect("completed"))
		chat.say("/exit")
		chat.exitsCleanly()
	}
}

func TestChatTakesAScript(t *testing.T) {
	r := newRig(t, chatConfig, callsFromPrompt)
	chat := func(code int, lines ...string) (stdout, stderr string) {
		cmd := r.command("runtime", "--chat", "--session", "s")
		cmd.Stdin = strings.NewReader(strings.Join(lines, "\n"))
		p := r.startCommand(cmd)
		require.Equal(t, code, r.exitCode(p))
		return p.stdout.String(), p.stderr.String()
	}
	answers, progress := chat(0, "hello", "", writes("a.txt"), "y", "bye")
	assert.Equal(t, "Heard \"hello\".\nResults: Wrote 5 bytes to a.txt.\nHeard \"bye\".\n", answers)
	assert.NotContains(t, progress, "\x1b")

	_, progress = chat(1, writes("b.txt"))
	assert.Contains(t, progress, "still waits for approval")
	_, progress = chat(1, "what?", "y")
	assert.Contains(t, progress, "is no answer")
	answers, _ = chat(0, "n too late")
	assert.Contains(t, answers, "too late")
}

func TestChatEditsByWhatIsSeen(t *testing.T) {
	const left, backspace, up = "\x1b[D", "\x7f", "\x1b[A"
	r := newRig(t, chatConfig, callsFromPrompt)
	chat := r.onTerminal("runtime", "--chat")
	chat.expect("\n> ")
	chat.press("你好界" + left)
	chat.expect("你好界\r\x1b[6C") // The cursor is after the prompt and two characters of two columns.
	chat.press("世\x05👨‍👩‍👧" + backspace + "\r")
	chat.expect(`Heard "你好世界".`)

	chat.say("\x1b[200~one\rtwo\x1b[201~" + up + "!\x1b\rmore")
	chat.expect(`Heard "one!\nmore\ntwo".`)

	long := strings.Repeat("长", 5000)
	chat.say(long)
	chat.expect(`Heard "` + long + `".`)

	chat.expect("\n> ")
	chat.press(strings.Repeat("字", 30))
	chat.expect(strings.Repeat("字", 30))
	require.NoError(t, pty.Setsize(chat.keyboard, &pty.Winsize{Rows: 24, Cols: 43}))
	chat.expect(strings.Repeat("字", 20) + "\r\n  " + strings.Repeat("字", 10))
}

func TestChatRendersMarkdownAsItStreams(t *testing.T) {
	seen := make(chan struct{})
	r := newRig(t, chatConfig, func(_ keeltest.Request, reply *keeltest.Reply) {
		reply.Text("# Title\n\n- **first**")
		select {
		case <-seen:
			reply.Say("\n- second \x1b[8m &#27;[8m")
		case <-reply.Done():
		}
	})
	chat := r.onTerminalWith([]string{"NO_COLOR=", "TERM=xterm"}, "runtime", "--chat")
	chat.expect("> ")
	chat.press("go\r")
	assert.NotContains(t, chat.expect("\x1b[1mfirst"), "# Title")
	close(seen)
	assert.NotContains(t, chat.expect("completed in"), "\x1b[8m")
}
