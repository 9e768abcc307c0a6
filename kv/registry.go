package kv

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// AdvertiseEvery is how often a worker must repeat its advertisement. One that
// misses three is gone.
const AdvertiseEvery = 5 * time.Second

// advertised is where the server tells of each advertisement, once it is stored.
const advertised = "keel.registry.>"

// Advertisement says what one worker can run.
type Advertisement struct {
	Worker    string                `json:"worker"`
	Host      string                `json:"host"`
	Agents    []AdvertisedAgent     `json:"agents"`
	Providers []string              `json:"providers"`
	Tools     []events.ToolSpec     `json:"tools"`
	Servers   []events.ServerStatus `json:"servers"`
	// Reserved is the subjects and patterns of its tools and triggers, which no answer may go to.
	Reserved []string `json:"reserved,omitempty"`
}

// Runs reports whether the worker runs an agent.
func (ad Advertisement) Runs(agent string) bool {
	return slices.ContainsFunc(ad.Agents, func(a AdvertisedAgent) bool { return a.Name == agent })
}

// AdvertisedAgent is an agent, and the names of the tools that it may use.
type AdvertisedAgent struct {
	Name       string   `json:"name"`
	Tools      []string `json:"tools"`
	MaxRunning int      `json:"max_running"`
}

// Advertise stores a worker's advertisement until it expires.
func (s *Store) Advertise(ctx context.Context, ad Advertisement) error {
	return put(ctx, s, key{bucket: registry, name: bus.Escape(ad.Worker)}, ad)
}

// OnAdvertisement calls f whenever one has been stored.
func (s *Store) OnAdvertisement(f func()) (*nats.Subscription, error) {
	return s.bus.JetStream().Conn().Subscribe(advertised, func(*nats.Msg) { f() })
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
