package host_test

import (
	"context"
	"encoding/json"
	"iter"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/verified"
	"github.com/keel-agents/keel/tools"
)

func TestMain(m *testing.M) { os.Exit(keeltest.Main(m)) }

// oneAgent may use every tool, and gives up on its model at once.
const oneAgent = `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
agents:
  default:
    model: main/m
    permissions: {tools: {allow: ["*"]}}
`

// rig is a NATS server, a model server, a config, and the hosts that a test starts on them.
type rig struct {
	t      *testing.T
	ctx    context.Context
	server keeltest.NATS
	nc     *nats.Conn
	client *keel.Client
	model  *keeltest.Model
	dir    string
	// embedded is the server, if hosts may embed it.
	embedded *sharedServer
}

// sharedServer is embedded by one host at a time, and the others join it over TCP.
type sharedServer struct {
	*embedded.Server
	mu       sync.Mutex
	embedder *host.Host
}

// newRig has the defaults of a runtime: the first host embeds the server, which flushes each write, and shares the flushes.
func newRig(t *testing.T, handle func(keeltest.Request, *keeltest.Reply)) *rig {
	t.Parallel()
	server, err := embedded.Start(embedded.Options{Dir: keeltest.StoreDir(t), Listen: "127.0.0.1:0"})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, server.Close()) })
	r := newRigOn(t, keeltest.NATS{URL: server.URL(), Replicas: 1}, handle)
	r.embedded = &sharedServer{Server: server}
	return r
}

func (s *sharedServer) start(ctx context.Context, opts host.Options) (h *host.Host, err error) {
	if s == nil || opts.NATS != s.URL() || opts.NATSOptions != nil {
		return host.Start(ctx, opts)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.embedder != nil && !s.embedder.Closed() {
		return host.Start(ctx, opts)
	}
	s.embedder, err = host.StartOn(ctx, s.Server, opts)
	return s.embedder, err
}

func newRigOn(t *testing.T, server keeltest.NATS, handle func(keeltest.Request, *keeltest.Reply)) *rig {
	r := &rig{t: t, ctx: keeltest.Context(t), server: server, nc: server.Connect(t), model: keeltest.NewModel(t, handle), dir: t.TempDir()}
	var err error
	r.client, err = keel.New(r.nc)
	require.NoError(t, err)
	t.Cleanup(func() { verified.AllRuns(t, r.client) })
	return r
}

// elsewhere returns the rig with another folder, for a worker whose config differs.
func (r *rig) elsewhere() *rig {
	other := *r
	other.dir = r.t.TempDir()
	return &other
}

func (r *rig) write(name, content string) string {
	path := filepath.Join(r.dir, name)
	require.NoError(r.t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(r.t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func (r *rig) options(config string, opts host.Options) host.Options {
	opts.Config = r.write("keel.yaml", strings.ReplaceAll(config, "$MODEL", r.model.URL))
	opts.NATS, opts.Replicas = r.server.URL, r.server.Replicas
	if opts.Logger == nil {
		opts.Logger = slog.New(slog.NewTextHandler(r.t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	}
	return opts
}

func (r *rig) startWith(config string, opts host.Options) *host.Host {
	h, err := r.embedded.start(r.ctx, r.options(config, opts))
	require.NoError(r.t, err)
	r.t.Cleanup(func() { require.NoError(r.t, h.Close()) })
	return h
}

// start starts a number of workers.
func (r *rig) start(workers int, config string, all ...tools.Tool) {
	for range workers {
		r.startWith(config, host.Options{Tools: all})
	}
}

func (r *rig) prompt(p keel.Prompt) string {
	ref, err := r.client.Prompt(r.ctx, "", p)
	require.NoError(r.t, err)
	return ref.Run
}

func (r *rig) follow(run string) iter.Seq2[events.Event, error] { return r.client.Follow(r.ctx, run) }

func (r *rig) collect(run string) keeltest.Log {
	r.t.Helper()
	return keeltest.Collect(r.t, r.follow(run))
}

func (r *rig) run(p keel.Prompt) keeltest.Log {
	r.t.Helper()
	return r.collect(r.prompt(p))
}

// ask makes a request on keel.ask, as any NATS client could.
func (r *rig) ask(to, body string) events.Answer {
	reply, err := r.nc.RequestWithContext(r.ctx, "keel.ask."+to, []byte(body))
	require.NoError(r.t, err)
	var answer events.Answer
	require.NoError(r.t, json.Unmarshal(reply.Data, &answer))
	return answer
}

func (r *rig) runs(filter keel.Filter) []keel.Run {
	var all []keel.Run
	for run, err := range r.client.Runs(r.ctx, filter) {
		require.NoError(r.t, err)
		all = append(all, run)
	}
	return all
}

// echo is a model that repeats the prompt.
func echo(req keeltest.Request, reply *keeltest.Reply) { reply.Say(req.Prompt()) }

// calling is a model that makes some calls, then repeats their results.
func calling(namesAndArguments ...string) func(keeltest.Request, *keeltest.Reply) {
	return func(req keeltest.Request, reply *keeltest.Reply) {
		if results := req.Results(); results != nil {
			reply.Say(strings.Join(results, "|"))
		} else {
			reply.Call(namesAndArguments...)
		}
	}
}

// tool takes no arguments.
func tool(name string, run func(context.Context, tools.Call) (string, error), opts ...tools.Option) tools.Tool {
	return tools.Func(name, "A tool for a test.", func(ctx context.Context, call tools.Call, _ struct{}) (string, error) { return run(ctx, call) }, opts...)
}

func statuses(log keeltest.Log) map[string]events.ToolStatus {
	byName := map[string]events.ToolStatus{}
	for _, result := range keeltest.All[events.ToolResult](log) {
		byName[result.Name] = result.Status
	}
	return byName
}

func texts(messages []events.Message) []string {
	var all []string
	for _, m := range messages {
		all = append(all, m.Text)
	}
	return all
}
