package kv

import (
	"context"
	"errors"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// Snapshot names a point in a session. Turns never change, so it copies none.
type Snapshot struct {
	Name string    `json:"name"`
	Time time.Time `json:"time"`
	Tip
}

func snapshotKey(ref events.Ref, name string) key {
	return sessionKey(ref, "snapshot."+bus.Token(name))
}

// SaveSnapshot stores a snapshot, in place of any of its name.
func (s *Store) SaveSnapshot(ctx context.Context, ref events.Ref, snapshot Snapshot) error {
	return put(ctx, s, snapshotKey(ref, snapshot.Name), snapshot)
}

// Snapshots returns those of ref's session, oldest first.
func (s *Store) Snapshots(ctx context.Context, ref events.Ref) ([]Snapshot, error) {
	var all []Snapshot
	for msg, err := range s.bus.Walk(ctx, sessions.stream(), sessions.subject(snapshotKey(ref, "").name), 0) {
		if err != nil {
			return nil, err
		}
		snapshot, err := decode[Snapshot](ctx, s, msg)
		if err == nil {
			all = append(all, snapshot)
		} else if !errors.Is(err, bus.ErrNotFound) {
			return nil, err
		}
	}
	return all, nil
}
