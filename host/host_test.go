package host_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nats.go/micro"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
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

// The worker takes a waiting prompt before its start is over, and a start that fails waits for that handler.
func TestAStartThatFailsWithAPromptInHandReturns(t *testing.T) {
	t.Parallel()
	server := keeltest.Configured(t, keeltest.FreePort(t), `jetstream {store_dir: $STORE}
		authorization {users: [{user: admin, password: p},
		{user: worker, password: p, permissions: {publish: {deny: ["$JS.API.CONSUMER.*.KEEL_TIMERS.>"]}}}]}`)
	address := server.URL[len("nats://"):]
	r := newRigOn(t, keeltest.NATS{URL: "admin:p@" + address, Replicas: 1}, echo)
	require.NoError(t, r.startWith(oneAgent, host.Options{}).Close())
	run := r.prompt(keel.Prompt{Text: "hi"})

	opts := r.options(oneAgent, host.Options{})
	opts.NATS = "worker:p@" + address
	failed := make(chan error)
	go func() {
		_, err := host.Start(context.Background(), opts)
		failed <- err
	}()
	assert.ErrorContains(t, keeltest.Receive(t, "the start to fail", failed), "permissions")

	r.start(1, oneAgent)
	assert.Equal(t, "hi", r.collect(run).Ended().Output)
}

func TestWorkersStartAtOnceOnACluster(t *testing.T) {
	t.Parallel()
	r := newRigOn(t, keeltest.Cluster(t), echo)
	opts := r.options(oneAgent, host.Options{})
	var starting sync.WaitGroup
	for range 4 {
		starting.Go(func() {
			if h, err := host.Start(r.ctx, opts); assert.NoError(t, err) {
				t.Cleanup(func() { assert.NoError(t, h.Close()) })
			}
		})
	}
	starting.Wait()
	assert.Equal(t, "hi", r.run(keel.Prompt{Text: "hi"}).Ended().Output)
	for stream := range r.jetStream().ListStreams(r.ctx).Info() {
		assert.Equal(t, 3, stream.Config.Replicas, stream.Config.Name)
	}
}

func TestAServerThatWillNotDoIsRefusedWithItsFix(t *testing.T) {
	t.Parallel()
	const on = "jetstream {store_dir: $STORE}\n"
	account := func(settings string) string {
		return on + "no_auth_user: u\naccounts {A {users: [{user: u, password: p}], " + settings + "}, B {jetstream: enabled}}"
	}
	for _, c := range []struct {
		server, fix string
		replicas    int
	}{
		{server: "", fix: "nats-server -js"},
		{server: account(""), fix: "enable JetStream for the account"},
		{server: on + "max_payload: 64KB", fix: "1MB or more"},
		{server: account("jetstream {max_streams: 3}"), fix: "max_streams"},
		{server: account("jetstream {max_consumers: 2}"), fix: "max_consumers"},
		{server: account("jetstream {max_bytes_required: true}"), fix: "max_bytes_required"},
		{server: "jetstream {store_dir: $STORE, max_file_store: 50MB}", fix: "--max-store"},
		{server: on, replicas: 3, fix: "--replicas"},
	} {
		server := keeltest.Configured(t, keeltest.FreePort(t), c.server)
		server.Replicas = c.replicas
		r := &rig{t: t, ctx: keeltest.Context(t), server: server, model: keeltest.NewModel(t, echo), dir: t.TempDir()}
		_, err := host.Start(r.ctx, r.options(oneAgent, host.Options{}))
		require.ErrorContains(t, err, c.fix)
		require.NoError(t, r.ctx.Err())
	}
}

func TestAnOperatorsSettingsAreKeptAndChecked(t *testing.T) {
	r := newRig(t, echo)
	require.NoError(t, r.startWith(oneAgent, host.Options{}).Close())
	change := func(edit func(*jetstream.StreamConfig)) {
		config := r.stream("KEEL_RUNS").CachedInfo().Config
		edit(&config)
		_, err := r.jetStream().UpdateStream(r.ctx, config)
		require.NoError(t, err)
	}
	change(func(c *jetstream.StreamConfig) { c.Compression, c.MaxAge = jetstream.S2Compression, 24*time.Hour })
	queue, err := r.stream("KEEL_RUNS").Consumer(r.ctx, "keel-agents")
	require.NoError(t, err)
	tuned := queue.CachedInfo().Config
	tuned.AckWait, tuned.MaxDeliver = 10*time.Second, 5
	_, err = r.stream("KEEL_RUNS").UpdateConsumer(r.ctx, tuned)
	require.NoError(t, err)

	var log logBuffer
	r.startWith(oneAgent, host.Options{Logger: log.logger()})
	assert.Equal(t, "hi", r.run(keel.Prompt{Text: "hi"}).Ended().Output)
	assert.Equal(t, jetstream.S2Compression, r.stream("KEEL_RUNS").CachedInfo().Config.Compression)
	now, err := queue.Info(r.ctx)
	require.NoError(t, err)
	assert.Equal(t, tuned, now.Config)
	assert.Contains(t, log.String(), "set max_age to 0")
	assert.Contains(t, log.String(), "set max_deliver to -1")

	change(func(c *jetstream.StreamConfig) { c.NoAck = true })
	_, err = host.Start(r.ctx, r.options(oneAgent, host.Options{}))
	assert.ErrorContains(t, err, "turn no_ack off")
}

func TestARunKeepsItsConfigOnAWorkerWithANewerOne(t *testing.T) {
	r := newRig(t, calling("pay", "{}"))
	pay := []tools.Tool{tool("pay", func(context.Context, tools.Call) (string, error) { return "paid", nil })}
	old := r.startWith(oneAgent+"    system: old\n    approve: [pay]\n", host.Options{Tools: pay})
	run := r.prompt(keel.Prompt{Text: "go"})
	keeltest.Await[events.ApprovalRequested](t, r.follow(run))
	r.inNewFolder().startWith(oneAgent+"    system: new\n", host.Options{Tools: pay})
	require.NoError(t, old.Close())

	require.NoError(t, r.client.Approve(r.ctx, run, keel.Verdict{}))
	assert.Equal(t, "paid", r.collect(run).Ended().Output)
	r.run(keel.Prompt{Text: "again"})
	var systems []string
	for _, req := range r.model.Requests() {
		systems = append(systems, req.System[0][:3])
	}
	assert.Equal(t, "[old old new new]", fmt.Sprint(systems))
}
