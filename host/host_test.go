package host_test

import (
	"encoding/json"
	"log/slog"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/micro"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestConfigMistakesNameTheirLine(t *testing.T) {
	r := newRig(t, echo)
	const provider = "providers:\n  main: {type: openai-chat, base_url: $MODEL}\n"
	for config, want := range map[string]string{
		"providers:\n  a:\n    type: opnai":                                        `:3: providers.a.type: unknown provider type "opnai"; did you mean "openai"?`,
		"providers:\n  a:\n    type: openai\n    base_url: localhost:1":            ":4: providers.a.base_url: expected a URL",
		provider + "agents:\n  a:\n    model: mian/x":                              `:5: agents.a.model: the provider "mian" is not under providers; did you mean "main"?`,
		provider + "agents:\n  a:\n    model: fast":                                `:5: agents.a.model: unknown model "fast"`,
		provider + "agents:\n  a:\n    system: hi":                                 ":4: agents.a: say which model it uses",
		provider + "agents:\n  a:\n    model: main/x\n    fallback: [nope]":        ":6: agents.a.fallback:",
		provider + "agents:\n  a:\n    model: main/x\n    options: {top_k: 1}":     ":6: agents.a.options:",
		provider + "models:\n  m: {provider: main, options: {thinking_budget: 1}}": ":4: models.m:",
		"agents:\n  a:\n    options: {a: 1}":                                       ":3: agents.a.options: the provider offline takes no options",
		"agents:\n  a.b: {}":                                                       ":2: agents.a.b: the agent name",
		"agents:\n  a:\n    output_schema: {type: text}":                           ":3: agents.a.output_schema: not a valid JSON Schema",
		"agents:\n  a:\n    permissions:\n      tools: {allow: [a], deny: [b]}":    ":4: agents.a.permissions.tools: it has both",
		"tools:\n  t:\n    subject: a.*":                                           ":3: tools.t.subject:",
		"tools:\n  t: {subject: a, parameters: {type: string}}":                    ":2: tools.t: the parameters of the tool t",
		"tools:\n  my.tool: {subject: a}":                                          ":2: tools.my.tool: the tool name",
	} {
		_, err := host.Start(r.ctx, r.options(config, host.Options{}))
		assert.ErrorContains(t, err, "keel.yaml"+want)
	}
}

func TestTheFirstKeyPicksTheDefaultModel(t *testing.T) {
	r := newRig(t, echo)
	env := ""
	for _, c := range [][2]string{
		{"UNRELATED", "offline"}, {"DASHSCOPE_API_KEY", "qwen"}, {"DEEPSEEK_API_KEY", "deepseek"},
		{"GEMINI_API_KEY", "gemini"}, {"OPENAI_API_KEY", "openai"}, {"ANTHROPIC_API_KEY", "anthropic"},
	} {
		env += c[0] + "=not-a-key\n"
		r.write(".env", env)
		h := r.startWith("", host.Options{})
		agent := h.Specs()[0]
		assert.Equal(t, []string{"default", c[1]}, []string{agent.Name, agent.Models[0].Provider})
		require.NoError(t, h.Close())
	}
}

func TestTheOfflineModelDrivesRealToolsThatKeepAwayFromSecrets(t *testing.T) {
	t.Parallel()
	r := &rig{t: t, dir: t.TempDir()}
	r.write("notes.txt", "buy milk")
	r.write(".env", "SECRET=1")
	h, err := host.Start(t.Context(), host.Options{Config: r.write("keel.yaml", "# private"), Data: filepath.Join(r.dir, "store")})
	require.NoError(t, err)
	defer h.Close()
	ask := func(text string) string {
		answer, err := h.Client().Ask(keeltest.Context(t), "", keel.Prompt{Text: text})
		require.NoError(t, err)
		assert.Contains(t, answer.Output, "offline scripted model")
		return strings.Split(answer.Output, "\n\n")[1]
	}
	assert.Equal(t, "notes.txt", ask("What files are here?"))
	assert.Equal(t, "buy milk", ask("Read notes.txt."))
	assert.Contains(t, ask("Read keel.yaml"), "private to Keel")
	assert.Contains(t, ask("Read ../other.txt"), "outside the workspace")
}

func TestAHostIsAMicroServiceAndTwoShareAProcess(t *testing.T) {
	t.Parallel()
	for range 2 {
		h, err := host.Start(t.Context(), host.Options{Data: t.TempDir(), Listen: "127.0.0.1:0", Logger: slog.New(slog.DiscardHandler)})
		require.NoError(t, err)
		defer h.Close()
		reply, err := keeltest.NATS{URL: h.URL()}.Connect(t).Request("$SRV.PING.keel", nil, keeltest.Patience)
		require.NoError(t, err)
		var ping micro.Ping
		require.NoError(t, json.Unmarshal(reply.Data, &ping))
		assert.Equal(t, []string{"keel", keel.Version}, []string{ping.Name, ping.Version})
	}
}
