package kv

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// markerTTL is how long a reader has to learn that a key was removed.
const markerTTL = 10 * time.Minute

// Trigger is the record of a skill's trigger, or of a wait_on pattern, that all processes share.
type Trigger struct {
	ID string `json:"id"`
	Definition
	Progress
	Paused bool `json:"paused"`
	// SavedAt is when its definition was saved, if a running process saw that happen.
	// A new subject or schedule begins there, and not when the process came to arm it.
	SavedAt time.Time `json:"saved_at"`
	// Former is its position on the subject that an edit took away while events waited there.
	// An edit before FormerUntil that brings that subject back resumes from it.
	Former      Position  `json:"former"`
	FormerUntil time.Time `json:"former_until"`
	// Problem is why it is not running.
	Problem string `json:"problem"`
	// StreamLost is when the user's stream that it read was found to be gone.
	StreamLost time.Time `json:"stream_lost"`
	// RetireAt is set while no process has it. After that time it is removed.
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

// Progress is what a trigger has done. Its position and its counts are stored together, so a
// crash counts no event twice.
type Progress struct {
	Position    Position  `json:"place"`
	NextTick    time.Time `json:"next_tick"`
	Fired       uint64    `json:"fired"`
	Filtered    uint64    `json:"filtered"`
	Errors      uint64    `json:"errors"`
	LastError   string    `json:"last_error"`
	LastErrorAt time.Time `json:"last_error_at"`
	// RateSpent is when the runs so far will have been paid for at the trigger's rate.
	RateSpent time.Time `json:"rate_spent"`
	// Waiting counts the events in its Batches, and NextBatch is when the first open one is due.
	Waiting   int       `json:"waiting,omitempty"`
	Batches   int       `json:"batches,omitempty"`
	NextBatch time.Time `json:"next_batch"`
	// LastBatch is the prompt's id of the latest batch that has been counted.
	LastBatch string `json:"last_batch,omitempty"`
	// BatchAdded is when an edit gave the trigger its batch, until it has dealt with its first event since.
	BatchAdded time.Time `json:"batch_added,omitzero"`
}

// Position is how far a pattern has been read in a stream.
type Position struct {
	Pattern string `json:"pattern"`
	Stream  string `json:"stream"`
	// Created tells the stream from an earlier one of its name.
	Created time.Time `json:"created"`
	// Seq is the last message that has been handled.
	Seq uint64 `json:"seq"`
	// Time, by the server's clock, finds the position again in another stream.
	Time time.Time `json:"time"`
}

// SameStream reports whether the sequences of two positions can be compared.
func (p Position) SameStream(other Position) bool {
	return p.Stream == other.Stream && p.Created.Equal(other.Created)
}

// TriggerName returns the name of a trigger's key, lease and consumer.
func TriggerName(id string) string {
	return "keel-trigger-" + text.Prefix(naming.Escape(id), 48) + "-" + naming.Digest(id)[:10]
}

func triggerKey(id string) key { return key{bucket: triggers, name: TriggerName(id)} }

// ProvisionTriggers creates the buckets of triggers and waits, if they are missing.
func (s *Store) ProvisionTriggers(ctx context.Context, replicas int) error {
	for _, config := range []jetstream.KeyValueConfig{
		{Bucket: string(triggers), Description: "Each trigger's position and counts"},
		{Bucket: string(waits), Description: "The events that runs wait for"},
	} {
		config.Replicas, config.LimitMarkerTTL = replicas, markerTTL
		if err := s.ensureBucket(ctx, config); err != nil {
			return err
		}
	}
	return nil
}

// Trigger returns a trigger, or [bus.ErrNotFound].
func (s *Store) Trigger(ctx context.Context, id string) (Trigger, error) {
	t, _, err := load[Trigger](ctx, s, triggerKey(id))
	return t, err
}

// Triggers returns all triggers, sorted by id.
func (s *Store) Triggers(ctx context.Context) ([]Trigger, error) {
	byKey := map[string]Trigger{}
	// One that is written meanwhile moves past the end of a walk, so walk until nothing has moved.
	for revision, moved := uint64(0), true; moved; {
		moved = false
		for c, err := range changes[Trigger](ctx, s, triggers, revision) {
			if err != nil {
				return nil, err
			}
			byKey[c.Key] = c.Value
			if c.Removed {
				delete(byKey, c.Key)
			}
			revision, moved = c.Revision, true
		}
	}
	return slices.SortedFunc(maps.Values(byKey), func(a, b Trigger) int { return cmp.Compare(a.ID, b.ID) }), nil
}

// UpdateTrigger applies change to a trigger, stores the result and returns it. It calls change
// again if another write came first, and stores nothing if change fails or changes nothing.
//
// A trigger that does not exist is passed as the zero value, and one that is left with no ID
// is removed. One that is corrupt is passed as new but paused, since it may have been paused.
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
		err = change(&after)
		if err != nil || after == before {
			return before, err
		}
		if after.ID == "" {
			_, err = s.bus.Streams.PublishGuarded(ctx, removal(k), k.subject(), revision)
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
	return &nats.Msg{Subject: k.subject(), Header: nats.Header{
		"KV-Operation": {"PURGE"}, jetstream.MsgTTLHeader: {markerTTL.String()},
	}}
}

// Change is the newest write to a key. Value is zero if the key was Removed.
type Change[T any] struct {
	Key      string
	Revision uint64
	// Time is when it was stored, by the server's clock.
	Time    time.Time
	Value   T
	Removed bool
}

// changes yields the writes after a revision.
func changes[T any](ctx context.Context, s *Store, b bucket, after uint64) iter.Seq2[Change[T], error] {
	return decodeChanges[T](ctx, s, s.bus.Streams.Walk(ctx, b.stream(), b.subject(">"), after))
}

// scanChanges is [changes] for the keys that match a pattern. It reads until there is no more,
// so it does not miss a key that is written meanwhile, and may yield that one twice.
func scanChanges[T any](ctx context.Context, s *Store, pattern key, after uint64) iter.Seq2[Change[T], error] {
	return decodeChanges[T](ctx, s, s.bus.Streams.Scan(ctx, pattern.bucket.stream(), pattern.subject(), after))
}

func decodeChanges[T any](ctx context.Context, s *Store, writes iter.Seq2[bus.Msg, error]) iter.Seq2[Change[T], error] {
	return func(yield func(Change[T], error) bool) {
		for msg, err := range writes {
			c := Change[T]{Key: msg.Subject, Revision: msg.Seq, Time: msg.Time}
			if err == nil {
				c.Value, err = decode[T](ctx, s, msg)
			}
			if errors.Is(err, bus.ErrNotFound) {
				c.Removed, err = true, nil
			}
			if !yield(c, err) || err != nil {
				return
			}
		}
	}
}

// Wait is a call of wait_for_event that has no result yet, or the void_on of an approval.
type Wait struct {
	Run     string `json:"run"`
	CallID  string `json:"call_id"`
	Subject string `json:"subject"`
	Filter  string `json:"filter"`
	// Since is the time of the oldest event that can end the wait.
	Since time.Time `json:"since"`
	// Until, unless it is zero, is that of the newest.
	Until time.Time `json:"until"`
	// Requires is nil unless wait_on has a filter for the subject.
	Requires *events.WaitCondition `json:"requires,omitempty"`
	// Void is set for a void_on. CallID then only tells the wait from the run's others.
	Void *Void `json:"void,omitempty"`
}

// Void is the approval that a [Wait] withdraws.
type Void struct {
	CallID string `json:"call_id"`
	// Tenant is the run's, and Variables what the filter may read besides the event.
	Tenant    string                     `json:"tenant,omitempty"`
	Variables map[string]json.RawMessage `json:"variables"`
}

// WatchID returns the CallID of the [Wait] for one of a call's void_on. They are numbered from 0.
func WatchID(callID string, index int) string { return fmt.Sprintf("%s void_on %d", callID, index) }

// Match is the event that ends a wait.
type Match struct {
	// Output is the event as the model is shown it.
	Output string
	// Time is when it was stored.
	Time time.Time
	// Doubt, in place of an event, tells the model why a void_on cannot know whether one came.
	// Cause is the same for the operator, and may quote an event.
	Doubt string
	Cause error
}

func waitKey(run, callID string) key {
	return key{bucket: waits, name: naming.Escape(run) + "." + naming.Digest(callID)}
}

// SaveWait stores a wait. It creates the buckets if no process has had the triggers role yet.
func (s *Store) SaveWait(ctx context.Context, w Wait) error {
	k := waitKey(w.Run, w.CallID)
	err := put(ctx, s, k, w)
	if !errors.Is(err, jetstream.ErrNoStreamResponse) {
		return err
	}
	replicas, err := s.replicas(ctx)
	if err != nil {
		return fmt.Errorf("store a wait: %w", err)
	}
	if err := s.ProvisionTriggers(ctx, replicas); err != nil {
		return err
	}
	return put(ctx, s, k, w)
}

// WaitSaved returns when the wait of a run's call was stored, by the server's clock, or [bus.ErrNotFound].
func (s *Store) WaitSaved(ctx context.Context, run, callID string) (time.Time, error) {
	msg, err := s.bus.Streams.Last(ctx, waits.stream(), waits.subject(waitKey(run, callID).name))
	if errors.Is(err, bus.ErrNoStreams) || err == nil && len(msg.Data) == 0 {
		return time.Time{}, bus.ErrNotFound
	}
	return msg.Time, err
}

// HasWait reports whether the wait of a run's call is stored.
func (s *Store) HasWait(ctx context.Context, run, callID string) (bool, error) {
	_, _, err := load[Wait](ctx, s, waitKey(run, callID))
	if errors.Is(err, bus.ErrNotFound) || errors.Is(err, bus.ErrNoStreams) {
		return false, nil
	}
	return err == nil, err
}

// WaitChanges yields the waits that were saved or removed after a revision, or all after 0.
func (s *Store) WaitChanges(ctx context.Context, after uint64) iter.Seq2[Change[Wait], error] {
	return changes[Wait](ctx, s, waits, after)
}

// RemoveWaits removes the wait of a run's call, if it is there. An empty id matches all its calls.
func (s *Store) RemoveWaits(ctx context.Context, run, callID string) error {
	filter := waitKey(run, callID).name
	if callID == "" {
		filter = naming.Escape(run) + ".*"
	}
	for msg, err := range s.bus.Streams.Walk(ctx, waits.stream(), waits.subject(filter), 0) {
		if err == nil && len(msg.Data) > 0 {
			_, err = s.bus.JetStream().PublishMsg(ctx, removal(key{bucket: waits, name: strings.TrimPrefix(msg.Subject, waits.subject(""))}))
		}
		if err != nil && !errors.Is(err, bus.ErrNoStreams) {
			return fmt.Errorf("remove a wait: %w", err)
		}
	}
	return nil
}
