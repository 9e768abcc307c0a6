package host_test

import (
	"context"
	"encoding/json"
	"fmt"
	"iter"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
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

// inNewFolder returns the rig with another folder, for a worker whose config differs.
func (r *rig) inNewFolder() *rig {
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

// say asks in a session, and waits for the answer.
func (r *rig) say(session, text string) events.Answer {
	r.t.Helper()
	answer, err := r.client.Ask(r.ctx, "", keel.Prompt{Session: session, Text: text})
	require.NoError(r.t, err)
	return answer
}

func (r *rig) writeSkill(id, frontMatter, body string) {
	r.write("skills/"+id+"/SKILL.md", fmt.Sprintf("---\ndescription: About %s.\n%s\n---\n%s\n", id, frontMatter, body))
}

func (r *rig) lastRequest() keeltest.Request {
	requests := r.model.Requests()
	return requests[len(requests)-1]
}

func (r *rig) lastSystem() string { return strings.Join(r.lastRequest().System, "\n") }

func (r *rig) session(name string) keel.Session {
	session, err := r.client.Session(r.ctx, "", name)
	require.NoError(r.t, err)
	return session
}

// subscribe returns a function that waits for the next event on a subject.
func (r *rig) subscribe(subject string) func() events.Event {
	sub, err := r.nc.SubscribeSync(subject)
	require.NoError(r.t, err)
	return func() (e events.Event) {
		msg, err := sub.NextMsg(keeltest.Patience)
		require.NoError(r.t, err)
		require.NoError(r.t, e.UnmarshalJSON(msg.Data))
		return e
	}
}

// awaitApprovals waits until exactly n calls wait for approval.
func (r *rig) awaitApprovals(n int) (open []keel.Approval) {
	keeltest.Eventually(r.t, fmt.Sprint(n, " approvals"), func() bool {
		var err error
		open, err = keeltest.Items(r.client.Approvals(r.ctx, keel.ApprovalFilter{}))
		return assert.NoError(r.t, err) && len(open) == n
	})
	return open
}

// answer waits for the one call that waits, and approves or denies it.
func (r *rig) answer(approve bool) keel.Approval {
	r.t.Helper()
	waiting, send := r.awaitApprovals(1)[0], r.client.Deny
	if approve {
		send = r.client.Approve
	}
	require.NoError(r.t, send(r.ctx, waiting.Run, keel.Verdict{CallID: waiting.CallID}))
	return waiting
}

func (r *rig) awaitEmptyInbox() {
	keeltest.Eventually(r.t, "an empty inbox", func() bool {
		stream, err := r.bus().JetStream().Stream(r.ctx, "KEEL_PROMPTS")
		return err == nil && stream.CachedInfo().State.Msgs == 0
	})
}

func (r *rig) bus() *bus.Bus {
	b, err := bus.New(r.nc)
	require.NoError(r.t, err)
	return b
}

func (r *rig) jetStream() jetstream.JetStream {
	js, err := jetstream.New(r.nc)
	require.NoError(r.t, err)
	return js
}

func (r *rig) stream(name string) jetstream.Stream {
	stream, err := r.jetStream().Stream(r.ctx, name)
	require.NoError(r.t, err)
	return stream
}

// streamsWith returns the streams, buckets included, that have some text in a subject, a header or a body.
func (r *rig) streamsWith(marker string) (streams []string) {
	js, err := jetstream.New(r.nc)
	require.NoError(r.t, err)
	for info := range js.ListStreams(r.ctx).Info() {
		stream, err := js.Stream(r.ctx, info.Config.Name)
		require.NoError(r.t, err)
		for seq := info.State.FirstSeq; seq > 0 && seq <= info.State.LastSeq; seq++ {
			if msg, err := stream.GetMsg(r.ctx, seq); err == nil && strings.Contains(fmt.Sprint(msg.Subject, msg.Header, string(msg.Data)), marker) {
				streams = append(streams, info.Config.Name)
				break
			}
		}
	}
	return streams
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
