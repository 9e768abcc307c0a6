package host_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"

	"github.com/nats-io/nats.go/jetstream"
)

func TestAFullStoreRefusesNewPromptsAndFinishesOldOnes(t *testing.T) {
	t.Parallel()
	// The account's limit is a hard one: nothing at all is stored beyond it.
	r := newRigOn(t, keeltest.Configured(t, keeltest.FreePort(t), `jetstream {store_dir: $STORE}
		no_auth_user: u
		accounts {A {users: [{user: u, password: p}], jetstream {max_file: 4MB}}}`), calling("slow", "{}"))
	release := make(chan struct{})
	slow := []tools.Tool{tool("slow", func(context.Context, tools.Call) (string, error) { <-release; return "done", nil })}
	r.startWith(oneAgent, host.Options{Tools: slow, Roles: []host.Role{host.RoleTools}})
	_, err := r.jetStream().Publish(r.ctx, "keel.prompt.default", []byte(`{"text":"not yet on its session's subject","id":"early"}`))
	require.NoError(t, err)
	queued := r.prompt(keel.Prompt{Text: "queued"})

	ballast, err := r.jetStream().CreateStream(r.ctx, jetstream.StreamConfig{Name: "ballast"})
	require.NoError(t, err)
	for range 37 {
		_, err := r.jetStream().Publish(r.ctx, "ballast", []byte(strings.Repeat("x", 100<<10)))
		require.NoError(t, err)
	}
	submit := func() error {
		_, err := r.client.Prompt(r.ctx, "", keel.Prompt{Text: "one more", ID: "same"})
		return err
	}
	keeltest.Eventually(t, "the client to be refused", func() bool { return errors.Is(submit(), keel.ErrFull) })
	_, err = r.jetStream().Publish(r.ctx, "keel.prompt.default.s", []byte("plain"))
	require.ErrorContains(t, err, "the store is full")
	assert.Contains(t, r.ask("default", "asked").Error.Message, "the store is full")

	r.startWith(oneAgent, host.Options{Tools: slow})
	close(release)
	for _, run := range []string{queued, events.RefOf("default", "", "early").Run} {
		keeltest.Eventually(t, "the run to start", func() bool { return len(r.runs(keel.Filter{Status: events.StatusQueued})) == 0 })
		assert.Equal(t, "done", r.collect(run).Ended().Output)
	}
	require.ErrorIs(t, submit(), keel.ErrFull)

	require.NoError(t, ballast.Purge(r.ctx))
	keeltest.Eventually(t, "prompts to be taken again", func() bool { return submit() == nil })
	assert.Equal(t, "done", r.ask("default", "asked again").Output)
}
