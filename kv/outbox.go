package kv

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// outbox holds what is to be posted to the endpoints under notify. It has no URL, secret or text of a run.
const outbox bucket = "KEEL_OUTBOX"

// keepOutgoing is how long a delivery stays after its last change. It bounds the failed ones, and
// those of an endpoint that was removed.
const keepOutgoing = 30 * 24 * time.Hour

// Endpoint is how far the log has been searched for the events that one entry under notify gets.
type Endpoint struct {
	Name string `json:"name"`
	// Seq and Time are those of the last message that was read.
	Seq  uint64    `json:"seq"`
	Time time.Time `json:"time"`
	// Restored is the time of the log's last message when the store was restored from a backup.
	// The events up to it may have been sent since the backup.
	Restored time.Time `json:"restored"`
	// Removed is set while no process is known to have the endpoint.
	Removed time.Time `json:"removed"`
	// Revision is that of the stored value.
	Revision uint64 `json:"-"`
}

func endpointKey(name string) key { return key{bucket: outbox, name: "endpoint." + naming.Token(name)} }

// ProvisionOutbox creates the bucket of deliveries, if it is missing.
func (s *Store) ProvisionOutbox(ctx context.Context) error {
	replicas, err := s.replicas(ctx)
	if err != nil {
		return err
	}
	return s.ensureBucket(ctx, jetstream.KeyValueConfig{
		Bucket: string(outbox), Description: "The events that wait to be posted to an endpoint", Replicas: replicas, LimitMarkerTTL: markerTTL,
	})
}

// Endpoint returns an endpoint's record. With [bus.ErrNotFound], that has the revision for a new one.
func (s *Store) Endpoint(ctx context.Context, name string) (Endpoint, error) {
	e, revision, err := load[Endpoint](ctx, s, endpointKey(name))
	e.Revision = revision
	return e, err
}

// Endpoints returns the record of each endpoint that any process has ever had.
func (s *Store) Endpoints(ctx context.Context) ([]Endpoint, error) {
	byName := map[string]Endpoint{}
	for c, err := range scanChanges[Endpoint](ctx, s, endpointKey(""), 0) {
		if errors.Is(err, bus.ErrNoStreams) {
			return nil, nil
		}
		if err != nil {
			return nil, err
		}
		if !c.Removed {
			c.Value.Revision = c.Revision
			byName[c.Value.Name] = c.Value
		}
	}
	return slices.Collect(maps.Values(byName)), nil
}

// SaveEndpoint stores a record, or returns [bus.ErrConflict] if it has changed since it was read.
func (s *Store) SaveEndpoint(ctx context.Context, e Endpoint) error {
	_, err := swap(ctx, s, endpointKey(e.Name), e, e.Revision)
	return err
}

// Realign moves an endpoint's position back if a power cut has taken the log's end, whose
// sequences are then used again. end is the log's last sequence.
func (s *Store) Realign(ctx context.Context, e *Endpoint, end uint64) error {
	at := UsageCursor{Seq: e.Seq, Time: e.Time}
	err := s.realign(ctx, &at, end)
	e.Seq = at.Seq
	return err
}

// Outgoing is the delivery of one event to one endpoint, until the endpoint has taken it.
type Outgoing struct {
	// ID is its webhook-id.
	ID       string      `json:"id"`
	Endpoint string      `json:"endpoint"`
	Run      string      `json:"run"`
	Type     events.Type `json:"type"`
	// Seq and Time are those of the event's message in the log, from which each attempt reads it.
	Seq  uint64    `json:"seq"`
	Time time.Time `json:"time"`

	Attempts  int    `json:"attempts"`
	LastError string `json:"last_error"`
	// Due is the time of the next attempt. It is zero once the delivery has failed for good.
	Due time.Time `json:"due"`
	// Deadline is the time of the last attempt.
	Deadline time.Time `json:"deadline"`
	// RetryAfter is the time before which the endpoint has asked to be sent nothing.
	RetryAfter time.Time `json:"retry_after"`
	// Forced says that a person asked for the next attempt, which so overrides any RetryAfter.
	Forced bool `json:"forced"`
	// Revision is that of the stored value, or 0 for a new delivery.
	Revision uint64 `json:"-"`
}

// RetryFor is how long a delivery is tried before it has failed.
const RetryFor = 3 * 24 * time.Hour

// Schedule makes a delivery due at a time, with all its attempts before it.
func (o *Outgoing) Schedule(at time.Time) {
	o.Due, o.Deadline, o.Attempts, o.RetryAfter = at, at.Add(RetryFor), 0, time.Time{}
}

// Fail ends a delivery's attempts, until a person asks for more.
func (o *Outgoing) Fail(why string) { o.Due, o.LastError = time.Time{}, why }

// Failed reports whether a delivery has no next attempt.
func (o *Outgoing) Failed() bool { return o.Due.IsZero() }

// RestoredError is the LastError of a delivery that a restore has stopped.
const RestoredError = "the store was restored from a backup, and this may have been sent since; retry it if it was not"

// outgoingKey is a pattern if any of its parts is empty.
func outgoingKey(endpoint, run, id string) key {
	return key{bucket: outbox, name: "delivery." + naming.Token(endpoint) + "." + naming.Token(run) + "." + naming.Token(id)}
}

// Outgoing returns a delivery, or [bus.ErrNotFound].
func (s *Store) Outgoing(ctx context.Context, endpoint, run, id string) (Outgoing, error) {
	o, revision, err := load[Outgoing](ctx, s, outgoingKey(endpoint, run, id))
	o.Revision = revision
	return o, err
}

// OutgoingChanges yields the writes to an endpoint's deliveries after a revision, or all after 0.
func (s *Store) OutgoingChanges(ctx context.Context, endpoint string, after uint64) iter.Seq2[Change[Outgoing], error] {
	return scanChanges[Outgoing](ctx, s, outgoingKey(endpoint, "", ""), after)
}

// AllOutgoing returns the deliveries of an endpoint and a run that have an id, in no order.
// An empty argument matches all.
func (s *Store) AllOutgoing(ctx context.Context, endpoint, run, id string) ([]Outgoing, error) {
	byKey := map[string]Outgoing{}
	for c, err := range scanChanges[Outgoing](ctx, s, outgoingKey(endpoint, run, id), 0) {
		if errors.Is(err, bus.ErrNoStreams) {
			return nil, nil
		}
		if err != nil {
			return nil, err
		}
		c.Value.Revision = c.Revision
		byKey[c.Key] = c.Value
		if c.Removed {
			delete(byKey, c.Key)
		}
	}
	return slices.Collect(maps.Values(byKey)), nil
}

// SaveOutgoing stores a delivery, or returns [bus.ErrConflict] if it has changed since it was read.
// A new one conflicts with one of its id that is stored, or that was removed in the last ten minutes.
func (s *Store) SaveOutgoing(ctx context.Context, o Outgoing) error {
	msg, err := encode(ctx, s, outgoingKey(o.Endpoint, o.Run, o.ID), o)
	if err != nil {
		return err
	}
	msg.Header = nats.Header{jetstream.MsgTTLHeader: {keepOutgoing.String()}}
	_, err = s.bus.Streams.PublishGuarded(ctx, msg, msg.Subject, o.Revision)
	return err
}

// RemoveOutgoing removes a delivery, or returns [bus.ErrConflict] if it has changed since it was read.
func (s *Store) RemoveOutgoing(ctx context.Context, o Outgoing) error {
	k := outgoingKey(o.Endpoint, o.Run, o.ID)
	_, err := s.bus.Streams.PublishGuarded(ctx, removal(k), k.subject(), o.Revision)
	return err
}

// Undelivered is the runs whose events an endpoint may still need, since a delivery reads its
// event from the log. Retention waits for those.
type Undelivered struct {
	runs map[string]bool
	// readUpTo is the sequence up to which every endpoint has searched the log.
	readUpTo uint64
}

// Undelivered reads the endpoints and their deliveries. It costs one read if there has never been an endpoint.
func (s *Store) Undelivered(ctx context.Context) (*Undelivered, error) {
	u := &Undelivered{runs: map[string]bool{}, readUpTo: math.MaxUint64}
	endpoints, err := s.Endpoints(ctx) // First, since a delivery is stored before its endpoint's position passes it.
	if len(endpoints) == 0 {
		return u, err
	}
	inConfig := map[string]bool{}
	for _, e := range endpoints {
		if e.Removed.IsZero() {
			inConfig[e.Name], u.readUpTo = true, min(u.readUpTo, e.Seq)
		}
	}
	all, err := s.AllOutgoing(ctx, "", "", "")
	for _, o := range all {
		// One that failed early is left for a person to retry. One that is overdue still gets its last attempt.
		if time.Now().Before(o.Deadline) || !o.Failed() && inConfig[o.Endpoint] {
			u.runs[o.Run] = true
		}
	}
	return u, err
}

// Needs reports whether a delivery may yet read a run, given the run's last event. An endpoint that
// no process serves holds a run for [RetryFor] at most.
func (u *Undelivered) Needs(end bus.Record) bool {
	return u.runs[end.Event.Run] || end.Seq > u.readUpTo && time.Since(end.Event.Time) < RetryFor
}

// EraseOutgoing removes every trace of the deliveries of some runs.
func (s *Store) EraseOutgoing(ctx context.Context, runs ...string) error {
	for _, run := range runs {
		for msg, err := range s.bus.Streams.Walk(ctx, outbox.stream(), outgoingKey("", run, "").subject(), 0) {
			if errors.Is(err, bus.ErrNoStreams) {
				return nil
			}
			if err == nil {
				err = s.purgeOutgoing(ctx, msg)
			}
			if err != nil {
				return fmt.Errorf("erase a delivery: %w", err)
			}
		}
	}
	return nil
}

// purgeOutgoing outlasts an attempt that stores its outcome at the same moment.
func (s *Store) purgeOutgoing(ctx context.Context, last bus.Msg) error {
	for {
		err := s.bus.Streams.PurgeKey(ctx, outbox.stream(), last)
		if !errors.Is(err, bus.ErrConflict) {
			return err
		}
		last, err = s.bus.Streams.Last(ctx, outbox.stream(), last.Subject)
		if errors.Is(err, bus.ErrNotFound) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}
