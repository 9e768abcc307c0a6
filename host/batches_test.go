package host_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestErasingAUserTakesTheirEventsOutOfBatches(t *testing.T) {
	r, store := newRigWithStore(t)
	r.writeSkill("mail", `trigger: {type: event, event: mail.in, reply: mail.read, caller: {user: "{{ data.from }}"}, batch: {quiet: 1d, max: 3}}`, "Read it.")
	r.startWith(forgetfulAgents, host.Options{Data: store})
	nextReply := r.subscribe("mail.read")
	send := func(user string, numbers ...int) {
		for _, n := range numbers {
			_, err := r.client.Emit(r.ctx, "mail.in", keel.Emission{ID: fmt.Sprint(user, n), Data: fmt.Appendf(nil, `{"from":%q}`, user)})
			require.NoError(t, err)
		}
	}
	send("zqxbob", 1)
	send("zqxann", 1, 2, 3, 4, 5)
	assert.Equal(t, "zqxann3", nextReply().CausationID)
	keeltest.Eventually(t, "the rest to wait", func() bool {
		all, err := r.client.Triggers(r.ctx)
		return err == nil && all[0].Waiting == 3 && all[0].Lag == 0
	})

	erased, err := r.client.EraseUser(r.ctx, "", "zqxann", keel.EraseOptions{})
	require.NoError(t, err)
	assert.Equal(t, []int{1, 5}, []int{erased.Runs, erased.Events})
	assert.Empty(t, filesWith(t, "zqxann", store))

	keeltest.Eventually(t, "the client to reconnect", func() bool { return r.nc.Flush() == nil })
	send("zqxbob", 2, 3)
	assert.Equal(t, "zqxbob3", nextReply().CausationID)
	assert.Regexp(t, `(?s)3 in all.*zqxbob1.*zqxbob2.*zqxbob3`, r.lastRequest().Prompt())
}
