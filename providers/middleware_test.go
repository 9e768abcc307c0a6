package providers_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

// failing fails with each error in turn, and then answers.
func failing(errs ...error) providers.Func {
	return func(_ context.Context, req providers.Request) (events.LLMResponse, error) {
		if req.OnDelta != nil {
			req.OnDelta(providers.Delta{Text: "secret"})
		}
		if len(errs) == 0 {
			return events.LLMResponse{Text: "secret", Finish: events.FinishStop, Usage: events.Usage{Input: 7}}, nil
		}
		err := errs[0]
		errs = errs[1:]
		return events.LLMResponse{}, err
	}
}

// dripping sends an empty delta after each pause, and then answers.
func dripping(pauses ...time.Duration) providers.Func {
	return func(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
		for _, pause := range pauses {
			select {
			case <-ctx.Done():
				return events.LLMResponse{}, ctx.Err()
			case <-time.After(pause):
			}
			if req.OnDelta != nil {
				req.OnDelta(providers.Delta{})
			}
		}
		return events.LLMResponse{Finish: events.FinishStop}, nil
	}
}

type picky struct{ providers.Func }

func (picky) Check(providers.Request) error { return assert.AnError }

func TestChainOrdersMiddlewareAndKeepsCheck(t *testing.T) {
	var order []string
	named := func(name string) providers.Middleware {
		return func(next providers.Provider) providers.Provider {
			return providers.Func(func(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
				order = append(order, name)
				return next.Generate(ctx, req)
			})
		}
	}
	chained := providers.Chain(picky{failing()}, named("outer"), named("inner"))
	_, err := chained.Generate(t.Context(), providers.Request{})
	require.NoError(t, err)
	assert.Equal(t, []string{"outer", "inner"}, order)
	assert.ErrorIs(t, chained.(providers.Checker).Check(providers.Request{}), assert.AnError)
	assert.NotImplements(t, (*providers.Checker)(nil), providers.Chain(failing(), named("only")))
}

func TestLoggingLeavesOutContent(t *testing.T) {
	var out bytes.Buffer
	log := slog.New(slog.NewTextHandler(&out, &slog.HandlerOptions{Level: slog.LevelDebug}))
	p := providers.Logging(log)(failing(&providers.Error{Fault: providers.Overflow, Status: 400, Message: "secret"}, errors.New("secret")))
	for range 3 {
		_, _ = p.Generate(t.Context(), providers.Request{Model: "m", System: []string{"secret"}})
	}
	assert.Regexp(t, `INFO.*model=m.*fault=overflow status=400\n.*INFO.*\n.*DEBUG.*finish=stop.*input=7`, out.String())
	assert.NotContains(t, out.String(), "secret")
}

func TestRetry(t *testing.T) {
	busy := &providers.Error{Fault: providers.Unavailable, RetryAfter: 20 * time.Second}
	badKey := &providers.Error{Fault: providers.Unauthorized}
	for name, c := range map[string]struct {
		errs            []error
		deadline, waits time.Duration
		want            error
	}{
		"waits as asked":        {[]error{busy, busy}, time.Hour, 40 * time.Second, nil},
		"gives up in time":      {[]error{busy, busy, busy}, time.Hour, 40 * time.Second, busy},
		"stops at a bad key":    {[]error{badKey}, time.Hour, 0, badKey},
		"stops at a plain one":  {[]error{assert.AnError}, time.Hour, 0, assert.AnError},
		"ends with its context": {[]error{busy}, 5 * time.Second, 5 * time.Second, context.DeadlineExceeded},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), c.deadline)
				defer cancel()
				began := time.Now()
				_, err := providers.Retry(50*time.Second)(failing(c.errs...)).Generate(ctx, providers.Request{})
				assert.Equal(t, c.want, err)
				assert.WithinRange(t, time.Now(), began.Add(c.waits), began.Add(c.waits+time.Second))
			})
		})
	}
}

func TestRetryVoidsEarlierDeltas(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var deltas []providers.Delta
		p := providers.Retry(time.Minute)(failing(&providers.Error{Fault: providers.Unavailable}))
		_, err := p.Generate(t.Context(), providers.Request{OnDelta: func(d providers.Delta) { deltas = append(deltas, d) }})
		require.NoError(t, err)
		assert.Equal(t, []providers.Delta{{Text: "secret"}, {Restart: true}, {Text: "secret"}}, deltas)
	})
}

func TestTimeout(t *testing.T) {
	const s = time.Second
	quick := func(providers.Delta) {}
	for name, c := range map[string]struct {
		total, stall time.Duration
		provider     providers.Func
		onDelta      func(providers.Delta)
		says         string
	}{
		"too long":                {5 * s, 3 * s, dripping(2*s, 2*s, 2*s), quick, "longer than 5s"},
		"silent from the start":   {0, 3 * s, dripping(4 * s), quick, "stalled for 3s"},
		"silent later":            {0, 3 * s, dripping(s, 4*s), quick, "stalled for 3s"},
		"alive":                   {0, 3 * s, dripping(2*s, 2*s, 2*s), quick, ""},
		"not a stream":            {0, 3 * s, dripping(4 * s), nil, ""},
		"slow reader is no stall": {0, 3 * s, dripping(s, s), func(providers.Delta) { time.Sleep(9 * s) }, ""},
		"off":                     {0, 0, dripping(time.Hour), quick, ""},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				_, err := providers.Timeout(c.total, c.stall)(c.provider).Generate(t.Context(), providers.Request{OnDelta: c.onDelta})
				if c.says == "" {
					require.NoError(t, err)
					return
				}
				var failure *providers.Error
				require.ErrorAs(t, err, &failure)
				assert.Equal(t, providers.Unavailable, failure.Fault)
				assert.Contains(t, failure.Message, c.says)
			})
		})
	}
}

func TestTimeoutPassesOnTheCallersCancellation(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := providers.Timeout(time.Minute, 0)(dripping(time.Hour)).Generate(ctx, providers.Request{})
	assert.Equal(t, context.Canceled, err)
}
