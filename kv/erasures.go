package kv

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

const erasing bucket = "KEEL_ERASING"

// Erasure is a request to erase a user or a tenant, and how far it has got.
type Erasure struct {
	ID string `json:"id"`
	// Of is the user, or with no user the whole tenant. It is emptied once only files are left to
	// wipe, so that the name is wiped with them.
	Of     events.Owner `json:"of"`
	Erased Erased       `json:"erased"`
	// Hash is of that name, and takes its place until the erasure has finished.
	Hash string `json:"hash,omitempty"`
	// Problem is why the runtime keeps failing to finish it.
	Problem  string    `json:"problem,omitempty"`
	Finished time.Time `json:"finished,omitzero"`
}

// Erased is what an erasure removed, or in a dry run would remove.
type Erased struct {
	// Sessions and Runs include those of sub-agents, forks and retries. A queued prompt counts as a run.
	Sessions int `json:"sessions"`
	Runs     int `json:"runs"`
	Notes    int `json:"notes"`
	Payloads int `json:"payloads"`
	// Events counts those in Keel's own stream that started the runs.
	Events int `json:"events"`
	// Folders counts those of files. A dry run does not look for them.
	Folders int `json:"folders"`
	// Wiped says that the embedded store's files were overwritten.
	Wiped bool `json:"wiped"`
	// OutOfReach says, for people, where some of the data may still be.
	OutOfReach []string `json:"out_of_reach"`
}

// SaveErasure stores an erasure in place of any with its id. The first creates the bucket.
func (s *Store) SaveErasure(ctx context.Context, e Erasure) error {
	if err := s.ensureLateBucket(ctx, erasing, "Requests to erase a user or a tenant"); err != nil {
		return err
	}
	return put(ctx, s, key{bucket: erasing, name: e.ID}, e)
}

// Erasure returns the erasure with an id, or [bus.ErrNotFound].
func (s *Store) Erasure(ctx context.Context, id string) (Erasure, error) {
	e, _, err := load[Erasure](ctx, s, key{bucket: erasing, name: id})
	return e, err
}

// Erasures returns those that are stored, finished or not.
func (s *Store) Erasures(ctx context.Context) ([]Erasure, error) {
	all, err := loadAll[Erasure](ctx, s, key{bucket: erasing, name: "*"})
	if errors.Is(err, bus.ErrNoStreams) {
		return nil, nil
	}
	return all, err
}

// RemoveErasure removes the record of an erasure.
func (s *Store) RemoveErasure(ctx context.Context, id string) error {
	return s.purgeKey(ctx, key{bucket: erasing, name: id})
}

// purgeKey removes a key that has been overwritten, so that no kill brings an older value back.
func (s *Store) purgeKey(ctx context.Context, k key) error {
	last, err := s.bus.Streams.Last(ctx, k.bucket.stream(), k.subject())
	if errors.Is(err, bus.ErrNotFound) || errors.Is(err, bus.ErrNoStreams) {
		return nil
	}
	if err != nil {
		return err
	}
	return s.bus.Streams.PurgeKey(ctx, k.bucket.stream(), last)
}

// Specs returns every pinned agent, by its hash.
func (s *Store) Specs(ctx context.Context) (map[string]events.AgentSpec, error) {
	all := map[string]events.AgentSpec{}
	for c, err := range changes[events.AgentSpec](ctx, s, specs, 0) {
		if err != nil {
			return nil, err
		}
		if !c.Removed {
			all[c.Key[len(specs.subject("")):]] = c.Value
		}
	}
	return all, nil
}

// RemoveSpec removes a pinned agent. No run that stays may name it.
func (s *Store) RemoveSpec(ctx context.Context, hash string) error {
	return s.bus.Streams.Purge(ctx, specs.stream(), specs.subject(hash), 0)
}

// ensureLateBucket creates a bucket that most stores never need, if it is missing.
func (s *Store) ensureLateBucket(ctx context.Context, b bucket, description string) error {
	replicas, err := s.replicas(ctx)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return bus.ErrNoStreams
	}
	if err != nil {
		return err
	}
	return s.ensureBucket(ctx, jetstream.KeyValueConfig{Bucket: string(b), Description: description, Replicas: replicas})
}
