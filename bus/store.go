package bus

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// The streams that other packages name. The package comment lists them all.
const (
	// PromptStream holds the [Inbox].
	PromptStream = "KEEL_PROMPTS"
	// RunStream holds the log of every run.
	RunStream = "KEEL_RUNS"
	// ChunkStream holds the streamed pieces of answers for an hour. The log has each answer
	// whole, so nothing is lost with it.
	ChunkStream = "KEEL_CHUNKS"
	// EventStream holds the subjects that triggers watch and no other stream does.
	EventStream = "KEEL_EVENTS"
	// ProgressStream holds the checkpoints of the log's consumers, and the receipts of runs.
	ProgressStream = "KEEL_PROGRESS"
	// LeaseStream holds the [Leases].
	LeaseStream = "KV_KEEL_LEASES"
	// KeyStream holds the key that signs a trigger's reply subject.
	KeyStream = "KEEL_KEYS"
	// RestoreStream is empty, and exists only while a restore is unfinished.
	RestoreStream = "KEEL_RESTORE"
)

const (
	timerStream   = "KEEL_TIMERS"
	ticketStream  = "KEEL_TICKETS"
	damageStream  = "KEEL_ASIDE"
	sessionStream = "KV_KEEL_SESSIONS"
	blobBucket    = "KEEL_BLOBS"
)

// ErrRestoring means that a store is only partly restored.
var ErrRestoring = errors.New("a restore of this store has not finished; wait for it, or run kctl restore again")

// Store is Keel's streams as a whole. It creates them (this file), updates them (store_update.go), checks
// their settings (store_inspect.go) and format (store_format.go), and keeps them from filling up (store_capacity.go).
type Store struct {
	streams  *Streams
	blobs    *Blobs
	leases   *Leases
	requests *Requests
	log      *slog.Logger
	// maxStore is 0 unless a limit is known that the account does not show.
	maxStore int64
}

// Provision creates the streams that are missing, with a number of replicas. Those that exist
// keep their settings. A store of an earlier format gets this build's, after which earlier builds
// refuse it. It returns the errors of [Store.CheckServer], and [ErrRestoring].
// Processes may call it at the same time: [Unready] tells the errors that are worth a retry.
func (st *Store) Provision(ctx context.Context, replicas int) error {
	if err := st.CheckServer(ctx, replicas); err != nil {
		return err
	}
	unfinished, err := st.Restoring(ctx)
	if err != nil {
		return err
	}
	if unfinished {
		return ErrRestoring
	}
	if err := st.raiseFormat(ctx); err != nil {
		return err
	}
	if err := st.provisionKey(ctx, replicas); err != nil {
		return err
	}
	for _, config := range append(streamConfigs(replicas), leaseConfig(replicas), progressConfig(replicas), volumeConfig(0, replicas), directoryConfig(replicas)) {
		if err := st.EnsureStream(ctx, config); err != nil {
			return err
		}
	}
	_, err = st.blobs.open(ctx)
	if errors.Is(err, jetstream.ErrBucketNotFound) {
		_, err = st.streams.js.CreateObjectStore(ctx, jetstream.ObjectStoreConfig{
			Bucket: blobBucket, Description: "Payloads too large for a message", Replicas: replicas,
		})
	}
	if err != nil {
		return fmt.Errorf("create the object store %s: %w", blobBucket, err)
	}
	return nil
}

func streamConfigs(replicas int) []jetstream.StreamConfig {
	chunks := unflushed(jetstream.StreamConfig{
		Name:        ChunkStream,
		Description: "Streamed pieces of model answers, for an hour",
		Subjects:    []string{"keel.chunk.>"},
		AllowDirect: true,
		MaxAge:      time.Hour,
		MaxBytes:    128 << 20,
		Duplicates:  noDuplicateWindow,
		Replicas:    replicas,
		RePublish: &jetstream.RePublish{
			Source:      "keel.chunk.*.*.*.*",
			Destination: "keel.run.{{wildcard(2)}}.{{wildcard(3)}}.{{wildcard(1)}}.llm.chunk",
		},
	})
	return []jetstream.StreamConfig{chunks, damageConfig(replicas), longRunConfig(replicas), resultConfig(replicas), {
		Name:        PromptStream,
		Description: "Each session's inbox",
		Subjects:    []string{promptPrefix + ">"},
		AllowDirect: true,
		Discard:     jetstream.DiscardNew,
		Replicas:    replicas,
	}, {
		Name:        RunStream,
		Description: "The log of every run",
		Metadata:    map[string]string{FormatKey: strconv.Itoa(Format)},
		Subjects:    []string{"keel.log.>"},
		AllowDirect: true,
		Discard:     jetstream.DiscardNew,
		Duplicates:  noDuplicateWindow,
		Replicas:    replicas,
		// A subscriber to the stored subjects would also see rejected appends.
		RePublish: &jetstream.RePublish{
			Source:      "keel.log.*.*.*.>",
			Destination: "keel.run.{{wildcard(2)}}.{{wildcard(3)}}.{{wildcard(1)}}.>",
		},
	}, {
		Name:        ticketStream,
		Description: "Runs that wait for one of their agent's max_running slots",
		Subjects:    []string{ticketPrefix + ">"},
		Retention:   jetstream.WorkQueuePolicy,
		Replicas:    replicas,
	}, {
		Name:              timerStream,
		Description:       "Timers of waiting runs",
		Subjects:          []string{"keel.timer.>"},
		Retention:         jetstream.WorkQueuePolicy,
		AllowMsgSchedules: true,
		AllowRollup:       true,
		Replicas:          replicas,
	}}
}

// unflushed returns the settings of a stream whose messages are not worth a flush each.
// Only a lone stream can opt out of flushes, so a replicated one is kept in memory.
func unflushed(config jetstream.StreamConfig) jetstream.StreamConfig {
	if config.Replicas > 1 {
		config.Storage = jetstream.MemoryStorage
	} else {
		config.PersistMode = jetstream.AsyncPersistMode
	}
	return config
}

func progressConfig(replicas int) jetstream.StreamConfig {
	config := jetstream.StreamConfig{
		Name:        ProgressStream,
		Description: "How far the consumers of the log have got",
		Subjects:    []string{"keel.progress.>"},
		AllowDirect: true,
		MaxMsgs:     20_000,
		Replicas:    replicas,
	}
	if replicas <= 1 { // Only a lone stream can opt out of flushes.
		config.PersistMode = jetstream.AsyncPersistMode
	}
	return config
}

// provisionKey makes the signing key, unless there is one.
func (st *Store) provisionKey(ctx context.Context, replicas int) error {
	err := st.EnsureStream(ctx, jetstream.StreamConfig{
		Name:        KeyStream,
		Description: "The key that signs a trigger's reply subject",
		Subjects:    []string{keySubject},
		Replicas:    replicas,
	})
	if err != nil {
		return err
	}
	_, err = st.streams.Last(ctx, KeyStream, keySubject)
	if errors.Is(err, ErrNotFound) {
		_, err = st.streams.PublishGuarded(ctx, &nats.Msg{Subject: keySubject, Data: []byte(rand.Text())}, keySubject, 0)
	}
	if err != nil && !errors.Is(err, ErrConflict) {
		return fmt.Errorf("store the signing key: %w", err)
	}
	return nil
}

// EnsureStream creates a stream if it is missing, and leaves the settings of one that exists.
// It lowers a new stream's MaxBytes to a sixteenth of the store's limit, if that is less.
func (st *Store) EnsureStream(ctx context.Context, config jetstream.StreamConfig) error {
	_, err := st.streams.js.Stream(ctx, config.Name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		err = st.createStream(ctx, config)
	}
	if err != nil {
		return fmt.Errorf("create the stream %s: %w", config.Name, err)
	}
	return nil
}

func (st *Store) createStream(ctx context.Context, config jetstream.StreamConfig) error {
	defer st.LiftLimit()()
	if config.MaxBytes > 0 {
		// The server reserves a stream's limit at once, which a small store cannot spare.
		usage, err := st.accountUsage(ctx, config.Replicas)
		if err != nil {
			return err
		}
		config.MaxBytes = LowestLimit(config.MaxBytes, usage.Limit/int64(16*max(config.Replicas, 1)))
	}
	_, err := st.streams.js.CreateStream(ctx, config)
	return err
}

// LiftLimit takes away the embedded server's account limit until restore is called. The server
// refuses to create or update a stream while the streams' own limits add up to more than the
// account's, as they do on a nearly full disk. On any other server it does nothing.
func (st *Store) LiftLimit() (restore func()) {
	if st.streams.embedded == nil {
		return func() {}
	}
	return st.streams.embedded.Disk.LiftLimit()
}

// EnableGroupCommit has concurrent writes to the inbox, the log and the sessions share their
// flushes, on every bus that is connected to the server in this process. It is for an embedded
// server that flushes each write, and does nothing on an external one. The streams must exist.
func (st *Store) EnableGroupCommit(ctx context.Context) error {
	link := st.streams.embedded
	if link == nil {
		return nil
	}
	conns := map[string]*nats.Conn{}
	for _, name := range []string{PromptStream, RunStream, sessionStream} {
		nc, err := st.allowBatches(ctx, name)
		if err != nil {
			return fmt.Errorf("set up the stream %s: %w", name, err)
		}
		conns[name] = nc
	}
	link.EnableGroupCommit(conns)
	return nil
}

// allowBatches turns on a stream's atomic batches, and returns a connection for that stream alone.
func (st *Store) allowBatches(ctx context.Context, name string) (*nats.Conn, error) {
	err := st.UpdateStream(ctx, name, func(config *jetstream.StreamConfig) (bool, error) {
		allowed := config.AllowAtomicPublish
		config.AllowAtomicPublish = true
		return !allowed, nil
	})
	if err != nil {
		return nil, err
	}
	return nats.Connect("", nats.InProcessServer(st.streams.embedded), nats.Token(st.streams.nc.Opts.Token), StayConnected, nats.PingInterval(0))
}

// Ready returns an error unless the leaders of the inbox and the log answer now.
func (st *Store) Ready(ctx context.Context) error {
	if !st.streams.nc.IsConnected() {
		return errors.New("not connected to NATS")
	}
	for _, stream := range []string{PromptStream, RunStream} {
		if _, err := st.streams.Last(ctx, stream, "keel.none"); !errors.Is(err, ErrNotFound) {
			return fmt.Errorf("JetStream does not answer for %s: %w", stream, err)
		}
	}
	return nil
}

// Restoring reports whether a restore has begun and not finished.
func (st *Store) Restoring(ctx context.Context) (bool, error) {
	_, err := st.streams.js.Stream(ctx, RestoreStream)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return false, nil
	}
	return err == nil, err
}
