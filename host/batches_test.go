package host_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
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

func TestTheEventsOfABrokenSkillWaitForIt(t *testing.T) {
	r := newRig(t, sayThePrompt)
	const trigger = `trigger: {type: event, event: mail.in, reply: mail.read, batch: {quiet: %s, max: 2}}`
	r.writeSkill("mail", fmt.Sprintf(trigger, "1d"), "Read it.")
	r.start(1, strings.Replace(oneAgent, "{tools:", `{skills: {allow: ["*"]}, tools:`, 1))
	nextReply := r.subscribe("mail.read")
	// In another folder it has no last good version, just as after a restart.
	r.writeSkill("moved", "name: mail\n"+fmt.Sprintf(trigger, "soon"), "Read it.")
	require.NoError(t, os.RemoveAll(filepath.Join(r.dir, "skills/mail")))
	keeltest.Eventually(t, "the trigger to say why it waits", func() bool {
		all, err := r.client.Triggers(r.ctx)
		return err == nil && len(all) == 1 && strings.Contains(all[0].Problem, "soon")
	})
	for _, id := range []string{"m1", "m2"} {
		_, err := r.client.Emit(r.ctx, "mail.in", keel.Emission{ID: id})
		require.NoError(t, err)
	}
	r.writeSkill("moved", "name: mail\n"+fmt.Sprintf(trigger, "1d"), "Read it.")
	assert.Equal(t, "m2", nextReply().CausationID)
}
