package kv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/cache"
)

type bucket string

const (
	sessions   bucket = "KEEL_SESSIONS"
	specs      bucket = "KEEL_SPECS"
	registry   bucket = "KEEL_REGISTRY"
	agreed     bucket = "KEEL_AGREED"
	rates      bucket = "KEEL_RATES"
	triggers   bucket = "KEEL_TRIGGERS"
	waits      bucket = "KEEL_WAITS"
	deliveries bucket = "KEEL_DELIVERIES"
	// mcpChanges is a bucket of its own because its values may hold secrets, which clients must not read.
	mcpChanges bucket = "KEEL_MCP"
)

func (b bucket) stream() string            { return "KV_" + string(b) }
func (b bucket) subject(key string) string { return "$KV." + string(b) + "." + key }

// Store reads and writes the buckets. It is safe for concurrent use. All its reads go to a
// bucket's leader, which nats.go's KeyValue cannot promise, so they see every acknowledged write.
type Store struct {
	bus       *bus.Bus
	reserving rateLocks
	turns     *cache.Cache[string, Turn]
	// readUsageBlob says that there may be work for [Store.TidyUsage].
	readUsageBlob atomic.Bool
}

// New returns the store on a bus. It does no I/O.
func New(b *bus.Bus) *Store {
	return &Store{bus: b, turns: cache.New[string, Turn](turnCacheBytes)}
}

// Provision creates the buckets that every runtime needs, if they are missing. Those that exist
// keep their settings.
func (s *Store) Provision(ctx context.Context, replicas int) error {
	for _, config := range []jetstream.KeyValueConfig{
		{Bucket: string(sessions), Description: "Each session's head, turns and snapshots"},
		{Bucket: string(specs), Description: "Agents as runs pinned them, by hash"},
		{Bucket: string(registry), Description: "What the live workers can run", TTL: 3 * AdvertiseEvery,
			RePublish: &jetstream.RePublish{Source: registry.subject(">"), Destination: advertised, HeadersOnly: true}},
		{Bucket: string(agreed), Description: "Which call each unnamed answer was for, the runs of each chain of triggers, and the requests that an SDK may repeat", TTL: 24 * time.Hour},
		{Bucket: string(rates), Description: "Each provider's next free turn"},
		{Bucket: string(usage), Description: "The totals of runs, tokens and dollars, and the runs under each quota"},
	} {
		config.Replicas = replicas
		if err := s.ensureBucket(ctx, config); err != nil {
			return err
		}
	}
	return s.bus.Archive.Realign(ctx)
}

func (s *Store) ensureBucket(ctx context.Context, config jetstream.KeyValueConfig) error {
	_, err := s.bus.JetStream().KeyValue(ctx, config.Bucket)
	if errors.Is(err, jetstream.ErrBucketNotFound) {
		defer s.bus.Store.LiftLimit()() // A nearly full store would refuse a new bucket.
		_, err = s.bus.JetStream().CreateKeyValue(ctx, config)
	}
	if err != nil {
		return fmt.Errorf("create the bucket %s: %w", config.Bucket, err)
	}
	return nil
}

// replicas is how many the sessions have, and so how many a bucket that is created late gets.
func (s *Store) replicas(ctx context.Context) (int, error) {
	model, err := s.bus.JetStream().Stream(ctx, sessions.stream())
	if err != nil {
		return 0, err
	}
	return model.CachedInfo().Config.Replicas, nil
}

// valueFormat is the version of the values that this build writes, and the newest that it reads. It
// is apart from [bus.Format], since a client writes values into stores that no runtime has upgraded.
const valueFormat = 1

// envelope is every stored value: the value itself, or a reference if it is large.
type envelope struct {
	Format int                `json:"format"`
	Value  msgpack.RawMessage `json:"value,omitempty"`
	Ref    string             `json:"ref,omitempty"`
}

// key names a value in a bucket, and the session that owns its blob if it is large.
type key struct {
	bucket bucket
	name   string
	owner  events.Ref
}

func (k key) subject() string { return k.bucket.subject(k.name) }

// load returns a value and its revision. With [bus.ErrNotFound] it returns the revision that a
// new value must follow, which is not 0 if the key was deleted.
func load[T any](ctx context.Context, s *Store, k key) (value T, revision uint64, err error) {
	var msg bus.Msg
	if k.bucket == sessions { // Only its values are ever sealed.
		msg, err = s.bus.Sessions.Get(ctx, k.subject())
	} else {
		msg, err = s.bus.Streams.Last(ctx, k.bucket.stream(), k.subject())
	}
	if err != nil {
		return value, 0, err
	}
	value, err = decode[T](ctx, s, msg)
	return value, msg.Seq, err
}

// loadAll returns the values whose keys match a pattern, in the order of their last writes.
func loadAll[T any](ctx context.Context, s *Store, pattern key) ([]T, error) {
	var all []T
	values := s.bus.Streams.Walk(ctx, pattern.bucket.stream(), pattern.subject(), 0)
	if pattern.bucket == sessions {
		values = s.bus.Sessions.List(ctx, pattern.subject())
	}
	for msg, err := range values {
		if err != nil {
			return nil, err
		}
		value, err := decode[T](ctx, s, msg)
		if errors.Is(err, bus.ErrNotFound) {
			continue
		}
		if err != nil {
			return nil, err
		}
		all = append(all, value)
	}
	return all, nil
}

// swap stores a value if the key is still at revision, and otherwise returns [bus.ErrConflict].
// The messages before it are stored first, or with it.
func swap[T any](ctx context.Context, s *Store, k key, value T, revision uint64, before ...*nats.Msg) (uint64, error) {
	msg, err := encode(ctx, s, k, value)
	if err != nil {
		return 0, err
	}
	if k.bucket == sessions {
		return s.bus.Sessions.Swap(ctx, msg, revision, before...)
	}
	return s.bus.Streams.Swap(ctx, k.bucket.stream(), msg, revision, before...)
}

// put stores a value with no guard, so the last write wins.
func put[T any](ctx context.Context, s *Store, k key, value T) error {
	msg, err := encode(ctx, s, k, value)
	if err != nil {
		return err
	}
	if _, err := s.bus.JetStream().PublishMsg(ctx, msg); err != nil {
		return fmt.Errorf("write %s in %s: %w", k.name, k.bucket, err)
	}
	return nil
}

func encode[T any](ctx context.Context, s *Store, k key, value T) (*nats.Msg, error) {
	env := envelope{Format: valueFormat}
	packed, err := marshal(value)
	if err != nil {
		return nil, err
	}
	if len(packed) <= bus.MaxInline {
		env.Value = packed
	} else {
		env.Ref, err = s.bus.Blobs.Put(ctx, k.owner, packed)
		if err != nil {
			return nil, err
		}
	}
	data, err := marshal(env)
	return &nats.Msg{Subject: k.subject(), Data: data}, err
}

func decode[T any](ctx context.Context, s *Store, msg bus.Msg) (value T, err error) {
	if len(msg.Data) == 0 {
		return value, bus.ErrNotFound // The marker that deleting a key leaves.
	}
	var env envelope
	err = unmarshal(msg.Data, &env)
	if err == nil && env.Format > valueFormat {
		return value, fmt.Errorf("read %s: format %d was %w", msg.Subject, env.Format, bus.ErrNewerFormat)
	}
	if err == nil && env.Ref != "" {
		env.Value, err = s.bus.Blobs.Get(ctx, env.Ref)
		if strings.HasPrefix(msg.Subject, usage.subject("")) {
			s.readUsageBlob.Store(true)
			if errors.Is(err, bus.ErrUnreadable) {
				return decodeSuccessor[T](ctx, s, msg, err)
			}
		}
		if err != nil && !errors.Is(err, bus.ErrUnreadable) {
			return value, fmt.Errorf("read %s: %w", msg.Subject, err)
		}
	}
	if err == nil {
		err = unmarshal(env.Value, &value)
	}
	if err != nil {
		return *new(T), s.reportCorrupt(ctx, msg, err)
	}
	return value, nil
}

// Fields have the names that they have in events.
const fieldTag = "json"

func marshal[T any](value T) ([]byte, error) {
	var buf bytes.Buffer
	enc := msgpack.NewEncoder(&buf)
	enc.SetCustomStructTag(fieldTag)
	enc.SetSortMapKeys(true)
	enc.UseCompactInts(true)
	err := enc.Encode(value)
	return buf.Bytes(), err
}

// unmarshal turns corrupt bytes into an error. The library alone allocates a list as long as
// its header says, whatever follows, and panics on a null where a time belongs.
func unmarshal[T any](data []byte, into *T) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("msgpack: %v", p)
		}
	}()
	source := bytes.NewReader(data)
	dec := msgpack.NewDecoder(source)
	if err := dec.Skip(); err != nil {
		return err
	}
	source.Reset(data)
	dec.SetCustomStructTag(fieldTag)
	return dec.Decode(into)
}
