package bus

import (
	"time"

	"github.com/nats-io/nats.go"
)

// StayConnected has a connection come back for ever, and leave a server that has
// been silent for 10 to 15 s. A machine that loses power closes no connection, and
// by default nats.go would wait on it for up to six minutes.
func StayConnected(o *nats.Options) error {
	o.MaxReconnect, o.ReconnectWait, o.PingInterval = -1, 250*time.Millisecond, 5*time.Second
	return nil
}
