package agents

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestEveryWaitOfAStopIsBounded(t *testing.T) {
	for name, c := range map[string]struct {
		// runs is how long the tool would take, and limit what it is given if it has no timeout.
		runs, limit, grace time.Duration
		// stuck says that the worker never drains, as when NATS is down or a hook hangs.
		stuck, cutOff bool
		want          time.Duration
	}{
		"a slow tool":                      {runs: 3 * time.Hour, want: 3 * time.Hour},
		"a tool with no timeout":           {runs: 3 * time.Hour, limit: untimedToolLimit, cutOff: true, want: untimedToolLimit},
		"the same, with a longer grace":    {runs: time.Hour, limit: untimedToolLimit, grace: 2 * time.Hour, want: time.Hour},
		"a shorter grace":                  {runs: time.Hour, grace: time.Minute, cutOff: true, want: time.Minute},
		"a result that cannot be stored":   {runs: time.Hour, stuck: true, want: time.Hour + settleLimit},
		"a cut that cannot be told either": {runs: time.Hour, grace: time.Minute, stuck: true, cutOff: true, want: time.Minute + cutOffLimit},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, drained, stop := newShutdown(), make(chan struct{}), t.Context()
				if c.grace > 0 {
					var cancel context.CancelFunc
					stop, cancel = context.WithTimeout(stop, c.grace)
					defer cancel()
				}
				call, done := s.protect(t.Context(), c.limit)
				go func() {
					select {
					case <-time.After(c.runs):
					case <-call.Done():
					}
					done()
					if !c.stuck {
						close(drained)
					}
				}()
				began := time.Now()
				assert.Equal(t, !c.stuck, s.wait(stop, drained))
				assert.InDelta(t, c.want, time.Since(began), float64(time.Second))
				if c.cutOff {
					assert.ErrorIs(t, context.Cause(call), errCutOff)
				} else {
					assert.NotErrorIs(t, context.Cause(call), errCutOff)
				}
			})
		})
	}
}
