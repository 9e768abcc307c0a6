package host_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

// heldPayment is a tool that is not idempotent, and ignores its context until it is released.
func heldPayment(t *testing.T, opts ...tools.Option) (pay tools.Tool, began, release chan struct{}) {
	began, release = make(chan struct{}, 8), make(chan struct{})
	return tool("pay", func(context.Context, tools.Call) (string, error) {
		began <- struct{}{}
		select {
		case <-release:
		case <-t.Context().Done():
		}
		return "paid", nil
	}, opts...), began, release
}

func closeInBackground(h *host.Host) <-chan error {
	closed := make(chan error, 1)
	go func() { closed <- h.Close() }()
	return closed
}

func TestAStopWaitsForAToolThatCannotBeRunAgain(t *testing.T) {
	r := newRig(t, calling("pay", "{}"))
	pay, began, release := heldPayment(t, tools.Timeout(time.Hour))
	stopping := r.startWith(oneAgent, host.Options{Tools: []tools.Tool{pay}})
	run := r.prompt(keel.Prompt{Text: "pay"})
	keeltest.Receive(t, "the call", began)
	heartbeats, err := r.nc.SubscribeSync("$JS.ACK.KEEL_RUNS.keel-tool-pay.>")
	require.NoError(t, err)
	closed := closeInBackground(stopping)
	awaitHeartbeats := func(span time.Duration) {
		for until := time.Now().Add(span); time.Now().Before(until); {
			_, err := heartbeats.NextMsgWithContext(r.ctx)
			require.NoError(t, err)
		}
	}

	awaitHeartbeats(bus.AckWait)
	later := r.prompt(keel.Prompt{Text: "pay"})
	awaitHeartbeats(bus.AckWait / 2)
	assert.Len(t, r.model.Requests(), 1, "a stopping worker takes no new work")
	r.start(1, oneAgent, tool("pay", func(context.Context, tools.Call) (string, error) { return "paid by the next", nil }))
	assert.Equal(t, "paid by the next", r.collect(later).Ended().Output)
	awaitHeartbeats(bus.AckWait)
	require.Empty(t, closed)

	close(release)
	require.NoError(t, keeltest.Receive(t, "the stop", closed))
	assert.Equal(t, "paid", r.collect(run).Ended().Output)
}

func TestAStopRecordsTheToolThatItCannotWaitFor(t *testing.T) {
	for name, c := range map[string]struct {
		timeout, grace time.Duration
		reason         string
	}{
		"its timeout": {timeout: 2 * time.Second, reason: "it timed out after 2s"},
		"the grace":   {timeout: time.Hour, grace: 100 * time.Millisecond, reason: "the worker was stopping"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, calling("pay", "{}"))
			pay, began, _ := heldPayment(t, tools.Timeout(c.timeout))
			h := r.startWith(oneAgent, host.Options{Tools: []tools.Tool{pay}, StopGrace: c.grace})
			run := r.prompt(keel.Prompt{Text: "pay"})
			keeltest.Receive(t, "the call", began)
			require.NoError(t, keeltest.Receive(t, "the stop", closeInBackground(h)))

			result := keeltest.Await[events.ToolResult](t, r.follow(run)) // No worker is left to have written it.
			assert.Equal(t, events.ToolUnknown, result.Status)
			assert.Contains(t, result.Output, c.reason)
			r.start(1, oneAgent, pay)
			assert.Equal(t, 1, r.collect(run).Ended().UnknownCalls)
			assert.Empty(t, began)
		})
	}
}

func TestCloseFinishesWhatCannotRunAgainAndHandsBackTheRest(t *testing.T) {
	r := newRig(t, calling("pay", "{}", "look", "{}"))
	told, release := make(chan string, 8), make(chan struct{})
	both := []tools.Tool{blocking("pay", release, told), blocking("look", release, told, tools.Idempotent())}
	first := r.startWith(oneAgent, host.Options{Tools: both})
	run := r.prompt(keel.Prompt{Text: "go"})
	keeltest.Receive(t, "one tool", told)
	keeltest.Receive(t, "the other", told)

	closed := make(chan error)
	go func() { closed <- first.Close() }()
	assert.Equal(t, "stopped", keeltest.Receive(t, "the idempotent tool", told))
	close(release)
	require.NoError(t, keeltest.Receive(t, "Close", closed))

	r.start(1, oneAgent, both...)
	assert.Equal(t, "released|released", r.collect(run).Ended().Output)
	assert.Len(t, told, 1, "only the idempotent tool began again")
}
