package agents

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/agents/quota"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/tools"
)

// WorkerConfig configures a [Worker]. Bus, Catalog, Logger, ID and Host are required.
type WorkerConfig struct {
	Bus     *bus.Bus
	Catalog *Catalog
	// Skills is needed by a worker that runs agents.
	Skills *skills.Registry
	// IsSecret reports whether no agent with a workspace may be shown a file. By default the
	// file's name alone tells.
	IsSecret func(workspace, path string) bool
	Logger   *slog.Logger
	// ID tells this worker's advertisement from others.
	ID string
	// Host names the disk that this process has.
	Host string
	// PublicURL is the base of a long job's result URL. Without it a job gets only a subject.
	PublicURL string
	// Agents and Tools choose the consumers to run.
	Agents, Tools bool
	// Middleware is for every tool call, the first outermost.
	Middleware []tools.Middleware
	Hooks      []Hook
	// AddWait stores a call of wait_for_event, and returns its event if that has come already.
	// A worker that runs agents needs it.
	AddWait func(context.Context, *bus.Bus, kv.Wait) (match kv.Match, found bool, err error)
	// CheckWatch returns an event that withdraws an approval, if one has come and has not been delivered.
	// Any worker needs it, if an agent has void_on.
	CheckWatch func(context.Context, *bus.Bus, kv.Wait) (match kv.Match, found bool, err error)
	// KeepPrompt, if set, returns how long a run keeps its prompt in the inbox. The default and the most is a minute.
	KeepPrompt func() time.Duration
	// Quotas and Observer are optional.
	Quotas   *quota.Gate
	Observer Observer
	// Reload, if set, is called before a run takes its agent from the catalog, and may change that.
	Reload func()
}

// Observer measures a worker's runs. It must be quick, and safe for concurrent use.
type Observer interface {
	// Stored is told of each event that this worker appended. Appends are guarded,
	// so no other worker's observer is told of the same one.
	Stored(loop.Progress)
	// Enter returns the context for a model or tool call of the run that began with
	// first, and the traceparent to pass on.
	Enter(ctx context.Context, first events.Event, work loop.Work) (context.Context, string)
}

// Worker runs one process's share of the runs. It keeps nothing that the store does not, so any
// number may run, and any may be killed. It is safe for concurrent use.
type Worker struct {
	config WorkerConfig
	bus    *bus.Bus
	store  *kv.Store
	log    *slog.Logger
	// observer is nil unless the config has one.
	observer *runObserver

	// These are caches.
	runs      runCache
	pins      pinStore
	directory workerDirectory

	configFiles, skillFiles reloader

	calls      callsInFlight
	routeLocks subjectLocks
	sweeper    *sweeper
	dispatcher *bus.Dispatcher
	overtaking *overtaking
	connection *connection

	// queues has the function that leaves each queue, by name. refreshing guards it, and keeps advertisements in order.
	refreshing sync.Mutex
	queues     map[string]context.CancelFunc

	// accepting ends when the worker takes no new work, which interrupts all that another worker
	// can simply do again. lifetime ends when it also abandons the work that it has begun.
	accepting, lifetime    context.Context
	stopAccepting, abandon context.CancelFunc
	shutdown               *shutdown
	subs                   []*nats.Subscription
	running                sync.WaitGroup
}

// StartWorker returns once the worker is taking work. The streams and buckets must exist.
// ctx bounds only the start: the worker runs until [Worker.Stop].
func StartWorker(ctx context.Context, config WorkerConfig) (*Worker, error) {
	if config.Reload == nil {
		config.Reload = func() {}
	}
	if config.IsSecret == nil {
		config.IsSecret = hasSecretName
	}
	store := kv.New(config.Bus)
	w := &Worker{config: config, bus: config.Bus, store: store, log: config.Logger, runs: newRunCache(runCacheBytes), pins: newPinStore(store)}
	w.configFiles.reload, w.skillFiles.reload = config.Reload, config.Skills.Refresh
	if config.Observer != nil {
		w.observer = &runObserver{observer: config.Observer, catalog: config.Catalog, pins: &w.pins}
	}
	w.lifetime, w.abandon = context.WithCancel(context.WithoutCancel(ctx))
	w.accepting, w.stopAccepting = context.WithCancel(w.lifetime)
	w.shutdown, w.sweeper = newShutdown(), newSweeper(w)
	w.connection = &connection{nc: w.bus.JetStream().Conn(), established: time.Now()}
	w.dispatcher, w.overtaking = w.bus.Queues.NewDispatcher(), newOvertaking()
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
	ads, adErr := w.store.OnAdvertisement(func() { w.directory.outdated.Store(true) })
	guards, guardErr := w.serveGuards()
	erasures, erasureErr := w.bus.Runs.OnErased(func(run string) { w.runs.Remove(run); w.store.ClearCache() })
	w.subs = slices.Concat(requests, guards, []*nats.Subscription{cancels, ads, erasures})
	if err := errors.Join(requestErr, guardErr, cancelErr, adErr, erasureErr, w.bus.Flush(w.lifetime)); err != nil {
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
	w.running.Go(recovery{w}.run)
	w.running.Go(w.sweeper.run)
	w.running.Go(func() { w.dispatcher.Run(w.accepting, w.log) })
	return errors.Join(
		w.consume(w.accepting, bus.AllPrompts(), w.onAnyPrompt),
		w.consume(w.accepting, bus.Handoffs(), w.abortOnPermanent(w.onHandoff)),
		w.consume(w.accepting, bus.Timers(), w.onTimer),
		w.consume(w.accepting, bus.JobResults(), w.onJobResult),
	)
}

// consume joins a queue, and handles its messages until ctx ends.
func (w *Worker) consume(ctx context.Context, queue bus.Queue, handle bus.Handler) error {
	consumer, err := w.bus.Queues.Consumer(ctx, queue, w.log, handle)
	if err == nil {
		w.running.Go(func() { consumer.Run(ctx) })
	}
	return err
}

// Refresh brings the worker's queues and its advertisement up to date with its catalog now.
// The worker also does that by itself, shortly after any change. It fails once the worker is stopping.
func (w *Worker) Refresh() error {
	w.refreshing.Lock()
	defer w.refreshing.Unlock()
	if err := w.accepting.Err(); err != nil {
		return err
	}
	// Queues first, since an advertisement promises that they exist. One that
	// cannot be joined must not make the whole worker look dead.
	return errors.Join(w.joinQueues(), w.advertise(w.accepting, false))
}

func (w *Worker) keepRefreshing(changed <-chan struct{}) {
	for {
		select {
		case <-w.accepting.Done():
			return
		case <-changed:
		case <-time.After(kv.AdvertiseEvery):
		}
		changed = w.config.Catalog.tools.Changed()
		err := w.Refresh()
		if err != nil && w.accepting.Err() == nil {
			w.log.Warn("cannot advertise this worker", "error", err)
		}
	}
}

func (w *Worker) joinQueues() error {
	wanted, err := w.wantedQueues()
	if err != nil {
		return err
	}
	for name, leave := range w.queues {
		if _, ok := wanted[name]; !ok {
			leave()
			delete(w.queues, name)
		}
	}
	for name, q := range wanted {
		if w.queues[name] != nil {
			continue
		}
		ctx, leave := context.WithCancel(w.accepting)
		if err := w.consume(ctx, q.queue, q.handle); err != nil {
			leave()
			return err
		}
		w.queues[name] = leave
	}
	return nil
}

// queueSet is queues and their handlers, by the queue's name.
type queueSet map[string]handledQueue

type handledQueue struct {
	queue  bus.Queue
	handle bus.Handler
}

func (set queueSet) add(queue bus.Queue, handle bus.Handler) {
	set[queue.String()] = handledQueue{queue, handle}
}

// wantedQueues returns the queues that depend on the catalog: one for each tool, and two for each agent.
func (w *Worker) wantedQueues() (queueSet, error) {
	set := queueSet{}
	if w.config.Tools {
		for _, tool := range w.config.Catalog.tools.All() {
			set.add(bus.ToolCalls(tool.Spec().Name), w.abortOnPermanent(w.onToolCall))
		}
	}
	if !w.config.Agents {
		return set, nil
	}
	ads, err := w.otherWorkers(false)
	if err != nil {
		return nil, err
	}
	for _, name := range w.config.Catalog.Names() {
		set.add(bus.Prompts(name), w.overtaking.following(name, w.withinBacklog(w.onPrompt)))
		set.add(bus.Tickets(name, w.maxRunning(name, ads)), w.dispatcher.Releasing(w.onTicket))
	}
	if !w.connection.isStable() {
		return set, nil
	}
	return set, w.addOrphans(set)
}

// addOrphans adds the queues of tools and agents that no process has any more.
// Their messages would wait for ever; this way they end in an error that says why.
func (w *Worker) addOrphans(set queueSet) error {
	tools, agents, err := w.bus.Queues.Pending(w.accepting)
	if err != nil {
		return err
	}
	for _, name := range tools {
		if _, known := w.config.Catalog.tools.Get(name); known {
			continue // Even without the role, a process with this config will come for it.
		}
		served := w.mayBeServed(name, "")
		if !served {
			set.add(bus.ToolCalls(name), w.abortOnPermanent(w.onToolCall))
		}
	}
	for _, name := range agents {
		if _, known := w.config.Catalog.agent(name); known {
			continue
		}
		if err := w.advertisedElsewhere(name); err == nil {
			set.add(bus.Prompts(name), w.onPrompt)
			set.add(bus.Tickets(name, 0).JoinOnly(), w.dispatcher.Releasing(w.onTicket))
		}
	}
	return nil
}

// serveRequests subscribes to the requests that every worker answers.
func (w *Worker) serveRequests() ([]*nats.Subscription, error) {
	w.bus.Requests.Reserve(w.isReserved)
	asks, askErr := w.bus.Inbox.ServeAsks(w.lifetime, func(err error) { w.log.Error("an ask was not stored", "error", err) })
	control, controlErr := w.bus.Runs.ServeControl(w.onControl)
	instructions, instructionsErr := w.bus.Requests.Serve(bus.InstructionsSubject(w.config.Host), "", w.onInstructions)
	return slices.Concat(asks, control, []*nats.Subscription{instructions}), errors.Join(askErr, controlErr, instructionsErr)
}

// recoverPanic, when deferred, turns a panic in a user's code into an error, so that it stops no other run.
func (w *Worker) recoverPanic(what string, err *error) {
	if p := recover(); p != nil {
		*err = fmt.Errorf("the %s panicked: %v", what, p)
		w.log.Error((*err).Error(), "stack", string(debug.Stack()))
	}
}
