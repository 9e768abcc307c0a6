package kv

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
)

const leases bucket = "KEEL_LEASES"

// leaseTTL is how long a silent process keeps a lease, by the server's clock.
const leaseTTL = bus.AckWait

// provisionLeases makes the bucket as a stream, which alone can opt out of a flush for each renewal.
func (s *Store) provisionLeases(ctx context.Context, replicas int) error {
	config := jetstream.StreamConfig{
		Name: leases.stream(), Description: "Which process runs each trigger", Subjects: []string{leases.subject(">")},
		MaxMsgsPerSubject: 1, MaxAge: leaseTTL, Replicas: replicas,
	}
	if replicas > 1 {
		config.Storage = jetstream.MemoryStorage
	} else {
		config.PersistMode = jetstream.AsyncPersistMode
	}
	return s.bus.Store.EnsureStream(ctx, config)
}

// Leased reports whether some process holds a lease.
func (s *Store) Leased(ctx context.Context, name string) (bool, error) {
	held, _, err := load[bool](ctx, s, key{bucket: leases, name: name})
	if errors.Is(err, bus.ErrNotFound) {
		return false, nil
	}
	return held, err
}

// Hold takes a lease and calls work, whose context ends if the lease is lost. It
// returns [bus.ErrConflict] if another has the lease. A frozen process learns of a
// loss late, so a lease only saves effort: work must be safe to do twice at once.
func (s *Store) Hold(ctx context.Context, name string, work func(context.Context)) error {
	k := key{bucket: leases, name: name}
	taken, revision, err := load[bool](ctx, s, k)
	if taken || err != nil && !errors.Is(err, bus.ErrNotFound) {
		return cmp.Or(err, bus.ErrConflict)
	}
	if revision, err = s.writeLease(ctx, k, true, revision); err != nil {
		return err
	}
	held, end := context.WithCancel(ctx)
	var working sync.WaitGroup
	working.Go(func() { defer end(); work(held) })
	for err == nil && bus.Pause(held, leaseTTL/4) == nil {
		revision, err = s.writeLease(ctx, k, true, revision)
	}
	end()
	working.Wait()
	if err == nil {
		_, err = s.writeLease(ctx, k, false, revision)
	}
	return err
}

// writeLease outlasts ctx, so that a process that stops knows its revision and can give the lease back.
func (s *Store) writeLease(ctx context.Context, k key, held bool, revision uint64) (uint64, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaseTTL/2)
	defer cancel()
	return swap(ctx, s, k, held, revision)
}
