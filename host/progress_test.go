package host_test

import (
	"context"
	"crypto/rand"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

// progressRig counts the After hooks of a rig's workers, and hears the replies to its asks.
type progressRig struct {
	*rig
	hooks   atomic.Int64
	replies *nats.Subscription
}

func newProgressRig(t *testing.T) *progressRig {
	a := &progressRig{rig: newRig(t, calling("noop", "{}"))}
	var err error
	a.replies, err = a.nc.SubscribeSync("_INBOX.replies.*")
	require.NoError(t, err)
	return a
}

func (a *progressRig) startWorker(after func(context.Context), opts host.Options) *host.Host {
	opts.Tools = []tools.Tool{tool("noop", func(context.Context, tools.Call) (string, error) { return "", nil })}
	opts.Hooks = []agents.Hook{{After: func(ctx context.Context, _ events.Ref, _ events.RunEnded) { after(ctx) }}}
	return a.startWith(oneAgent, opts)
}

func (a *progressRig) count(context.Context) { a.hooks.Add(1) }

func (a *progressRig) askAndWait() {
	require.NoError(a.t, a.nc.PublishRequest("keel.ask.default", "_INBOX.replies."+rand.Text(), []byte("hi")))
	_, err := a.replies.NextMsgWithContext(a.ctx)
	require.NoError(a.t, err)
}

func (a *progressRig) deleteConsumers() {
	for _, name := range []string{"keel-agents", "keel-tool-noop"} {
		require.NoError(a.t, a.jetStream().DeleteConsumer(a.ctx, "KEEL_RUNS", name))
	}
}

func (a *progressRig) awaitIdle() (info *jetstream.ConsumerInfo) {
	keeltest.Eventually(a.t, "every hand-off to be acknowledged", func() bool {
		consumer, err := a.jetStream().Consumer(a.ctx, "KEEL_RUNS", "keel-agents")
		if err != nil {
			return false
		}
		info = consumer.CachedInfo()
		return info.NumPending == 0 && info.NumAckPending == 0
	})
	return info
}

func (a *progressRig) assertNoRepeats(hooks int) {
	a.awaitIdle()
	repeats, _, _ := a.replies.Pending()
	assert.Zero(a.t, repeats)
	assert.EqualValues(a.t, hooks, a.hooks.Load())
}

func TestAConsumerThatIsMadeAgainResumes(t *testing.T) {
	a := newProgressRig(t)
	h := a.startWorker(a.count, host.Options{})
	for range 3 {
		a.askAndWait()
	}
	a.awaitIdle()
	require.NoError(t, h.Close())
	a.deleteConsumers()

	a.startWorker(a.count, host.Options{})
	a.askAndWait()
	a.assertNoRepeats(4)
	assert.EqualValues(t, 2, a.awaitIdle().Delivered.Consumer, "only the new run's hand-offs are delivered")
}

func TestAConsumerThatIsDeletedInUseRepeatsNothing(t *testing.T) {
	a := newProgressRig(t)
	a.startWorker(a.count, host.Options{})
	a.startWorker(a.count, host.Options{})
	a.askAndWait()
	a.awaitIdle()
	a.deleteConsumers()
	a.askAndWait()
	a.assertNoRepeats(2)
}

func TestRunsFromBeforeTheReceiptsAreNotAnnouncedAgain(t *testing.T) {
	a := newProgressRig(t)
	h := a.startWorker(a.count, host.Options{})
	a.askAndWait()
	a.awaitIdle()
	require.NoError(t, h.Close())
	a.deleteConsumers()
	require.NoError(t, a.jetStream().DeleteStream(a.ctx, bus.ProgressStream))

	a.startWorker(a.count, host.Options{})
	a.askAndWait()
	a.assertNoRepeats(2)
}

func TestAConsumerThatIsMadeAgainLosesNothingThatWasOwed(t *testing.T) {
	a := newProgressRig(t)
	var first atomic.Bool
	stuck := make(chan struct{})
	h := a.startWorker(func(ctx context.Context) {
		if !first.Swap(true) {
			close(stuck)
			<-ctx.Done()
			return
		}
		a.count(ctx)
	}, host.Options{StopGrace: 1})
	a.run(keel.Prompt{Text: "its hook is cut short"})
	keeltest.Receive(t, "the hook", stuck)
	a.askAndWait() // It lies past the checkpoint, which the first holds back.
	keeltest.Eventually(t, "the second hook", func() bool { return a.hooks.Load() == 1 })
	require.NoError(t, h.Close())

	// With no worker for tools, this run is left unfinished.
	h = a.startWorker(func(ctx context.Context) { <-ctx.Done() }, host.Options{Roles: []host.Role{host.RoleAgents}, StopGrace: 1})
	unfinished := a.prompt(keel.Prompt{Text: "hi"})
	keeltest.Await[events.ToolCall](t, a.follow(unfinished))
	require.NoError(t, h.Close())
	a.deleteConsumers()

	a.startWorker(a.count, host.Options{})
	assert.Equal(t, events.StatusCompleted, a.collect(unfinished).Ended().Status)
	a.assertNoRepeats(3)
}
