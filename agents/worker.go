package agents

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
)

const (
	cachedRuns   = 2048
	cachedAgents = 256
)

// WorkerConfig configures a [Worker].
type WorkerConfig struct {
	Bus     *bus.Bus
	Catalog *Catalog
	Logger  *slog.Logger
	// ID tells this worker's advertisement from others.
	ID string
	// Host names the disk that this process has.
	Host string
	// Agents and Tools choose the consumers to run.
	Agents, Tools bool
}

// Worker runs one process's share of the runs. It keeps nothing that matters, so
// any number may run, and any may be killed.
type Worker struct {
	config WorkerConfig
	bus    *bus.Bus
	store  *kv.Store
	log    *slog.Logger
	runs   *lru.Cache[string, *run]
	pins   pins
	calls  callsInFlight
	routes subjectLocks

	// life ends when the worker gives up on work that it has begun. Consumers'
	// own contexts end earlier, when it stops taking more.
	life    context.Context
	abandon context.CancelFunc
	stop    context.CancelFunc
	subs    []*nats.Subscription
	running sync.WaitGroup
}

// StartWorker returns once the worker is taking work. The streams and buckets must exist.
func StartWorker(ctx context.Context, config WorkerConfig) (*Worker, error) {
	store := kv.New(config.Bus)
	runs, _ := lru.New[string, *run](cachedRuns) // It fails only for a size under 1.
	agents, _ := lru.New[string, *pinned](cachedAgents)
	w := &Worker{config: config, bus: config.Bus, store: store, log: config.Logger, runs: runs, pins: pins{store, agents}}
	w.life, w.abandon = context.WithCancel(context.WithoutCancel(ctx))
	var taking context.Context
	taking, w.stop = context.WithCancel(w.life)

	consumers, err := w.join(ctx)
	if err == nil {
		err = w.subscribe(ctx)
	}
	if err == nil && config.Agents {
		err = w.advertise(ctx)
		w.running.Go(func() { w.keepAdvertising(taking) })
	}
	if err != nil {
		w.Stop(ctx)
		return nil, err
	}
	for _, consumer := range consumers {
		w.running.Go(func() { consumer.Run(taking) })
	}
	return w, nil
}

func (w *Worker) join(ctx context.Context) ([]*bus.Consumer, error) {
	var consumers []*bus.Consumer
	var err error
	join := func(queue bus.Queue, handle bus.Handler) {
		if err == nil {
			var consumer *bus.Consumer
			consumer, err = w.bus.Consumer(ctx, queue, w.log, handle)
			consumers = append(consumers, consumer)
		}
	}
	if w.config.Agents {
		join(bus.Prompts(), w.onPrompt)
		join(bus.Handoffs(), w.onHandoff)
		join(bus.Timers(), w.onTimer)
	}
	if w.config.Tools {
		for _, tool := range w.config.Catalog.tools.All() {
			join(bus.ToolCalls(tool.Spec().Name), w.onToolCall(tool))
		}
	}
	return consumers, err
}

func (w *Worker) subscribe(ctx context.Context) error {
	asks, askErr := w.bus.ServeAsks(w.life, func(err error) { w.log.Error("an ask was not stored", "error", err) })
	control, controlErr := w.bus.ServeControl(w.onControl)
	cancels, cancelErr := w.bus.OnCancel(w.calls.cancel)
	w.subs = append(asks, control, cancels)
	if err := errors.Join(askErr, controlErr, cancelErr, w.bus.Flush(ctx)); err != nil {
		return fmt.Errorf("subscribe: %w", err)
	}
	return nil
}

// Stop takes no more work, and hands back model calls and idempotent tools for
// another worker to make again. It lets other tools finish, until ctx ends.
func (w *Worker) Stop(ctx context.Context) {
	defer w.abandon()
	defer context.AfterFunc(ctx, w.abandon)()
	w.stop()
	w.running.Wait()
	// Last, so that cancels reach the tools that were finishing, and asks already heard are stored.
	bus.Drain(w.life, w.subs...)
}

func (w *Worker) run(id string) *run {
	if r, ok := w.runs.Get(id); ok {
		return r
	}
	r := &run{id: id, bus: w.bus}
	if other, ok, _ := w.runs.PeekOrAdd(id, r); ok {
		return other
	}
	return r
}

// insist advances a run through any trouble with the server. Giving up would
// throw away an answer that was paid for, or a result that cannot be had again.
func (w *Worker) insist(taking context.Context, r *run, decide func(*state, time.Time) decision) (decision, state, error) {
	for pause := 50 * time.Millisecond; ; pause = min(2*pause, 2*time.Second) {
		d, s, err := r.advance(w.life, decide)
		if err == nil || errors.Is(err, bus.ErrUnknownRun) || bus.Pause(taking, pause) != nil {
			return d, s, err
		}
		w.log.Warn("will try again", "run", r.id, "error", err)
	}
}

func (w *Worker) advertise(ctx context.Context) error {
	return w.store.Advertise(ctx, w.config.ID, kv.Advertisement{Agents: w.config.Catalog.Names()})
}

func (w *Worker) keepAdvertising(ctx context.Context) {
	for bus.Pause(ctx, kv.AdvertiseEvery) == nil {
		if err := w.advertise(ctx); err != nil && ctx.Err() == nil {
			w.log.Warn("cannot advertise the agents", "error", err)
		}
	}
}

// leaveIfElsewhere returns [bus.ErrElsewhere] for an agent that only other workers have.
func (w *Worker) leaveIfElsewhere(agent string) error {
	if _, here := w.config.Catalog.agent(agent); here {
		return nil
	}
	ads, err := w.store.Advertisements(w.life)
	if slices.ContainsFunc(ads, func(ad kv.Advertisement) bool { return slices.Contains(ad.Agents, agent) }) {
		return bus.ErrElsewhere
	}
	return err
}
