package kv

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

const (
	triggers bucket = "KEEL_TRIGGERS"
	waits    bucket = "KEEL_WAITS"
)

// markerTTL is how long a reader has to learn that a key was removed.
const markerTTL = 10 * time.Minute

// Trigger is a skill's trigger, or a wait_on pattern, as all processes share it.
type Trigger struct {
	ID string `json:"id"`
	Definition
	Progress
	Paused bool `json:"paused"`
	// SavedAt is when its definition was saved, if a running process saw that happen.
	// A new subject or schedule begins there, and not when the process came to arm it.
	SavedAt time.Time `json:"saved_at"`
	// Former is its place on the subject that an edit took away while events waited there.
	// An edit before FormerUntil that brings that subject back goes on from it.
	Former      bus.Place `json:"former"`
	FormerUntil time.Time `json:"former_until"`
	// Problem is why it is not running.
	Problem string `json:"problem"`
	// StreamLost is when the user's stream that it read was found to be gone.
	StreamLost time.Time `json:"stream_lost"`
	// RetireAt is set while no process has it. It is then forgotten.
	RetireAt time.Time `json:"retire_at"`
}

// Definition is what a trigger's author wrote.
type Definition struct {
	Type    string `json:"type"`
	Subject string `json:"subject"`
	Cron    string `json:"cron"`
	Agent   string `json:"agent"`
	// Source is all of it, as JSON.
	Source string `json:"source"`
}

// Progress is what a trigger has done. Its place and its counts are stored
// together, so a crash counts no event twice.
type Progress struct {
	Place       bus.Place `json:"place"`
	NextTick    time.Time `json:"next_tick"`
	Fired       uint64    `json:"fired"`
	Filtered    uint64    `json:"filtered"`
	Errors      uint64    `json:"errors"`
	LastError   string    `json:"last_error"`
	LastErrorAt time.Time `json:"last_error_at"`
	// RateSpent is when the runs so far will have been paid for at the trigger's rate.
	RateSpent time.Time `json:"rate_spent"`
}

// TriggerName is the name of a trigger's key, lease and consumer.
func TriggerName(id string) string {
	return "keel-trigger-" + text.Prefix(bus.Escape(id), 48) + "-" + naming.Digest(id)[:10]
}

func triggerKey(id string) key { return key{bucket: triggers, name: TriggerName(id)} }

// ProvisionTriggers creates the buckets of triggers and waits, if they are missing.
func (s *Store) ProvisionTriggers(ctx context.Context, replicas int) error {
	for _, config := range []jetstream.KeyValueConfig{
		{Bucket: string(triggers), Description: "Each trigger's place and counts"},
		{Bucket: string(waits), Description: "The events that runs wait for"},
	} {
		config.Replicas, config.LimitMarkerTTL = replicas, markerTTL
		if err := s.ensureBucket(ctx, config); err != nil {
			return err
		}
	}
	return s.provisionLeases(ctx, replicas)
}

// Trigger returns a trigger, or [bus.ErrNotFound].
func (s *Store) Trigger(ctx context.Context, id string) (Trigger, error) {
	t, _, err := load[Trigger](ctx, s, triggerKey(id))
	return t, err
}

// Triggers returns them all.
func (s *Store) Triggers(ctx context.Context) ([]Trigger, error) {
	byKey := map[string]Trigger{}
	// One that is written meanwhile moves past the end of a walk, so walk until nothing has moved.
	for revision, moved := uint64(0), true; moved; {
		moved = false
		for c, err := range changes[Trigger](ctx, s, triggers, revision) {
			if err != nil {
				return nil, err
			}
			if byKey[c.Key] = c.Value; c.Removed {
				delete(byKey, c.Key)
			}
			revision, moved = c.Revision, true
		}
	}
	return slices.SortedFunc(maps.Values(byKey), func(a, b Trigger) int { return cmp.Compare(a.ID, b.ID) }), nil
}

// UpdateTrigger applies a change, again if another write came first, and returns
// the result. A new trigger is given as the zero value, and one left so is removed.
// One that is unreadable is given as new but paused, since it may have been.
func (s *Store) UpdateTrigger(ctx context.Context, id string, change func(*Trigger) error) (Trigger, error) {
	k := triggerKey(id)
	for {
		before, revision, err := load[Trigger](ctx, s, k)
		if err != nil && !errors.Is(err, bus.ErrNotFound) {
			return Trigger{}, err
		}
		if errors.Is(err, bus.ErrUnreadable) {
			before.Paused, before.LastErrorAt = true, time.Now()
			before.LastError = "its record was unreadable, so it was paused and counts from 0 again; kctl triggers resume has it go on"
		}
		after := before
		if err := change(&after); err != nil || after == before {
			return before, err
		}
		if after.ID == "" {
			_, err = s.bus.PublishGuarded(ctx, removal(k), k.bucket.subject(k.name), revision)
		} else {
			_, err = swap(ctx, s, k, after, revision)
		}
		if !errors.Is(err, bus.ErrConflict) {
			return after, err
		}
	}
}

// removal is the marker that removes a key, and later itself.
func removal(k key) *nats.Msg {
	return &nats.Msg{Subject: k.bucket.subject(k.name), Header: nats.Header{
		"KV-Operation": {"PURGE"}, jetstream.MsgTTLHeader: {markerTTL.String()},
	}}
}

// Change is the newest write to a key.
type Change[T any] struct {
	Key      string
	Revision uint64
	Value    T
	Removed  bool
}

// changes yields the writes after a revision.
func changes[T any](ctx context.Context, s *Store, b bucket, after uint64) iter.Seq2[Change[T], error] {
	return func(yield func(Change[T], error) bool) {
		for msg, err := range s.bus.Walk(ctx, b.stream(), b.subject(">"), after) {
			c := Change[T]{Key: msg.Subject, Revision: msg.Seq}
			if err == nil {
				c.Value, err = decode[T](ctx, s, msg)
			}
			if c.Removed = errors.Is(err, bus.ErrNotFound); c.Removed {
				err = nil
			}
			if !yield(c, err) || err != nil {
				return
			}
		}
	}
}
