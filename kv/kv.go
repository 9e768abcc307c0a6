// Package kv holds what Keel keeps in JetStream key-value buckets: sessions,
// pinned agents, advertisements and rate limits. Values are msgpack, with a
// format version.
package kv

import (
	"context"
	"errors"
	"fmt"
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
	sessions bucket = "KEEL_SESSIONS"
	specs    bucket = "KEEL_SPECS"
	registry bucket = "KEEL_REGISTRY"
	agreed   bucket = "KEEL_AGREED"
	rates    bucket = "KEEL_RATES"
)

func (b bucket) stream() string            { return "KV_" + string(b) }
func (b bucket) subject(key string) string { return "$KV." + string(b) + "." + key }

// Store reads and writes the buckets. All its reads go to a bucket's leader,
// which nats.go's KeyValue cannot promise.
type Store struct {
	bus       *bus.Bus
	reserving rateLocks
	turns     *cache.Cache[string, Turn]
}

// New returns the store on a bus. It does no I/O.
func New(b *bus.Bus) *Store {
	return &Store{bus: b, turns: cache.New[string, Turn](turnCacheBytes)}
}

// Provision creates the buckets that are missing. Those that exist keep their settings.
func (s *Store) Provision(ctx context.Context, replicas int) error {
	for _, config := range []jetstream.KeyValueConfig{
		{Bucket: string(sessions), Description: "Each session's head, turns and snapshots"},
		{Bucket: string(specs), Description: "Agents as runs pinned them, by hash"},
		{Bucket: string(registry), Description: "What the live workers can run", TTL: 3 * AdvertiseEvery,
			RePublish: &jetstream.RePublish{Source: registry.subject(">"), Destination: advertised, HeadersOnly: true}},
		{Bucket: string(agreed), Description: "Which call each unnamed answer was for, and the runs of each chain of triggers", TTL: 24 * time.Hour},
		{Bucket: string(rates), Description: "Each provider's next free turn"},
	} {
		config.Replicas = replicas
		if err := s.ensureBucket(ctx, config); err != nil {
			return err
		}
	}
	return nil
}

// ShareFlushes is [bus.Bus.ShareFlushes] for all that each run writes to.
func (s *Store) ShareFlushes(ctx context.Context, prepare bus.Preparer) error {
	return s.bus.ShareFlushes(ctx, prepare, sessions.stream())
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

// envelope is every stored value: the value itself, or a reference if it is large.
type envelope struct {
	Format int                `json:"format"`
	Value  msgpack.RawMessage `json:"value,omitempty"`
	Ref    string             `json:"ref,omitempty"`
}

// key is a place in a bucket, and the session that any large value there belongs to.
type key struct {
	bucket bucket
	name   string
	owner  events.Ref
}

// load returns a value and its revision, or [bus.ErrNotFound] with the revision
// that a new value must follow.
func load[T any](ctx context.Context, s *Store, k key) (value T, revision uint64, err error) {
	msg, err := s.bus.Last(ctx, k.bucket.stream(), k.bucket.subject(k.name))
	if err != nil {
		return value, 0, err
	}
	value, err = decode[T](ctx, s, msg)
	return value, msg.Seq, err
}

func decode[T any](ctx context.Context, s *Store, msg bus.Msg) (value T, err error) {
	if len(msg.Data) == 0 {
		return value, bus.ErrNotFound // The marker that deleting a key leaves.
	}
	var env envelope
	err = unmarshal(msg.Data, &env)
	if err == nil && env.Format > bus.Format {
		return value, fmt.Errorf("read %s: format %d was %w", msg.Subject, env.Format, bus.ErrNewerFormat)
	}
	if err == nil && env.Ref != "" {
		if env.Value, err = s.bus.Blobs.Get(ctx, env.Ref); err != nil && !errors.Is(err, bus.ErrUnreadable) {
			return value, fmt.Errorf("read %s: %w", msg.Subject, err)
		}
	}
	if err == nil {
		err = unmarshal(env.Value, &value)
	}
	if err != nil {
		return *new(T), s.setAside(ctx, msg, err)
	}
	return value, nil
}

// swap stores a value if the key is still at revision, and otherwise returns [bus.ErrConflict].
// The messages before it are stored first, or with it.
func swap[T any](ctx context.Context, s *Store, k key, value T, revision uint64, before ...*nats.Msg) (uint64, error) {
	msg, err := encode(ctx, s, k, value)
	if err != nil {
		return 0, err
	}
	return s.bus.Swap(ctx, k.bucket.stream(), msg, revision, before...)
}

// put stores a value that is the same whoever writes it.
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
	env := envelope{Format: bus.Format}
	packed, err := marshal(value)
	if err != nil {
		return nil, err
	}
	if len(packed) <= bus.MaxInline {
		env.Value = packed
	} else if env.Ref, err = s.bus.Blobs.Put(ctx, k.owner, packed); err != nil {
		return nil, err
	}
	data, err := marshal(env)
	return &nats.Msg{Subject: k.bucket.subject(k.name), Data: data}, err
}
