package bus

import (
	"context"
	"errors"
	"fmt"

	"github.com/nats-io/nats.go"
)

// Ready says why the leaders of the inbox and the log cannot be reached now.
func (st Store) Ready(ctx context.Context) error {
	if !st.bus.nc.IsConnected() {
		return errors.New("not connected to NATS")
	}
	for _, stream := range []string{promptStream, runStream} {
		if _, err := st.bus.Last(ctx, stream, "keel.none"); !errors.Is(err, ErrNotFound) {
			return fmt.Errorf("JetStream does not answer for %s: %w", stream, err)
		}
	}
	return nil
}

// Unavailable reports whether err says that NATS cannot be reached or cannot store, and nothing of the request itself.
func Unavailable(err error) bool {
	return passing(err) || errors.Is(err, nats.ErrConnectionClosed) || errors.Is(err, nats.ErrReconnectBufExceeded)
}
