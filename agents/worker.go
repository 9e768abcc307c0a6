package agents

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/protect"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/tools"
)

// WorkerConfig configures a [Worker].
type WorkerConfig struct {
	Bus     *bus.Bus
	Catalog *Catalog
	// Skills is needed by a worker that runs agents.
	Skills *skills.Registry
	// Policy returns what no agent may be shown. It is optional.
	Policy func() protect.Policy
	Logger *slog.Logger
	// ID tells this worker's advertisement from others.
	ID string
	// Host names the disk that this process has.
	Host string
	// Agents and Tools choose the consumers to run.
	Agents, Tools bool
	// Middleware is for every tool call, the first outermost.
	Middleware []tools.Middleware
	Hooks      []Hook
	// AddWait stores a call of wait_for_event, and returns its event if that has come already.
	AddWait func(context.Context, *bus.Bus, kv.Wait) (match kv.Match, found bool, err error)
	// Observer is optional.
	Observer Observer
	// Reload, if set, is called before a run takes its agent from the catalog, and may change that.
	Reload func()
}

// Worker runs one process's share of the runs. It keeps nothing that matters, so
// any number may run, and any may be killed.
type Worker struct {
	config WorkerConfig
	bus    *bus.Bus
	store  *kv.Store
	log    *slog.Logger
	runs   runCache
	pins   pins
	calls  callsInFlight
	routes subjectLocks
	view   peerView
	link   *link
	watch  *watch

	refreshing sync.Mutex
	queues     map[string]context.CancelFunc

	// taking ends when the worker takes no more work, and life when it gives up
	// on work that it has begun.
	taking, life  context.Context
	stop, abandon context.CancelFunc
	shutdown      *shutdown
	subs          []*nats.Subscription
	running       sync.WaitGroup
}

// StartWorker returns once the worker is taking work. The streams and buckets must exist.
func StartWorker(ctx context.Context, config WorkerConfig) (*Worker, error) {
	if config.Reload == nil {
		config.Reload = func() {}
	}
	store := kv.New(config.Bus)
	w := &Worker{config: config, bus: config.Bus, store: store, log: config.Logger, runs: newRunCache(runCacheBytes), pins: newPins(store)}
	if config.Observer != nil {
		w.watch = &watch{observer: config.Observer, catalog: config.Catalog, pins: &w.pins}
	}
	w.life, w.abandon = context.WithCancel(context.WithoutCancel(ctx))
	w.taking, w.stop = context.WithCancel(w.life)
	w.shutdown = newShutdown()
	w.link = &link{nc: w.bus.JetStream().Conn(), made: time.Now()}
	w.queues = map[string]context.CancelFunc{}

	defer context.AfterFunc(ctx, w.abandon)()
	if err := w.start(); err != nil {
		w.Stop(ctx)
		return nil, err
	}
	return w, nil
}

func (w *Worker) start() error {
	requests, requestErr := w.serveRequests()
	cancels, cancelErr := w.bus.Runs.OnCancel(w.onCancel)
	ads, adErr := w.store.OnAdvertisement(func() { w.view.outdated.Store(true) })
	guards, guardErr := w.serveGuards()
	erasures, erasureErr := w.bus.Runs.OnErased(func(run string) { w.runs.Remove(run); w.store.ClearCache() })
	w.subs = slices.Concat(requests, guards, []*nats.Subscription{cancels, ads, erasures})
	if err := errors.Join(requestErr, guardErr, cancelErr, adErr, erasureErr, w.bus.Flush(w.life)); err != nil {
		return fmt.Errorf("subscribe: %w", err)
	}

	changed := w.config.Catalog.tools.Changed()
	if err := w.Refresh(); err != nil {
		return err
	}
	w.running.Go(func() { w.keepRefreshing(changed) })
	if !w.config.Agents {
		return nil
	}
	w.running.Go(w.keepMending)
	return errors.Join(
		w.consume(w.taking, bus.AllPrompts(), w.onAnyPrompt),
		w.consume(w.taking, bus.Handoffs(), w.orGiveUp(w.onHandoff)),
		w.consume(w.taking, bus.Timers(), w.onTimer),
	)
}
