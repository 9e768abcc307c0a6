package agents

import (
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/kv"
)

// link is how long a worker has been in touch with NATS. Just after a restart of
// the server, others who seem to be gone are only on their way back.
type link struct {
	nc *nats.Conn

	mu         sync.Mutex
	reconnects uint64
	made       time.Time
}

// since returns when the link was last made, or a little later.
func (l *link) since() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	if n := l.nc.Stats().Reconnects; n != l.reconnects {
		l.reconnects, l.made = n, time.Now()
	}
	return l.made
}

func (l *link) broke() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.made = time.Now()
}

// settled reports whether every live worker has had time to advertise.
func (l *link) settled() bool { return time.Since(l.since()) > 2*kv.AdvertiseEvery }
