//go:build unix

package e2e

import (
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestAForksWarningIsShownAndOutlivesAKill(t *testing.T) {
	r := newRig(t, strings.Replace(payConfig, "    approve: [pay]\n", "", 1), obey)
	runtime := r.serve()
	var paid atomic.Int32
	r.service("shop.pay", func(*nats.Msg) string { paid.Add(1); return "paid" })
	original := r.prompt(`pay {"n":1} && pay {"n":2}`)
	r.collect(original)
	warning := "needs approval because this is a fork, and the original already made this call (" + original

	asking := r.spawn("kctl", "fork", original, "--at", "1", "--id", "once")
	r.await(&asking.stderr, warning+" id1")
	asking.kill()
	runtime.kill()
	r.serve()

	fork, _ := r.do(0, "kctl", "fork", original, "--at", "1", "--id", "once", "--detach")
	fork = strings.TrimSpace(fork)
	for _, args := range [][]string{{"approvals"}, {"approvals", "--full"}, {"replay", fork}} {
		shown, _ := r.do(0, "kctl", args...)
		assert.Equal(t, 2, strings.Count(shown, warning), shown)
	}
	require.NoError(t, r.client.Approve(r.ctx, fork, keel.Verdict{CallID: "id0"}))
	require.NoError(t, r.client.Deny(r.ctx, fork, keel.Verdict{CallID: "id1"}))
	assert.Len(t, keeltest.All[events.ApprovalRequested](r.collect(fork)), 2)
	assert.EqualValues(t, 3, paid.Load())

	r.do(0, "kctl", "fork", original, "--at", "1", "--live")
	assert.EqualValues(t, 5, paid.Load())
}

func TestAlwaysDoesNotAnswerAWarning(t *testing.T) {
	r := newRig(t, strings.Replace(payConfig, "    approve: [pay]\n", "", 1), obey)
	r.serve()
	r.service("shop.pay", func(*nats.Msg) string { return "paid" })
	original := r.prompt(`pay {"n":1} && pay {"n":2}`)
	r.collect(original)

	fork := r.onTerminal("kctl", "fork", original, "--at", "1")
	for _, answer := range []string{"always", "n not again"} {
		assert.Contains(t, fork.expect("[n]o [reason]: "), "├ It needs approval because this is a fork")
		fork.press(answer + "\r")
	}
	fork.expect("Results: paid | The call was not approved, and did not run. The reason: not again")
	fork.exitsCleanly()
}

func TestChatAsksOnceAboutEachWriteToASkill(t *testing.T) {
	r := newRig(t, chatConfig, obey)
	chat := r.onTerminal("runtime", "--chat")
	// The first has the agent's own rule to answer too, and the second comes after "always".
	for _, skill := range []string{"skills/first/SKILL.md", "skills/second/SKILL.md"} {
		chat.say(writes(skill))
		assert.Regexp(t, "├ It needs approval because .*"+skill, chat.expect("[n]o [reason]: "))
		assert.Empty(t, r.contentOf(skill))
		chat.press("always\r")
		assert.NotContains(t, chat.expect("completed in"), "Allow")
		assert.Equal(t, "text\n", r.contentOf(skill))
	}
	chat.say(writes("notes.txt"))
	assert.Contains(t, chat.expect("completed in"), "always allowed")
}
