package providers

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/keel-agents/keel/events"
)

// Middleware wraps a provider, to watch or change its calls.
type Middleware func(Provider) Provider

// Chain wraps p in middleware, of which the first is the outermost. If p is a
// [Checker], so is the result.
func Chain(p Provider, middleware ...Middleware) Provider {
	wrapped := p
	for _, wrap := range slices.Backward(middleware) {
		wrapped = wrap(wrapped)
	}
	if checker, ok := p.(Checker); ok {
		return struct {
			Provider
			Checker
		}{wrapped, checker}
	}
	return wrapped
}

// Logging logs each call: a failure at info level, since its caller gets the error
// too, and any other at debug level. It leaves out prompts, answers and error
// messages, which can quote them.
func Logging(log *slog.Logger) Middleware {
	return func(next Provider) Provider {
		return Func(func(ctx context.Context, req Request) (events.LLMResponse, error) {
			began := time.Now()
			res, err := next.Generate(ctx, req)
			if err == nil && !log.Enabled(ctx, slog.LevelDebug) {
				return res, nil
			}
			call := log.With("model", req.Model, "took", time.Since(began))
			failure, classified := errors.AsType[*Error](err)
			switch {
			case err == nil:
				call.DebugContext(ctx, "model answered", "finish", res.Finish, "tool_calls", len(res.ToolCalls),
					"input", res.Usage.Input, "cached", res.Usage.Cached, "output", res.Usage.Output)
			case ctx.Err() != nil:
				call.DebugContext(ctx, "model call cancelled")
			case classified:
				call.InfoContext(ctx, "model call failed", "fault", failure.Fault, "status", failure.Status)
			default:
				call.InfoContext(ctx, "model call failed", "fault", Rejected)
			}
			return res, err
		})
	}
}

// Retry tries a call again as [Backoff] says, for up to retryFor after its first
// failure. A streaming caller gets a [Delta] with Restart before each new attempt.
//
// It waits in the calling goroutine, and is for providers that are used alone:
// the runtime has durable retries of its own.
func Retry(retryFor time.Duration) Middleware {
	return func(next Provider) Provider {
		return Func(func(ctx context.Context, req Request) (events.LLMResponse, error) {
			res, err := next.Generate(ctx, req)
			deadline := time.Now().Add(retryFor)
			for failures := 1; ; failures++ {
				pause, again := Backoff(err, failures, time.Until(deadline), rand.Float64())
				if !again {
					return res, err
				}
				select {
				case <-ctx.Done():
					return res, ctx.Err()
				case <-time.After(pause):
				}
				if req.OnDelta != nil {
					req.OnDelta(Delta{Restart: true})
				}
				res, err = next.Generate(ctx, req)
			}
		})
	}
}

// Timeout ends a call that takes longer than total, or whose stream is silent
// for longer than stall, with an [Unavailable] error. Zero turns a limit off.
func Timeout(total, stall time.Duration) Middleware {
	return func(next Provider) Provider {
		return Func(func(parent context.Context, req Request) (events.LLMResponse, error) {
			ctx, cancel := context.WithCancelCause(parent)
			defer cancel(nil)
			limit := func(d time.Duration, format string) *time.Timer {
				return time.AfterFunc(d, func() { cancel(&Error{Fault: Unavailable, Message: fmt.Sprintf(format, d)}) })
			}
			if total > 0 {
				deadline := limit(total, "timed out: the answer took longer than %v")
				defer deadline.Stop()
			}
			onDelta := req.OnDelta
			if stall > 0 && onDelta != nil {
				silence := limit(stall, "timed out: the stream stalled for %v")
				defer silence.Stop()
				req.OnDelta = func(delta Delta) {
					silence.Stop() // a slow reader is not a silent service
					onDelta(delta)
					silence.Reset(stall)
				}
			}
			res, err := next.Generate(ctx, req)
			if err != nil && ctx.Err() != nil && parent.Err() == nil {
				err = context.Cause(ctx)
			}
			return res, err
		})
	}
}

// The bounds of the pause between two attempts, unless the service asks for more.
const (
	firstPause   = 500 * time.Millisecond
	longestPause = 30 * time.Second
)

// maxIncomplete is the number of failures after which an [Incomplete] one is final.
const maxIncomplete = 4

// Backoff is Keel's one retry policy. It returns how long to wait after a call's nth
// failure, or false if the call is not to be retried: err is neither [Unavailable] nor
// an [Incomplete] among the first three failures, or the wait would outlast left, the
// time that remains for retries. The wait doubles from half a second to 30 seconds, or
// is the error's RetryAfter if that is longer. Jitter is a random number in [0, 1).
func Backoff(err error, n int, left time.Duration, jitter float64) (time.Duration, bool) {
	failure, ok := errors.AsType[*Error](err)
	transient := ok && (failure.Fault == Unavailable || failure.Fault == Incomplete && n < maxIncomplete)
	if !transient || left <= 0 || failure.RetryAfter > left {
		return 0, false
	}
	ceiling := min(firstPause<<min(max(n-1, 0), 10), longestPause)
	spread := time.Duration(jitter * float64(ceiling/2))
	return min(max(ceiling/2, failure.RetryAfter)+spread, left), true
}
