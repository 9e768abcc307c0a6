package kv

import (
	"context"
	"errors"
	"time"

	"github.com/keel-agents/keel/bus"
)

// AdvertiseEvery is how often a worker must repeat its advertisement. One that
// misses three is gone.
const AdvertiseEvery = 5 * time.Second

// Advertisement says what one worker can run.
type Advertisement struct {
	Agents []string `json:"agents"`
}

// Advertise stores a worker's advertisement until it expires.
func (s *Store) Advertise(ctx context.Context, worker string, ad Advertisement) error {
	return put(ctx, s, key{bucket: registry, name: bus.Escape(worker)}, ad)
}

// Advertisements returns those that have not expired.
func (s *Store) Advertisements(ctx context.Context) ([]Advertisement, error) {
	var ads []Advertisement
	for msg, err := range s.bus.Walk(ctx, registry.stream(), registry.subject("*"), 0) {
		if err != nil {
			return nil, err
		}
		ad, err := decode[Advertisement](ctx, s, msg)
		if err == nil {
			ads = append(ads, ad)
		} else if !errors.Is(err, bus.ErrNotFound) {
			return nil, err
		}
	}
	return ads, nil
}
