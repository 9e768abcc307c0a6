package keel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// ErrUnknownDelivery means that no delivery of that id waits or has failed, or that there is no endpoint of that name.
var ErrUnknownDelivery = errors.New("no such delivery")

// DeliveryStatus says whether a [Delivery] will be tried again.
type DeliveryStatus string

const (
	// DeliveryWaiting means that an attempt is due or under way.
	DeliveryWaiting DeliveryStatus = "waiting"
	// DeliveryFailed means that only [Client.RetryDeliveries] sends it again. It is kept for 30 days.
	DeliveryFailed DeliveryStatus = "failed"
)

// Delivery is an event that an endpoint under notify in keel.yaml has yet to take.
type Delivery struct {
	// ID is the webhook-id of all its attempts.
	ID string `json:"id"`
	// Endpoint is the name of the entry under notify.
	Endpoint string `json:"endpoint"`
	// Run, Type and Time are the event's.
	Run    string         `json:"run"`
	Type   events.Type    `json:"type"`
	Time   time.Time      `json:"time"`
	Status DeliveryStatus `json:"status"`
	// Attempts counts those that have failed since it was stored, or last retried by hand.
	Attempts    int       `json:"attempts"`
	NextAttempt time.Time `json:"next_attempt,omitzero"`
	LastError   string    `json:"last_error,omitempty"`
}

// DeliveryFilter selects deliveries. An empty field matches all.
type DeliveryFilter struct {
	ID       string         `json:"id,omitempty"`
	Endpoint string         `json:"endpoint,omitempty"`
	Run      string         `json:"run,omitempty"`
	Status   DeliveryStatus `json:"status,omitempty"`
}

// Deliveries returns those that wait or have failed, the newest event first. It needs only the server.
// It returns [ErrBadFilter] for an unknown status, and [ErrUnknownDelivery] for an unknown endpoint.
func (c *Client) Deliveries(ctx context.Context, filter DeliveryFilter) ([]Delivery, error) {
	stored, removed, err := c.findDeliveries(ctx, filter)
	if err != nil {
		return nil, err
	}
	var all []Delivery
	for _, o := range slices.Backward(stored) {
		d := Delivery{
			ID: o.ID, Endpoint: o.Endpoint, Run: o.Run, Type: o.Type, Time: o.Time.UTC(), Status: deliveryStatus(o),
			Attempts: o.Attempts, NextAttempt: o.Due.UTC(), LastError: o.LastError,
		}
		if removed[o.Endpoint] {
			d.NextAttempt, d.LastError = time.Time{}, "the config no longer has this endpoint; put it back to have this sent"
		}
		all = append(all, d)
	}
	return all, nil
}

// RetryDeliveries makes those that match due at once, whether they wait or have failed, and gives
// each three more days of attempts. They keep their ids. It returns how many there were, without
// waiting for them to be sent. It fails as [Client.Deliveries] does, and with [ErrUnknownDelivery]
// if the filter has an ID that matches none.
func (c *Client) RetryDeliveries(ctx context.Context, filter DeliveryFilter) (retried int, _ error) {
	stored, _, err := c.findDeliveries(ctx, filter)
	if err != nil {
		return 0, err
	}
	if filter.ID != "" && len(stored) == 0 {
		return 0, fmt.Errorf("%w: %s has arrived, or is not the id of one", ErrUnknownDelivery, text.Line(filter.ID, 80))
	}
	for _, o := range stored {
		err := c.retryDelivery(ctx, o)
		if errors.Is(err, bus.ErrNotFound) { // It has just arrived.
			continue
		}
		if err != nil {
			return retried, fmt.Errorf("retry %s: %w", o.ID, err)
		}
		retried++
	}
	return retried, nil
}

func (c *Client) retryDelivery(ctx context.Context, o kv.Outgoing) error {
	for {
		o.Schedule(time.Now())
		o.Forced = true
		err := c.store().SaveOutgoing(ctx, o)
		if !errors.Is(err, bus.ErrConflict) {
			return err
		}
		o, err = c.store().Outgoing(ctx, o.Endpoint, o.Run, o.ID)
		if err != nil {
			return err
		}
	}
}

// findDeliveries returns those that match, oldest first, and whether each endpoint has been removed.
func (c *Client) findDeliveries(ctx context.Context, filter DeliveryFilter) (found []kv.Outgoing, removed map[string]bool, _ error) {
	if !slices.Contains([]DeliveryStatus{"", DeliveryWaiting, DeliveryFailed}, filter.Status) {
		return nil, nil, fmt.Errorf("%w: a delivery's status is waiting or failed, and not %q", ErrBadFilter, text.Line(string(filter.Status), 40))
	}
	if err := naming.Check("id or run", filter.ID+filter.Run); err != nil {
		return nil, nil, fmt.Errorf("%w: %w", ErrBadFilter, err)
	}
	endpoints, err := c.store().Endpoints(ctx)
	if err != nil {
		return nil, nil, err
	}
	var names []string
	removed = map[string]bool{}
	for _, e := range endpoints {
		names, removed[e.Name] = append(names, e.Name), !e.Removed.IsZero()
	}
	if filter.Endpoint != "" && !slices.Contains(names, filter.Endpoint) {
		slices.Sort(names)
		return nil, nil, fmt.Errorf("%w: notify has no endpoint %q; %s", ErrUnknownDelivery, text.Line(filter.Endpoint, 80), text.Hint(filter.Endpoint, names))
	}
	found, err = c.store().AllOutgoing(ctx, filter.Endpoint, filter.Run, filter.ID)
	found = slices.DeleteFunc(found, func(o kv.Outgoing) bool { return filter.Status != "" && deliveryStatus(o) != filter.Status })
	slices.SortFunc(found, func(a, b kv.Outgoing) int { return cmp.Or(cmp.Compare(a.Seq, b.Seq), cmp.Compare(a.ID, b.ID)) })
	return found, removed, err
}

func deliveryStatus(o kv.Outgoing) DeliveryStatus {
	if o.Failed() {
		return DeliveryFailed
	}
	return DeliveryWaiting
}
