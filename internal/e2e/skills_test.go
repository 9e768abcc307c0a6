package e2e

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestSkillsListShowsARuns(t *testing.T) {
	r := newRig(t, "providers:\n  main: {type: openai-chat, base_url: \"$MODEL\"}\nagents:\n  default: {model: main/m, permissions: {skills: {deny: [barred]}}}\n",
		func(req keeltest.Request, reply *keeltest.Reply) {
			if req.Results() == nil {
				reply.Call("load_skill", `{"id":"style"}`)
				return
			}
			reply.Say("Done.")
		})
	r.writeSkillFile("refunds", "description: d\nmetadata: {dependencies: '[tone]', trigger: '{type: intent_match, patterns: [refund]}'}", "Be fair.")
	r.writeSkillFile("hidden", "description: d\ndisable-model-invocation: true", "")
	for _, id := range []string{"barred", "idle", "style", "tone"} {
		r.writeSkillFile(id, "description: d", "Words.")
	}
	r.serve()
	answer, err := r.client.Ask(r.ctx, "default", keel.Prompt{Text: "A refund, please"})
	require.NoError(t, err)

	out, _ := r.do(0, "kctl", "skills", "list", "--run", answer.Run)
	assert.Regexp(t, `^SKILL +AVAILABLE +ENABLED +LOADED +BY +BYTES
barred +yes +no +no +- +0
hidden +yes +no +no +- +0
idle +yes +yes +no +- +0
refunds +yes +yes +yes +intent +\d+
style +yes +yes +yes +model +6
tone +yes +yes +yes +dependency +\d+
$`, out)
	out, _ = r.do(0, "kctl", "skills", "list", "--run", answer.Run, "--json")
	assert.Contains(t, out, `{"id":"style","available":true,"enabled":true,"loaded":true,"by":"model","bytes":6}`)
	r.do(1, "kctl", "skills", "list", "--run", "nonsense")
	r.do(2, "kctl", "skills", "list", "--run", answer.Run, "--tag", "a")
}
