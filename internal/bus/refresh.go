package bus

import (
	"context"
	"time"

	"github.com/nats-io/nats.go"
)

const (
	// refreshSubject takes requests to arm the triggers as the skills and the config now have them.
	refreshSubject = "keel.triggers.refresh"
	refreshTimeout = 3 * time.Second
)

// RefreshTriggers returns once a runtime has armed all that was saved before the call.
// With no runtime to answer, the triggers stay as they are.
func (b *Bus) RefreshTriggers(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, refreshTimeout)
	defer cancel()
	_, _ = b.Request(ctx, refreshSubject, nil)
}

// ServeRefreshes calls refresh for each [Bus.RefreshTriggers]. End the subscription with [Bus.Drain].
func (b *Bus) ServeRefreshes(refresh func()) (*nats.Subscription, error) {
	return b.Serve(refreshSubject, func(string, []byte) ([]byte, error) {
		refresh()
		return nil, nil
	})
}
