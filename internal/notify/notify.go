// Package notify posts the events of runs to the endpoints under notify in keel.yaml.
//
// Begin with [Notifier]. One process at a time serves an endpoint, with two loops:
//
//   - collect.go reads the log by a cursor, and stores a delivery for each event that matches. It has no
//     consumer, and the archive has what it has yet to read, so it holds back neither runs nor trimming.
//   - send.go makes each attempt when it is due, and stores the outcome. post.go is one attempt.
//
// A delivery is stored before the cursor passes its event, and removed after the endpoint has taken
// it. So a kill can repeat one, under the same id, and cannot lose one. endpoint.go has the config.
package notify

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
)

const (
	// pollEvery is how soon a new event, or a request to retry, is noticed.
	pollEvery = 250 * time.Millisecond
	// keepPosition is how long a removed endpoint may be put back and miss no event. Later it is a new one.
	keepPosition = 5 * time.Minute
)

// Options is what a [Notifier] works with.
type Options struct {
	Bus *bus.Bus
	// Transport makes the requests. It is [http.DefaultTransport] by default.
	Transport http.RoundTripper
	// PublicURL is the base of the links to runs, with no slash at its end. Without it, they are empty.
	PublicURL string
	// Send has this process serve its endpoints. Without it, it only records where new ones begin.
	Send   bool
	Logger *slog.Logger
}

// Notifier serves a process's endpoints. With none, it has no goroutine. It is safe for concurrent use.
type Notifier struct {
	opts   Options
	store  *kv.Store
	client *http.Client

	mu      sync.Mutex
	workers map[string]*worker // It is nil until the first call of Set.
	running sync.WaitGroup
}

// worker serves one endpoint, whose config may change while it does.
type worker struct {
	*Notifier
	name     string
	endpoint atomic.Pointer[Endpoint]
	log      *slog.Logger
	stop     context.CancelFunc
	// logEnd is where the log ended when this process got the endpoint, until that is stored.
	logEnd *bus.Msg
	// collected tells the sender of a new delivery, so that it does not wait for its next poll.
	collected chan struct{}
	// warnedOf is the config whose filter was last reported as failing. Only the collector uses it.
	warnedOf *Endpoint
}

// New returns a notifier with no endpoints. It does no I/O.
func New(opts Options) *Notifier {
	return &Notifier{opts: opts, store: kv.New(opts.Bus), client: &http.Client{
		Transport: opts.Transport,
		// A redirect would send the event to a URL that is not in the config.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// Set replaces the endpoints. A new one gets the events that are logged after Set returns, and none
// from before the call. If the store fails, it logs that, and a new endpoint begins once the store is back.
// ctx bounds only the call.
func (n *Notifier) Set(ctx context.Context, endpoints map[string]*Endpoint) {
	n.mu.Lock()
	defer n.mu.Unlock()
	mayHaveRemoved := n.workers == nil // The config may have been edited while this process was down.
	before := n.workers
	n.workers = map[string]*worker{}
	for name, w := range before {
		if endpoints[name] == nil {
			w.stop()
			mayHaveRemoved = true
		}
	}
	for name, endpoint := range endpoints {
		if w := before[name]; w != nil {
			w.endpoint.Store(endpoint)
			n.workers[name] = w
		} else {
			n.workers[name] = n.start(ctx, name, endpoint)
		}
	}
	if mayHaveRemoved && n.opts.Send {
		if err := n.markRemoved(ctx); err != nil {
			n.opts.Logger.Warn("cannot record that an endpoint was removed from notify", "error", err)
		}
	}
}

// Stop ends the attempts that are under way, which are made again later, and waits for that.
func (n *Notifier) Stop() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, w := range n.workers {
		w.stop()
	}
	n.running.Wait()
}

func (n *Notifier) start(ctx context.Context, name string, endpoint *Endpoint) *worker {
	w := &worker{Notifier: n, name: name, log: n.opts.Logger.With("endpoint", name), collected: make(chan struct{}, 1)}
	w.endpoint.Store(endpoint)
	if err := w.register(ctx); err != nil {
		w.log.Warn("cannot record where an endpoint begins, and will try again", "error", err)
	}
	ctx, w.stop = context.WithCancel(context.WithoutCancel(ctx))
	if n.opts.Send {
		n.running.Go(func() { w.run(ctx) })
	}
	return w
}

// register stores the log's end as the position of an endpoint that is new.
func (w *worker) register(ctx context.Context) error {
	if w.logEnd == nil { // It comes first, since a cluster may take several tries to create the bucket.
		log, err := w.opts.Bus.Streams.Info(ctx, bus.RunStream)
		if err != nil {
			return err
		}
		w.logEnd = &bus.Msg{Seq: log.State.LastSeq, Time: log.State.LastTime}
	}
	if err := w.store.ProvisionOutbox(ctx); err != nil {
		return err
	}
	record, err := w.store.Endpoint(ctx, w.name)
	if err != nil && !errors.Is(err, bus.ErrNotFound) {
		return err
	}
	stored := record
	switch known := err == nil; {
	case known && record.Removed.IsZero(): // It goes on from its position.
	case known && time.Since(record.Removed) < keepPosition:
		record.Removed = time.Time{}
	default:
		record = kv.Endpoint{Name: w.name, Seq: w.logEnd.Seq, Time: w.logEnd.Time, Revision: record.Revision}
	}
	if record != stored {
		if err := w.store.SaveEndpoint(ctx, record); ignoreConflict(err) != nil { // After a conflict, another process has done it.
			return err
		}
	}
	w.logEnd = nil // If the record is lost later, the events since then must not be sent again.
	return nil
}

// markRemoved marks the stored endpoints that this process lacks, so that one which is put back much
// later is not sent all that it missed. A process that still serves one clears the mark at once.
func (n *Notifier) markRemoved(ctx context.Context) error {
	records, err := n.store.Endpoints(ctx)
	if err != nil {
		return err
	}
	for _, record := range records {
		for n.workers[record.Name] == nil && record.Removed.IsZero() {
			record.Removed = time.Now()
			err := n.store.SaveEndpoint(ctx, record)
			if errors.Is(err, bus.ErrConflict) { // Its collector has just moved on.
				record, err = n.store.Endpoint(ctx, record.Name)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// run serves the endpoint whenever it can get the lease, until ctx ends.
func (w *worker) run(ctx context.Context) {
	for failures := 0; ctx.Err() == nil; {
		var err error
		leaseErr := w.opts.Bus.Leases.With(ctx, "keel-notify-"+w.name, func(ctx context.Context) { err = w.serve(ctx) })
		err = errors.Join(err, ignoreConflict(leaseErr))
		if err == nil || ctx.Err() != nil {
			failures = 0
		} else {
			failures++
		}
		if failures%30 == 10 { // A change of leader fails a few.
			w.log.Warn("cannot work on an endpoint's deliveries, and will try again", "error", err)
		}
		_ = bus.Pause(ctx, time.Second) // The loop's condition sees that ctx has ended.
	}
}

// serve runs both loops until ctx ends, or the store fails one of them.
func (w *worker) serve(ctx context.Context) error {
	if err := w.register(ctx); err != nil {
		return err
	}
	loops, ctx := errgroup.WithContext(ctx)
	loops.Go(func() error { return w.collectLoop(ctx) })
	loops.Go(func() error { return w.sendLoop(ctx) })
	return loops.Wait()
}

func ignoreConflict(err error) error {
	if errors.Is(err, bus.ErrConflict) {
		return nil
	}
	return err
}
