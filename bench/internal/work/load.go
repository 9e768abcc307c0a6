package work

import (
	"context"
	"crypto/rand"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// Run makes one run under a new id, and returns its answer.
type Run func(ctx context.Context, id string) (string, error)

// Load is the handler that repeats a run, and fails at the first wrong answer.
func (run Run) Load(ctx context.Context, o Order) (Figures, error) {
	return Repeat(ctx, o, func(ctx context.Context) error { return Check(run(ctx, rand.Text())) })
}

// Check returns a run's error, or one of its own if the answer is wrong.
func Check(answer string, err error) error {
	if err == nil && answer != Answer {
		return fmt.Errorf("a run answered %q", answer)
	}
	return err
}

// Repeat keeps o.AtOnce calls going, in a closed loop, for o.Count calls or for o.For, or
// whichever ends first if both are set. It makes at least one call. The time that it reports
// includes the wait for the last ones.
func Repeat(ctx context.Context, o Order, call func(context.Context) error) (Figures, error) {
	var (
		begun atomic.Int64
		mu    sync.Mutex
		took  []time.Duration
	)
	start := time.Now()
	more := func() bool {
		n := begun.Add(1)
		inTime := n == 1 || time.Since(start) < o.For
		if o.Count == 0 {
			return inTime
		}
		return n <= int64(o.Count) && (inTime || o.For == 0)
	}
	callers, ctx := errgroup.WithContext(ctx)
	for range max(o.AtOnce, 1) {
		callers.Go(func() error {
			for more() {
				began := time.Now()
				if err := call(ctx); err != nil {
					return err
				}
				elapsed := time.Since(began)
				mu.Lock()
				took = append(took, elapsed)
				mu.Unlock()
			}
			return nil
		})
	}
	if err := callers.Wait(); err != nil {
		return Figures{}, err
	}
	return Summarize(took, time.Since(start)), nil
}

// Summarize sorts times, of which there must be some, and gives their percentiles.
func Summarize(times []time.Duration, elapsed time.Duration) Figures {
	slices.Sort(times)
	rank := func(p float64) time.Duration { return times[int(math.Ceil(p*float64(len(times))))-1] }
	return Figures{Count: len(times), Elapsed: elapsed, P50: rank(0.5), P99: rank(0.99)}
}
