package host_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

// The worker takes a waiting prompt before its start is over, and a start that fails waits for that handler.
func TestAStartThatFailsWithAPromptInHandReturns(t *testing.T) {
	t.Parallel()
	server := keeltest.Configured(t, keeltest.FreePort(t), `jetstream {store_dir: $STORE}
		authorization {users: [{user: admin, password: p},
		{user: worker, password: p, permissions: {publish: {deny: ["$JS.API.CONSUMER.*.KEEL_TIMERS.>"]}}}]}`)
	address := server.URL[len("nats://"):]
	r := newRigOn(t, keeltest.NATS{URL: "admin:p@" + address, Replicas: 1}, echo)
	require.NoError(t, r.startWith(oneAgent, host.Options{}).Close())
	run := r.prompt(keel.Prompt{Text: "hi"})

	opts := r.options(oneAgent, host.Options{})
	opts.NATS = "worker:p@" + address
	failed := make(chan error)
	go func() {
		_, err := host.Start(context.Background(), opts)
		failed <- err
	}()
	assert.ErrorContains(t, keeltest.Receive(t, "the start to fail", failed), "permissions")

	r.start(1, oneAgent)
	assert.Equal(t, "hi", r.collect(run).Ended().Output)
}
