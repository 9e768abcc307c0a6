// Package bus is how Keel uses NATS: its subjects and streams, the guarded append
// that keeps a run's log exactly-once, and the reading and consuming of that log.
package bus

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// requestTimeout bounds one round trip to the server.
const requestTimeout = 5 * time.Second

var (
	// ErrNotFound means that no stored message matches.
	ErrNotFound = errors.New("not found")
	// ErrConflict means that a guarded write lost to another. Read, and decide again.
	ErrConflict = errors.New("another write came first")
	// ErrBehind means that a stream's leader has yet to store what a replica delivered.
	ErrBehind = errors.New("the stream's leader is behind")
	// ErrNoStreams means that no runtime has ever started on this NATS account.
	ErrNoStreams = errors.New("this NATS server has no Keel streams")
	// ErrUnknownRun means that a run is neither in the log nor queued.
	ErrUnknownRun = errors.New("no such run")
)

// Bus is Keel's view of one NATS account. It is safe for concurrent use.
type Bus struct {
	Runs    Runs
	Inbox   Inbox
	Queues  Queues
	Blobs   Blobs
	Tasks   Tasks
	Sources Sources
	Store   Store

	nc *nats.Conn
	js jetstream.JetStream
	// reports is nil unless the bus is a worker's.
	reports *slog.Logger
	// maxStore is 0 unless a limit is known that the account does not show.
	maxStore int64

	// local is nil unless the server is the embedded one, which has no replicas.
	local *Local

	queued inboxIndex
	// reserved is nil until a worker has started on the bus.
	reserved atomic.Pointer[Reserver]
	// serving holds the dispatcher of each subscription that serves requests.
	serving sync.Map
	feeds   feeds

	mu    sync.Mutex
	blobs jetstream.ObjectStore
}

// New returns the bus on a connection. It does no I/O.
func New(nc *nats.Conn) (*Bus, error) {
	js, err := jetstream.New(nc, jetstream.WithDefaultTimeout(requestTimeout))
	if err != nil {
		return nil, fmt.Errorf("use JetStream: %w", err)
	}
	local, _ := nc.Opts.InProcessServer.(*Local)
	b := &Bus{nc: nc, js: js, local: local}
	b.Runs, b.Inbox, b.Queues, b.Blobs = Runs{b}, Inbox{b}, Queues{b}, Blobs{b}
	b.Tasks, b.Sources, b.Store = Tasks{b}, Sources{b}, Store{b}
	return b, nil
}

// Runs is the logs of runs: their guarded append, and the ways to read and follow them.
type Runs struct{ bus *Bus }

// Inbox is the prompts that wait for their sessions.
type Inbox struct{ bus *Bus }

// Queues is the durable consumers that give workers their work.
type Queues struct{ bus *Bus }

// Blobs is the payloads that are too large for a message.
type Blobs struct{ bus *Bus }

// Tasks is the output of background commands.
type Tasks struct{ bus *Bus }

// Sources is the streams that triggers read.
type Sources struct{ bus *Bus }

// Store is Keel's streams as a whole: their creation, room and health.
type Store struct{ bus *Bus }

// JetStream returns the JetStream context that the bus uses.
func (b *Bus) JetStream() jetstream.JetStream { return b.js }

// Flush returns once the server has seen all that was sent, subscriptions included.
func (b *Bus) Flush(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return b.nc.FlushWithContext(ctx)
}

// Pause waits for d, or returns early with the reason that ctx ended.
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

func (b *Bus) publish(ctx context.Context, msg *nats.Msg, opts ...jetstream.PublishOpt) (*jetstream.PubAck, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return b.js.PublishMsg(ctx, msg, opts...)
}

func errorCode(err error) jetstream.ErrorCode {
	if apiErr, ok := errors.AsType[*jetstream.APIError](err); ok {
		return apiErr.ErrorCode
	}
	return 0
}

// errDuplicateInFlight is a replicated stream's answer while it stores another message with the same id.
const errDuplicateInFlight jetstream.ErrorCode = 10158

// passing reports whether err is what a restart, a change of leader or a rival's write causes.
func passing(err error) bool {
	if apiErr, ok := errors.AsType[*jetstream.APIError](err); ok {
		return apiErr.Code == 503 || apiErr.ErrorCode == errDuplicateInFlight
	}
	return errors.Is(err, context.DeadlineExceeded) || errors.Is(err, nats.ErrTimeout) ||
		errors.Is(err, nats.ErrNoResponders) || errors.Is(err, jetstream.ErrNoStreamResponse)
}
