//go:build unix

package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestTheMainJobNeedsNoConfigAndNoKey(t *testing.T) {
	r := newRig(t, "", echo)
	r.write("notes.txt", "buy milk")
	answer, progress := r.do(0, "runtime", "--prompt", "What files are here?")
	assert.Regexp(t, "(?s)notes.txt.*offline scripted model.*ANTHROPIC_API_KEY", answer)
	assert.Regexp(t, `(?s)→ ls .*← ls ok: notes.txt\ncompleted in .*: 2 steps, \d+ tokens in`, progress)

	lines, _ := r.do(0, "runtime", "--json", "--session", "s", "--prompt", "Read notes.txt")
	assert.Equal(t, "buy milk", keeltest.All[events.ToolResult](parseEvents(t, lines))[0].Output)
	_, progress = r.do(1, "runtime", "--prompt", "")
	assert.Contains(t, progress, "the prompt is empty")
}

func TestKctl(t *testing.T) {
	r := newRig(t, config, func(req keeltest.Request, reply *keeltest.Reply) {
		switch req.Prompt() {
		case "long":
			reply.Text("Once upon")
			<-reply.Done()
		case "list":
			callThenReport("ls")(req, reply)
		default:
			echo(req, reply)
		}
	})
	r.write("a\x1b[2J.txt", "")
	_, complaint := r.do(1, "kctl", "runs")
	assert.Contains(t, complaint, `Start one with "runtime"`)
	assert.Regexp(t, `(?s)nats +nats://`+r.url+`.*agent default.*model +main/m.*tools .*look, ls`, r.serve().stdout.String())

	run, _ := r.do(0, "kctl", "ask", "--detach", "--session", "\x1b[31m", "list")
	run = strings.TrimSpace(run)
	watched, _ := r.do(0, "kctl", "watch", run)
	story, _ := r.do(0, "kctl", "replay", run)
	assert.Equal(t, watched, story)
	assert.Regexp(t, `(?s)prompt\s+│ list.*step 1: main/m.*100 tokens in, 10 out.*→ ls \{\}.*← ls: ok in .*step 2.*s  completed in .*200 tokens in`, story)
	lines, _ := r.do(0, "kctl", "replay", "--json", run)
	recording, err := r.client.Record(r.ctx, run)
	require.NoError(t, err)
	assert.Equal(t, keeltest.Log(recording), parseEvents(t, lines))

	all := r.spawn("kctl", "watch")
	keeltest.Eventually(t, "watch to show a run", func() bool {
		r.collect(r.prompt("\x1b]0;title\x07"))
		return strings.Contains(all.stdout.String(), "run.ended")
	})
	table, _ := r.do(0, "kctl", "runs")
	assert.NotContains(t, story+table+all.stdout.String(), "\x1b")

	asking := r.spawn("kctl", "ask", "long")
	r.await(&asking.stdout, "Once upon")
	asking.signal(syscall.SIGINT)
	assert.Equal(t, 1, r.exitCode(asking))
	assert.Contains(t, asking.stderr.String(), "cancelled in")

	long := r.prompt("long")
	r.do(0, "kctl", "replay", long)
	r.do(0, "kctl", "cancel", "--reason", "enough", long)
	story, _ = r.do(1, "kctl", "watch", long)
	assert.Regexp(t, "cancel requested.*: enough", story)
	line, _ := r.do(0, "kctl", "runs", "--json", "--status", "cancelled", "--since", "1h", "--limit", "1")
	var listed keel.Run
	require.NoError(t, json.Unmarshal([]byte(line), &listed))
	assert.Equal(t, long, listed.ID)

	answer, _ := r.do(0, "kctl", "llm", "hello", "there")
	assert.Equal(t, "hello there\n", answer)
	_, complaint = r.do(1, "kctl", "ask", "--agent", "nobody", "hi")
	assert.Contains(t, complaint, `unknown agent "nobody"`)
	for _, command := range []string{"replay", "watch", "cancel"} {
		_, complaint = r.do(1, "kctl", command, "r_nope")
		assert.Contains(t, complaint, "no such run")
	}
	for _, wrong := range []string{"ask", "replay", "rnus", "runs --nope", "runs --status done", "runs --since soon", "help rnus"} {
		r.do(2, "kctl", strings.Fields(wrong)...)
	}
	_, usage := r.do(2, "kctl", "session", "snapshot", "ann")
	assert.Contains(t, usage, "expected kctl session snapshot SESSION NAME, and got 1 argument")
}

func TestStartUpErrorsNameTheFix(t *testing.T) {
	r := newRig(t, "", echo)
	probes := fmt.Sprint("127.0.0.1:", keeltest.FreePort(t))
	r.write(".env", "KEEL_DATA=from-env\nKEEL_SYNC=1s")
	assert.Contains(t, r.serve("--http", probes).stdout.String(), "from-env, flushed every 1s")
	resp, err := http.Get("http://" + probes + "/readyz")
	require.NoError(t, err)
	defer resp.Body.Close()
	assert.Equal(t, http.StatusOK, resp.StatusCode)

	r.write("bad.yaml", "agents:\n  a:\n    modl: x\n")
	for args, want := range map[string]string{
		"--prompt hi":                           "--data",
		"--data other":                          "--listen",
		"--config bad.yaml":                     `bad.yaml:3: agents.a: unknown key "modl"; did you mean "model"?`,
		"--config no.yaml":                      "no.yaml",
		"--nats " + r.url + " --http " + probes: "--http",
		fmt.Sprint("--prompt hi --nats 127.0.0.1:", keeltest.FreePort(t)): "--nats",
	} {
		_, complaint := r.do(1, "runtime", strings.Fields(args)...)
		assert.Contains(t, complaint, want)
	}
	for _, wrong := range []string{"--sync often", "--roles agent", "--replicas 3", "extra"} {
		r.do(2, "runtime", strings.Fields(wrong)...)
	}
}

func TestAToolRoundAgainstLlamaCpp(t *testing.T) {
	url := os.Getenv("KEEL_TEST_LLAMA")
	if url == "" {
		t.Skip("needs a llama.cpp server in KEEL_TEST_LLAMA; .ci/run starts one")
	}
	r := newRig(t, strings.ReplaceAll(`
providers:
  chat: {type: openai-chat, base_url: $URL/v1, api_key: test-key}
  responses: {type: openai, base_url: $URL/v1, api_key: test-key}
  messages: {type: anthropic, base_url: $URL, api_key: test-key}
models:
  chat: {provider: chat, id: tiny}
  responses: {provider: responses, id: tiny}
  messages: {provider: messages, id: tiny, max_output_tokens: 500}
agents:
  default:
    model: chat
    permissions: {tools: {allow: [get_weather]}}
tools:
  get_weather: {subject: weather, parameters: {type: object, properties: {city: {type: string}}, required: [city]}}
`, "$URL", url), echo)
	r.serve()
	r.service("weather", func(msg *nats.Msg) string { return "sunny at " + string(msg.Data) })

	// One session, so each protocol is also sent what the others wrote.
	for _, model := range []string{"chat", "responses", "messages", "chat"} {
		lines, _ := r.do(0, "kctl", "ask", "--json", "--session", "s", "--model", model, "Weather?")
		log := parseEvents(t, lines)
		assert.Equal(t, `sunny at {"city":"Paris"}`, keeltest.All[events.ToolResult](log)[0].Output, model)
		assert.Equal(t, "It is sunny in Paris.", log.Ended().Output, model)
		assert.NotEmpty(t, keeltest.All[events.LLMChunk](log), model)
		assert.Positive(t, log.Ended().Usage.Input, model)
	}
}

func TestKctlSendsAnAttachmentWithNoCaption(t *testing.T) {
	r := newRig(t, config, echo)
	r.serve()
	r.write("notes.txt", "buy milk")
	answer, _ := r.do(0, "kctl", "ask", "--attach", "notes.txt")
	assert.Equal(t, "<attachment name=\"notes.txt\">\nbuy milk\n</attachment>\n", answer)
	r.do(2, "kctl", "ask")
}

// controls has one of each kind of character that a terminal obeys, and JSON lets through.
const controls = "\x7f\u0085\u009b\u061c\u200e\u200f\u2028\u202e\u2066"

const payConfig = `
providers:
  main: {type: openai-chat, base_url: "$MODEL"}
tools:
  pay: {description: Pays., subject: shop.pay, parameters: {type: object}}
agents:
  default:
    model: main/m
    permissions: {tools: {allow: [pay]}}
    approve: [pay]
`

func TestNoOutputHasControlCharacters(t *testing.T) {
	r := newRig(t, payConfig, callsFromPrompt)
	r.serve()
	r.service("shop.pay", func(*nats.Msg) string { return "paid \x1b" + controls })
	kctl := func(code int, args ...string) string {
		stdout, stderr := r.do(code, "kctl", args...)
		assert.False(t, strings.ContainsAny(stdout+stderr, "\x1b"+controls), "kctl %q printed %q", args, stdout+stderr)
		return stdout
	}
	both := func(args ...string) { kctl(0, args...); kctl(0, append(args, "--json")...) }

	session, prompt := "s"+controls, `pay {"to":"`+controls+`"}`
	run := strings.TrimSpace(kctl(0, "ask", "--detach", "--session", session, prompt))
	keeltest.Eventually(t, "the approval", func() bool { return kctl(0, "approvals", "--json") != "" })
	both("approvals")
	both("approvals", "--full")
	kctl(0, "approve", run, "--by", controls, "--reason", controls)
	both("watch", run)
	both("runs")
	both("replay", run, "--step", "2", "--request")
	both("session", "list")
	both("session", "show", session)
	both("emit", "shop.\u202e", "{}")
	kctl(1, "session", "show", "no"+controls)
	kctl(2, "runs", "--no"+controls)

	for name, flags := range map[string][]string{"indented": nil, "compact": {"--json"}} {
		export := kctl(0, append([]string{"session", "export", session}, flags...)...)
		assert.Equal(t, prompt, gjson.Get(export, "messages.0.text").Str)
		r.write("export.json", export)
		kctl(0, "session", "import", "export.json", "--as", name)
		assert.JSONEq(t, gjson.Get(export, "messages").Raw, gjson.Get(kctl(0, "session", "export", name), "messages").Raw)
	}

	saved := kctl(0, "replay", run, "--json")
	r.write("run.jsonl", saved)
	both("test", "run.jsonl")
	recording, err := keel.ReadRecording(strings.NewReader(saved))
	require.NoError(t, err)
	assert.NoError(t, recording.Verify())
}
