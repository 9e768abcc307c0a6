package triggers

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
)

// world is a server with Keel's streams and no agents, so prompts stay in their inbox.
type world struct {
	testing.TB
	ctx       context.Context
	nats      keeltest.NATS
	nc        *nats.Conn
	js        jetstream.JetStream
	bus       *bus.Bus
	client    *keel.Client
	delivered chan delivery
}

type delivery struct{ run, output string }

func newWorld(t testing.TB, n keeltest.NATS) *world {
	w := &world{TB: t, ctx: keeltest.Context(t), nats: n, nc: n.Connect(t), delivered: make(chan delivery, 100)}
	var err error
	w.bus, err = bus.New(w.nc)
	require.NoError(t, err)
	w.client, err = keel.New(w.nc)
	require.NoError(t, err)
	w.js = w.bus.JetStream()
	require.NoError(t, w.bus.Store.Provision(w.ctx, n.Replicas))
	require.NoError(t, kv.New(w.bus).Provision(w.ctx, n.Replicas))
	return w
}

func setUp(t *testing.T) *world {
	t.Parallel()
	return newWorld(t, keeltest.Server(t))
}

// process is a runner on a connection of its own.
type process struct {
	*Runner
	nc *nats.Conn
}

func (w *world) start(all ...skills.Skill) process { return w.startWith(all, nil) }

func (w *world) startWith(all []skills.Skill, waitOn []string) process {
	nc := w.nats.Connect(w)
	b, err := bus.New(nc)
	require.NoError(w, err)
	r, err := Start(w.ctx, Options{
		Bus: b, Replicas: w.nats.Replicas, Logger: slog.New(slog.NewTextHandler(w.Output(), nil)),
		Deliver: func(_ context.Context, wait kv.Wait, match kv.Match) error {
			w.delivered <- delivery{wait.Run, match.Output}
			return nil
		},
		Refresh: func() {}, Folders: func() []string { return nil },
	})
	require.NoError(w, err)
	w.Cleanup(r.Stop)
	r.Set(all, waitOn)
	return process{r, nc}
}

// kill leaves the process's lease, position and deliveries as they are.
func (p process) kill() {
	p.nc.Close()
	p.Stop()
}

func on(id, subject string, t skills.Trigger) skills.Skill {
	t.Type, t.Event = skills.TriggerEvent, subject
	return skills.Skill{ID: id, Trigger: t}
}

func (w *world) stream(config jetstream.StreamConfig) jetstream.Stream {
	config.Replicas = w.nats.Replicas
	stream, err := w.js.CreateStream(w.ctx, config)
	require.NoError(w, err)
	return stream
}

func (w *world) shop() jetstream.Stream {
	return w.stream(jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.>"}})
}

// publish returns once a user's stream has stored the messages.
func (w *world) publish(subject string, bodies ...string) {
	for _, body := range bodies {
		switch {
		case strings.HasPrefix(subject, "shop."):
			_, err := w.js.Publish(w.ctx, subject, []byte(body))
			require.NoError(w, err)
		case w.nats.Replicas > 1:
			// A new subject takes a moment to reach every server, and until then there are no responders.
			keeltest.Eventually(w, "a stream on "+subject, func() bool {
				_, err := w.nc.Request(subject, []byte(body), 250*time.Millisecond)
				return !errors.Is(err, nats.ErrNoResponders)
			})
		default:
			require.NoError(w, w.nc.Publish(subject, []byte(body)))
		}
	}
	require.NoError(w, w.nc.Flush())
}

// await returns a trigger's status once it meets a condition.
func (w *world) await(id string, condition func(keel.Trigger) bool) (status keel.Trigger) {
	w.Helper()
	keeltest.Eventually(w, "the trigger "+id, func() bool {
		all, _ := w.client.Triggers(w.ctx)
		for _, status = range all {
			if status.ID == id {
				return condition(status)
			}
		}
		return false
	})
	return status
}

// seen waits until a trigger has dealt with n events, and has no more.
func (w *world) seen(id string, n uint64) keel.Trigger {
	w.Helper()
	status := w.await(id, func(t keel.Trigger) bool { return t.Fired+t.Filtered+t.Errors >= n && t.Lag == 0 })
	require.Equal(w, n, status.Fired+status.Filtered+status.Errors, "%+v", status)
	return status
}

func (w *world) inbox(skill string) (prompts []bus.Queued) {
	for q, err := range w.bus.Inbox.List(w.ctx, "", 0) {
		require.NoError(w, err)
		if q.Prompt.Skill == skill {
			prompts = append(prompts, q)
		}
	}
	return prompts
}

// data returns the data that each of a skill's prompts shows, as JSON.
func (w *world) data(skill string) (all []string) {
	for _, q := range w.inbox(skill) {
		var shown struct{ Data json.RawMessage }
		_, event, _ := strings.Cut(q.Prompt.Text, "\n\n")
		require.NoError(w, json.Unmarshal([]byte(event), &shown))
		all = append(all, string(shown.Data))
	}
	return all
}
