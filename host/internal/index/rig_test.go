package index

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
)

// rig is a store whose logs the test writes, with two clients: one that may ask an index, and one that may not.
type rig struct {
	t             *testing.T
	ctx           context.Context
	bus           *bus.Bus
	dir           string
	index         *Index
	fast, slow    *keel.Client
	fastConn      *nats.Conn
	sealer        *bus.Sealer
	rand          *rand.Rand
	runs          []*script
	indexFailures atomic.Int64
}

const twoUsers = `authorization {users: [{user: fast, password: p}, {user: slow, password: p, permissions: {publish: {deny: "keel.index.>"}}}]}`

func newRig(t *testing.T, seed uint64) *rig {
	t.Parallel()
	server := keeltest.Configured(t, keeltest.FreePort(t), "jetstream {store_dir: $STORE}\n"+twoUsers)
	connect := func(user string) *nats.Conn {
		return keeltest.NATS{URL: user + ":p@" + strings.TrimPrefix(server.URL, "nats://")}.Connect(t)
	}
	r := &rig{t: t, ctx: keeltest.Context(t), dir: filepath.Join(t.TempDir(), "an index?#%"), rand: rand.New(rand.NewPCG(seed, 0)), fastConn: connect("fast")}
	var err error
	r.bus, err = bus.New(connect("fast"))
	require.NoError(t, err)
	r.fast, err = keel.New(r.fastConn)
	require.NoError(t, err)
	r.slow, err = keel.New(connect("slow"))
	require.NoError(t, err)
	require.NoError(t, r.bus.Store.Provision(r.ctx, 1))
	require.NoError(t, kv.New(r.bus).Provision(r.ctx, 1))
	r.sealer = r.bus.NewSealer()
	t.Cleanup(r.stop)
	return r
}

// Write counts the lines that the index logs, each of which says that it has stopped answering.
func (r *rig) Write(line []byte) (int, error) {
	r.indexFailures.Add(1)
	r.t.Log(strings.TrimSpace(string(line)))
	return len(line), nil
}

func (r *rig) start() {
	r.index = Start(Options{Bus: r.bus, Dir: r.dir, fewMatches: 8, Logger: slog.New(slog.NewTextHandler(r, nil))})
	keeltest.Eventually(r.t, "the index to be ready", r.index.Ready)
}

func (r *rig) stop() {
	if r.index != nil {
		r.index.Stop()
	}
}

func (r *rig) path() string { return filepath.Join(r.dir, "runs-0.db") }

func (r *rig) seal() {
	for range 2 { // The first pass copies, and the second trims.
		_, err := r.sealer.Pass(r.ctx, bus.SealPolicy{})
		require.NoError(r.t, err)
	}
}

func (r *rig) list(client *keel.Client, f keel.Filter) []keel.Run {
	runs, err := keeltest.Items(client.Runs(r.ctx, f))
	require.NoError(r.t, err)
	return runs
}

// indexed returns the prompts of the runs that match, and checks that the index answered.
func (r *rig) indexed(f keel.Filter) (prompts []string) {
	f.Brief = true
	keeltest.Eventually(r.t, "the index to be ready", r.index.Ready)
	reads, err := r.bus.JetStream().Conn().SubscribeSync("$JS.API.STREAM.MSG.GET." + bus.RunStream)
	require.NoError(r.t, err)
	require.NoError(r.t, r.bus.Flush(r.ctx))
	for _, run := range r.list(r.fast, f) {
		prompts = append(prompts, run.Input)
	}
	require.NoError(r.t, r.bus.Flush(r.ctx))
	for n, _, _ := reads.Pending(); n > 0; n-- {
		read, err := reads.NextMsgWithContext(r.ctx)
		require.NoError(r.t, err)
		assert.NotContains(r.t, string(read.Data), "run.started", "the client read the store")
	}
	require.NoError(r.t, reads.Unsubscribe())
	return prompts
}

// script is a run whose events are appended one at a time.
type script struct {
	first  events.Event
	todo   []events.Data
	number int
	last   uint64
}

func (r *rig) advance(s *script) {
	e := s.first
	s.number++
	e.Data, e.Sequence.Number, e.Step, e.Time = s.todo[0], s.number, (s.number+2)/4, time.Now().UTC()
	rec, err := r.bus.Runs.Append(r.ctx, e, s.last)
	require.NoError(r.t, err)
	s.last, s.todo = rec.Seq, s.todo[1:]
}

// write stores a run with a prompt, and some more events.
func (r *rig) write(prompt string, rest ...events.Data) *script {
	s := &script{first: events.Event{Ref: events.RefOf("a", "s", prompt)}, todo: append([]events.Data{events.RunStarted{Input: prompt}}, rest...)}
	for len(s.todo) > 0 {
		r.advance(s)
	}
	return s
}

var completed = events.RunEnded{Status: events.StatusCompleted}
