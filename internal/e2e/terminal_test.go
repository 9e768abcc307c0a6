//go:build unix

package e2e

import (
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/keeltest"
)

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
	r := newRig(t, payConfig, obey)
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
