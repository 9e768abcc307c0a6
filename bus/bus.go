package bus

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus/internal/inproc"
)

// requestTimeout bounds one round trip to the server.
const requestTimeout = 5 * time.Second

// Bus is Keel's view of one NATS account. It and its parts are safe for concurrent use.
type Bus struct {
	// Inbox holds the prompts that wait for their sessions.
	Inbox *Inbox
	// Queues gives workers their work.
	Queues *Queues
	// Runs holds the log of each run.
	Runs *Runs
	// Sessions holds the values of each session.
	Sessions *Sessions
	// Archive holds the older part of both, compressed.
	Archive *Archive
	// Blobs holds the payloads that are too large for a message.
	Blobs *Blobs
	// Tasks holds the output of background commands.
	Tasks *Tasks
	// Leases lets processes take turns.
	Leases *Leases
	// Requests sends and serves the requests that a runtime answers.
	Requests *Requests
	// Streams reads and writes any stream by name.
	Streams *Streams
	// Store creates Keel's streams, and watches their settings and capacity.
	Store *Store
	// Damage keeps the reports of what was found corrupt or lost.
	Damage *Damage
}

// Option configures a [Bus].
type Option func(*Bus)

// WithLogger makes the bus a worker's: it logs the requests that it drops, and logs and
// stores a [DamageReport] for each corrupt message that it meets. By default a bus does
// neither, since its NATS user may have no right to write.
func WithLogger(log *slog.Logger) Option {
	return func(b *Bus) { b.Damage.log, b.Requests.log, b.Store.log = log, log, log }
}

// WithMaxStore sets a storage limit in bytes that the account does not show, such as the
// server's own. The lower of the two applies. The default is 0, for none.
func WithMaxStore(bytes int64) Option {
	return func(b *Bus) { b.Store.maxStore = max(bytes, 0) }
}

// New returns the bus on a connection, which the caller still owns. It does no I/O: until
// [Store.Provision] has run once on the account, reads return [ErrNoStreams].
func New(nc *nats.Conn, opts ...Option) (*Bus, error) {
	js, err := jetstream.New(nc, jetstream.WithDefaultTimeout(requestTimeout))
	if err != nil {
		return nil, fmt.Errorf("use JetStream: %w", err)
	}
	embedded, _ := nc.Opts.InProcessServer.(*inproc.Link)
	streams := &Streams{nc: nc, js: js, embedded: embedded}
	requests := &Requests{nc: nc, log: slog.New(slog.DiscardHandler)}
	damage := &Damage{streams: streams}
	blobs := &Blobs{streams: streams}
	leases := &Leases{streams: streams}
	store := &Store{streams: streams, blobs: blobs, leases: leases, requests: requests, log: requests.log}
	inbox := &Inbox{streams: streams, blobs: blobs, requests: requests}
	archive := newArchive(streams, store, damage)
	runs := &Runs{streams: streams, archive: archive, blobs: blobs, inbox: inbox, requests: requests, damage: damage}
	archive.runs = runs
	b := &Bus{
		Inbox:    inbox,
		Queues:   &Queues{streams: streams, runs: runs, damage: damage},
		Runs:     runs,
		Sessions: &Sessions{streams: streams, archive: archive},
		Archive:  archive,
		Blobs:    blobs,
		Tasks:    &Tasks{streams: streams, store: store, requests: requests, damage: damage},
		Leases:   leases,
		Requests: requests,
		Streams:  streams,
		Store:    store,
		Damage:   damage,
	}
	for _, opt := range opts {
		opt(b)
	}
	return b, nil
}

// JetStream returns the JetStream context that the bus uses.
func (b *Bus) JetStream() jetstream.JetStream { return b.Streams.js }

// Flush returns once the server has seen all that was sent, subscriptions included.
func (b *Bus) Flush(ctx context.Context) error { return b.Streams.flush(ctx) }

func (s *Streams) flush(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return s.nc.FlushWithContext(ctx)
}

// StayConnected is a [nats.Option] that reconnects without limit, and leaves a server that
// has been silent for 10 to 15 seconds. A machine that loses power closes no connection,
// and by default nats.go would wait on it for up to six minutes.
func StayConnected(o *nats.Options) error {
	o.MaxReconnect, o.ReconnectWait, o.PingInterval = -1, 250*time.Millisecond, 5*time.Second
	return nil
}

// DelayRestart keeps a server that is embedded in this process from a planned restart, which would
// lose the reply to a request on nc, until done is called. It waits for one that is under way, and
// fails only if ctx ends. With any other server it does nothing.
func DelayRestart(ctx context.Context, nc *nats.Conn) (done func(), _ error) {
	if embedded, ok := nc.Opts.InProcessServer.(*inproc.Link); ok {
		return embedded.Requests.Begin(ctx)
	}
	return func() {}, nil
}

// Pause waits for d. If ctx ends first, it returns the cause.
func Pause(ctx context.Context, d time.Duration) error {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
