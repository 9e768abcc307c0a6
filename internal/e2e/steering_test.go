//go:build unix

package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestKctlSteersARunAndCorrectsItsCall(t *testing.T) {
	r := newRig(t, strings.Replace(chatConfig, "    approve:", "    when_busy: steer\n    approve:", 1), func(req keeltest.Request, reply *keeltest.Reply) {
		if len(req.Messages) == 1 {
			callsFromPrompt(req, reply)
			return
		}
		reply.Say("heard ", req.Prompt())
	})
	r.serve()
	first := r.spawn("kctl", "ask", "--session", "s", writes("a.txt"))
	r.await(&first.stderr, "kctl deny")
	run := listed[keel.Approval](r, "approvals")[0].Run
	second := r.spawn("kctl", "ask", "--session", "s", "be brief")
	keeltest.Eventually(t, "the second prompt", func() bool { return len(listed[keel.Run](r, "runs")) == 2 })

	for _, bad := range []string{"", "{path: b.txt}", `{"path": 7}`} {
		r.do(1, "kctl", "approve", run, "--arguments", bad)
	}
	r.do(0, "kctl", "approve", run, "--arguments", `{"path": "b.txt", "content": "corrected"}`)
	assert.Zero(t, r.exitCode(first))
	assert.Zero(t, r.exitCode(second))
	assert.Equal(t, "corrected", r.contentOf("b.txt"))
	assert.Equal(t, []string{"heard be brief\n", "heard be brief\n"}, []string{first.stdout.String(), second.stdout.String()})
	assert.Contains(t, second.stderr.String(), "joins the run under way, "+run)
	transcript, _ := r.do(0, "kctl", "replay", "--verify", run)
	assert.Regexp(t, `(?s)corrected to: .*b\.txt.*steered by.*heard be brief`, transcript)
}
