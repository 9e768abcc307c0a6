package agents

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

const (
	// untimedToolLimit is how long a stop with no deadline waits for a tool that has no timeout.
	untimedToolLimit = 10 * time.Minute
	// settleLimit is how long a stop waits for NATS and hooks once no tool is running.
	settleLimit = 30 * time.Second
	// cutOffLimit is how long a stop that was cut short has to record that.
	cutOffLimit = 2 * time.Second
	// abandonLimit is how long a stop waits for handlers whose context has ended.
	abandonLimit = time.Second
)

// errCutOff is why a tool's context ends when a stop can wait for it no longer.
var errCutOff = errors.New("the worker was stopping, and could wait for it no longer")

// Stop takes no more work, and hands back model calls and idempotent tools for another
// worker to make again. It waits for each other tool until that tool's own timeout, and
// stores its result. If ctx ends first, those that still run are recorded as unknown.
// Every wait is bounded, even if ctx never ends.
func (w *Worker) Stop(ctx context.Context) {
	defer w.abandon()
	w.stopAccepting()
	// The advertisement would expire, and other workers take this one's agents for removed.
	w.withdraw()
	advertising, stopAdvertising := context.WithCancel(w.lifetime)
	drained := make(chan struct{})
	go func() {
		for {
			if err := bus.Pause(advertising, kv.AdvertiseEvery); err != nil {
				return
			}
			w.withdraw()
		}
	}()
	go func() {
		defer close(drained)
		w.running.Wait()
		stopAdvertising()
		// Last, so that cancels reach the tools that were finishing, and asks already heard are stored.
		w.bus.Requests.Drain(w.lifetime, w.subs...)
	}()
	inTime := w.shutdown.wait(ctx, drained)
	if inTime {
		return
	}
	w.abandon()
	w.log.Warn("stopped with work in hand, which the next worker takes over: NATS, a hook or a provider did not answer")
	closedWithin(drained, abandonLimit)
}

// withdraw advertises the worker without its tools. If it cannot, the advertisement expires.
func (w *Worker) withdraw() {
	w.refreshing.Lock()
	defer w.refreshing.Unlock()
	ctx, cancel := context.WithTimeout(w.lifetime, time.Second)
	defer cancel()
	_ = w.advertise(ctx, true)
}

// callToolThroughStop is [Worker.callTool] for a call that a stop may have to wait for.
func (w *Worker) callToolThroughStop(ctx context.Context, job *toolJob, c loop.CallTool) (events.Data, error) {
	if job.spec.Idempotent {
		return w.callTool(ctx, job, c)
	}
	var limit time.Duration
	if job.spec.Timeout == 0 {
		limit = untimedToolLimit
		if job.spec.OnHost {
			limit += job.agent.Exec.Timeout // It may be a command, which keeps its own time.
		}
	}
	ctx, done := w.shutdown.protect(ctx, limit)
	defer done()
	return w.callTool(ctx, job, c)
}

// shutdown decides how long a stop waits.
type shutdown struct {
	// tools counts the running calls that cannot be made again.
	tools atomic.Int64
	// unbounded ends when a stop with no deadline begins, and expired when a stop's context ends.
	unbounded, expired     context.Context
	beginUnbounded, expire context.CancelFunc
}

func newShutdown() *shutdown {
	s := &shutdown{}
	s.unbounded, s.beginUnbounded = context.WithCancel(context.Background())
	s.expired, s.expire = context.WithCancel(context.Background())
	return s
}

// protect has a stop wait for a call until done. The context that it returns ends with
// [errCutOff] when the stop's does, or once a stop with no deadline has waited for limit, unless that is 0.
func (s *shutdown) protect(parent context.Context, limit time.Duration) (ctx context.Context, done func()) {
	ctx, cutOff := context.WithCancelCause(parent)
	s.tools.Add(1)
	forgetExpiry := context.AfterFunc(s.expired, func() { cutOff(errCutOff) })
	forgetLimit := context.AfterFunc(s.unbounded, func() {
		if limit == 0 {
			return
		}
		if err := bus.Pause(ctx, limit); err == nil {
			cutOff(fmt.Errorf("%w, since the tool has no timeout", errCutOff))
		}
	})
	return ctx, func() {
		forgetExpiry()
		forgetLimit()
		cutOff(nil)
		s.tools.Add(-1)
	}
}

// wait reports whether drained was closed in time.
func (s *shutdown) wait(ctx context.Context, drained <-chan struct{}) bool {
	if _, bounded := ctx.Deadline(); !bounded {
		s.beginUnbounded()
	}
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for lastBusy := time.Now(); time.Since(lastBusy) < settleLimit; {
		select {
		case <-drained:
			return true
		case <-ctx.Done():
			s.expire()
			return closedWithin(drained, cutOffLimit)
		case <-ticker.C:
		}
		if s.tools.Load() > 0 {
			lastBusy = time.Now()
		}
	}
	return false
}

func closedWithin(c <-chan struct{}, limit time.Duration) bool {
	select {
	case <-c:
		return true
	case <-time.After(limit):
		return false
	}
}
