package kv

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/naming"
)

// SetOnce stores value under name unless there is one already, and returns the one that came
// first. It is kept for a day. Workers use it to interpret a request alike: they all receive
// it, but one that was frozen does so when the run has moved on.
func (s *Store) SetOnce(ctx context.Context, name, value string) (string, error) {
	k := key{bucket: agreed, name: naming.Escape(name)}
	_, err := swap(ctx, s, k, value, 0)
	if errors.Is(err, bus.ErrConflict) {
		value, _, err = load[string](ctx, s, k)
	}
	return value, err
}

// IsSet reports whether [Store.SetOnce] has a value under name.
func (s *Store) IsSet(ctx context.Context, name string) (bool, error) {
	_, _, err := load[string](ctx, s, key{bucket: agreed, name: naming.Escape(name)})
	if errors.Is(err, bus.ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}

// ErrChainFull means that one cause has led to as many triggered runs as it may.
var ErrChainFull = errors.New("one cause has led to too many runs")

// Chain is what one cause has led to.
type Chain struct {
	// Limit is the highest per_cause of the triggers in the chain, or 0 if none has one.
	Limit int `json:"limit"`
	// Runs are short digests, so that the longest list is stored inline.
	Runs []string `json:"runs"`
}

// Join is the rule of [Store.JoinChain], with nothing stored. It reports whether the chain has changed.
func (c *Chain) Join(depth int, run string, perCause int) (changed bool, _ error) {
	counts, member := depth > 1, naming.Digest(run)[:12]
	if slices.Contains(c.Runs, member) || !counts && perCause <= c.Limit {
		return false, nil
	}
	if limit := cmp.Or(max(c.Limit, perCause), chain.DefaultRuns); counts && len(c.Runs) >= limit {
		return false, fmt.Errorf("%w: the runs that it triggered have led to %d more, which is the limit; "+
			"narrow a trigger's subject or filter, or raise its per_cause", ErrChainFull, limit)
	}
	c.Limit = max(c.Limit, perCause)
	if counts {
		c.Runs = append(c.Runs, member)
	}
	return true, nil
}

// JoinChain counts a run, at a depth in a chain of triggers, against the cause of that chain.
// It returns [ErrChainFull] if the cause has led to too many. perCause is the limit
// of the run's trigger, or 0. A run is counted once, so it is safe to repeat. The count
// lasts for a day after the last run joined.
//
// Runs at the first depth are not counted. The cause alone bounds them, and an
// outside event then costs no write.
func (s *Store) JoinChain(ctx context.Context, chainID string, depth int, run string, perCause int) error {
	if depth <= 1 && perCause == 0 {
		return nil
	}
	k := key{bucket: agreed, name: "chain." + naming.Digest(chainID)}
	for {
		c, revision, err := load[Chain](ctx, s, k)
		if err != nil && !errors.Is(err, bus.ErrNotFound) {
			return err
		}
		changed, err := c.Join(depth, run, perCause)
		if !changed {
			return err
		}
		_, err = swap(ctx, s, k, c, revision)
		if !errors.Is(err, bus.ErrConflict) {
			return err
		}
	}
}

// keepDeliveries bounds the bucket, and so how long a replayed body is known.
const keepDeliveries = 366 * 24 * time.Hour

// Delivery is the first delivery of a webhook's body. Where a scheme signs only the body, anyone
// who has seen it can send it again under a new id, and this is how that is recognized.
type Delivery struct {
	Source string `json:"source"`
	ID     string `json:"id"`
	Type   string `json:"type"`
	// Stream has stored its event. It is empty until one has.
	Stream string `json:"stream"`
}

func deliveryKey(subject string, body []byte) key {
	return key{bucket: deliveries, name: naming.Digest(subject, string(body))}
}

// FirstDelivery records d if a body is new on a subject, and returns the delivery that came
// first. It remembers a body for a year.
func (s *Store) FirstDelivery(ctx context.Context, subject string, body []byte, d Delivery) (Delivery, error) {
	k := deliveryKey(subject, body)
	for {
		first, revision, err := load[Delivery](ctx, s, k)
		if errors.Is(err, bus.ErrNoStreams) {
			if err := s.provisionDeliveries(ctx); err != nil {
				return Delivery{}, err
			}
			first, revision, err = load[Delivery](ctx, s, k)
		}
		if !errors.Is(err, bus.ErrNotFound) {
			return first, err
		}
		_, err = swap(ctx, s, k, d, revision)
		if !errors.Is(err, bus.ErrConflict) {
			return d, err
		}
	}
}

// SaveDelivery replaces what [Store.FirstDelivery] returned, once its event is stored.
func (s *Store) SaveDelivery(ctx context.Context, subject string, body []byte, d Delivery) error {
	return put(ctx, s, deliveryKey(subject, body), d)
}

// provisionDeliveries is left to the first delivery, since most stores never have one.
func (s *Store) provisionDeliveries(ctx context.Context) error {
	replicas, err := s.replicas(ctx)
	if err != nil {
		return err
	}
	return s.ensureBucket(ctx, jetstream.KeyValueConfig{
		Bucket: string(deliveries), Description: "The hashes of webhook bodies, for a year", TTL: keepDeliveries, Replicas: replicas,
	})
}
