package host_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

// logbook is what a host logs.
type logbook struct {
	mu    sync.Mutex
	lines strings.Builder
}

func (l *logbook) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lines.Write(p)
}

func (l *logbook) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lines.String()
}

func (l *logbook) logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }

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

	var log logbook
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
	r.elsewhere().startWith(oneAgent+"    system: new\n", host.Options{Tools: pay})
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
