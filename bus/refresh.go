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

// Refresh returns once a runtime has armed all that was saved before the call.
// With no runtime to answer, the triggers stay as they are.
func (ss Sources) Refresh(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, refreshTimeout)
	defer cancel()
	_, _ = ss.bus.Request(ctx, refreshSubject, nil)
}

// ServeRefreshes calls refresh for each [Sources.Refresh]. End the subscription with [Bus.Drain].
func (ss Sources) ServeRefreshes(refresh func()) (*nats.Subscription, error) {
	return ss.bus.Serve(refreshSubject, func(string, []byte) ([]byte, error) {
		refresh()
		return nil, nil
	})
}
