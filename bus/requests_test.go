package bus_test

import (
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestASlowControlRequestHoldsUpOnlyItsOwnRun(t *testing.T) {
	t.Parallel()
	b, ctx := provisioned(t, keeltest.Server(t)), keeltest.Context(t)
	nc, release := b.JetStream().Conn(), make(chan struct{})
	var order []string
	subs, err := b.Runs.ServeControl(func(c bus.Control) error {
		if c.Run == "slow" {
			<-release
			order = append(order, c.By)
		}
		return nil
	})
	require.NoError(t, err)
	for _, by := range []string{"1", "2", "3"} {
		require.NoError(t, nc.PublishRequest("keel.control.a.slow.approve", nats.NewInbox(), fmt.Appendf(nil, `{"by":%q}`, by)))
	}
	require.NoError(t, b.Runs.Control(ctx, bus.Control{Agent: "a", Run: "other", Verb: bus.Cancel}))
	close(release)
	b.Requests.Drain(ctx, subs...)
	assert.Equal(t, []string{"1", "2", "3"}, order)
}

func TestASlowAskHoldsUpOnlyItsOwnSession(t *testing.T) {
	t.Parallel()
	b, ctx := provisioned(t, keeltest.Server(t)), keeltest.Context(t)
	slow := keeltest.Freeze(ctx)
	subs, err := b.Inbox.ServeAsks(slow, func(err error) { assert.NoError(t, err) })
	require.NoError(t, err)
	ask := func(session, text string) {
		require.NoError(t, b.JetStream().Conn().PublishRequest("keel.ask.a."+session, nats.NewInbox(), []byte(text)))
	}
	stored := func(session string) (texts []string) {
		for q, err := range b.Inbox.OfSession(ctx, events.Ref{Agent: "a", Session: session}, 0) {
			require.NoError(t, err)
			texts = append(texts, q.Prompt.Text)
		}
		return texts
	}

	var want []string
	for i := range 50 {
		want = append(want, strconv.Itoa(i))
		ask("slow", want[i])
	}
	keeltest.Receive(t, "the slow write", slow.Began)
	ask("other", "hi")
	keeltest.Eventually(t, "the other session's prompt", func() bool { return len(stored("other")) == 1 })
	assert.Empty(t, stored("slow"))
	close(slow.Thaw)
	b.Requests.Drain(ctx, subs...)
	assert.Equal(t, want, stored("slow"))
}

func TestRequestsRunConcurrentlyUpToALimit(t *testing.T) {
	t.Parallel()
	const limit = 1024
	b, ctx := provisioned(t, keeltest.Server(t)), keeltest.Context(t)
	release := make(chan struct{})
	var running, handled atomic.Int32
	sub, err := b.Requests.Serve("keel.test", "", func(string, []byte) ([]byte, error) {
		assert.LessOrEqual(t, running.Add(1), int32(limit))
		<-release
		running.Add(-1)
		handled.Add(1)
		return nil, nil
	})
	require.NoError(t, err)
	for range 2 * limit {
		require.NoError(t, b.JetStream().Conn().Publish("keel.test", nil))
	}
	keeltest.Eventually(t, "every request to be taken", func() bool {
		taken, _ := sub.Delivered()
		return taken == 2*limit && running.Load() >= limit
	})
	close(release)
	b.Requests.Drain(ctx, sub)
	assert.EqualValues(t, 2*limit, handled.Load())
}

func TestATasksOwnerAnswersOnNoReservedSubject(t *testing.T) {
	t.Parallel()
	b, ctx := provisioned(t, keeltest.Server(t)), keeltest.Context(t)
	nc, ref := b.JetStream().Conn(), events.Ref{Agent: "a", Session: "s"}
	_, err := b.Tasks.Own(ref, "one", func(bus.TaskRequest) {})
	require.NoError(t, err)
	reserved, err := nc.SubscribeSync("keel.ask.other")
	require.NoError(t, err)
	require.NoError(t, nc.PublishRequest("keel.task.a.s.one.owner", reserved.Subject, []byte("ping")))
	require.NoError(t, b.Tasks.Ask(ctx, ref, "one", bus.TaskPing))
	pending, _, _ := reserved.Pending()
	assert.Zero(t, pending)
}
