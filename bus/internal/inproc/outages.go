package inproc

import (
	"context"
	"errors"
	"sync"
)

// ErrDisconnected is the cause of a context that [Link.WhileConnected] has ended.
var ErrDisconnected = errors.New("the embedded server has stopped")

// outages ends one context at each outage, and begins another.
type outages struct {
	mu  sync.Mutex
	ctx context.Context
	end context.CancelFunc
}

func (o *outages) untilNext() context.Context {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.ctx == nil {
		o.ctx, o.end = context.WithCancel(context.Background())
	}
	return o.ctx
}

// Disconnected is called as a client gives up its connection to a server that has stopped. What it
// has sent gets no reply. What it sends from now on waits until it has reconnected.
func (l *Link) Disconnected() {
	o := &l.outages
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.ctx != nil {
		o.end()
		o.ctx = nil
	}
}

// WhileConnected returns a context that also ends at the next [Link.Disconnected]. For a nil Link that is ctx.
func (l *Link) WhileConnected(ctx context.Context) (_ context.Context, done func()) {
	if l == nil {
		return ctx, func() {}
	}
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(l.outages.untilNext(), func() { cancel(ErrDisconnected) })
	return ctx, func() { stop(); cancel(nil) }
}
