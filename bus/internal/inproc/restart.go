package inproc

import (
	"context"
	"math"
	"time"

	"golang.org/x/sync/semaphore"
)

// Requests counts the plain NATS requests that are under way, whose replies a restart of the server would lose.
type Requests struct{ underWay *semaphore.Weighted }

const allRequests = math.MaxInt64

// NewRequests returns a count of none.
func NewRequests() Requests { return Requests{semaphore.NewWeighted(allRequests)} }

// Begin counts a request until done is called. It waits while the server is about to restart.
func (r Requests) Begin(ctx context.Context) (done func(), _ error) {
	if err := r.underWay.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	return func() { r.underWay.Release(1) }, nil
}

// Pause waits until no request is under way, and holds back new ones until resume is called. It holds
// them for only a part of their usual timeout at a time, and after about a minute it stops waiting.
func (r Requests) Pause(ctx context.Context) (resume func()) {
	const tries, patience = 6, 10 * time.Second
	for range tries {
		try, cancel := context.WithTimeout(ctx, patience)
		err := r.underWay.Acquire(try, allRequests)
		cancel()
		if err == nil {
			return func() { r.underWay.Release(allRequests) }
		}
	}
	return func() {}
}
