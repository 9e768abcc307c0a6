package kv

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/naming"
)

const deliveries bucket = "KEEL_DELIVERIES"

// keepDeliveries bounds the bucket, and so how long a replayed body is known.
const keepDeliveries = 366 * 24 * time.Hour

// Delivery is the first delivery of a webhook's body, for a scheme that signs the body alone.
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

// FirstDelivery records d if a body is new on a subject, and returns the delivery that came first.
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
