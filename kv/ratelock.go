package kv

import (
	"context"
	"sync"
	"time"
)

// rateLease is how long one change to a rate limit may keep the next one waiting.
const rateLease = 250 * time.Millisecond

// rateLocks has the changes that a process makes to each rate limit take turns, which
// is far cheaper than losing races. The guarded write is what keeps them correct, so a
// slow holder can lose its lock. The zero value is ready.
type rateLocks struct {
	// byKey holds a channel with room for one holder.
	byKey sync.Map
}

func (l *rateLocks) lock(ctx context.Context, key string) (unlock func(), err error) {
	entry, _ := l.byKey.LoadOrStore(key, make(chan struct{}, 1))
	holder := entry.(chan struct{})
	select {
	case holder <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	release := sync.OnceFunc(func() { <-holder })
	expiry := time.AfterFunc(rateLease, release)
	return func() {
		expiry.Stop()
		release()
	}, nil
}
