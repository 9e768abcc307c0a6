//go:build unix

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/skills"
)

func (r *rig) writeSkillFile(folder, front, body string) {
	require.NoError(r.t, os.MkdirAll(filepath.Join(r.dir, "skills", folder), 0o700))
	r.write(filepath.Join("skills", folder, "SKILL.md"), "---\n"+front+"\n---\n"+body)
}

func TestSkillsCheckNeedsNoRuntime(t *testing.T) {
	r := newRig(t, "", echo)
	r.writeSkillFile("tone", "description: Be kind.", "")
	out, _ := r.do(0, "kctl", "skills", "check", "skills", "--json")
	assert.JSONEq(t, `{"id":"tone","description":"Be kind.","tags":[],"path":"skills/tone/SKILL.md"}`, out)

	r.writeSkillFile("one", "name: twin\ndescription: One.", "")
	r.writeSkillFile("two", "name: twin\ndescription: Two.", "")
	r.writeSkillFile("watch", "description: Watch.\ntrigger:\n  type: event\n  event: a.b\n  filter: data.n >", "")
	out, problems := r.do(1, "kctl", "skills", "check", "skills")
	assert.Regexp(t, `tone +- +- +Be kind\.`, out)
	assert.Regexp(t, "skills/one/SKILL.md: duplicate id .* skills/two/SKILL.md\nskills/watch/SKILL.md:6: trigger.filter", problems)

	_, problems = r.do(1, "kctl", "skills", "check", "missing")
	assert.Contains(t, problems, "missing: no such file")
	r.do(2, "kctl", "skills", "check")
	r.do(2, "kctl", "skills", "list", "--trigger", "sometimes")
}

func TestSkillsListAndShow(t *testing.T) {
	r := newRig(t, config, echo)
	r.writeSkillFile("refunds", "description: Pays back.\ntags: [money]\ncategory: shop\ntrigger: {type: intent_match, patterns: [refund]}", "Be fair.")
	r.writeSkillFile("broken", "name: broken", "")
	for i := range 150 { // Together they exceed one message.
		r.writeSkillFile(fmt.Sprint("bulk", i), "description: "+strings.Repeat("word ", 2000), "")
	}
	r.serve()

	all, err := r.client.Skills(r.ctx, skills.Query{})
	require.NoError(t, err)
	require.Len(t, all, 151)
	assert.Equal(t, "refunds", all[150].ID)
	for _, filter := range []string{"--tag=MONEY", "--category=shop", "--intent=a refund, please", "--trigger=intent_match", "pays"} {
		out, _ := r.do(0, "kctl", "skills", "list", filter)
		assert.Regexp(t, `^SKILL.*\nrefunds +intent_match +money +Pays back\.\n$`, out)
	}

	out, _ := r.do(0, "kctl", "skills", "show", "refunds")
	assert.Regexp(t, `(?s)^id +refunds\n.*\n\nBe fair\.\n$`, out)
	_, why := r.do(1, "kctl", "skills", "show", "refund")
	assert.Contains(t, why, `did you mean "refunds"`)
	_, why = r.do(1, "kctl", "skills", "show", "broken")
	assert.Contains(t, why, "description is missing")

	r.writeSkillFile("broken", "description: Mended.", "Now it works.")
	out, _ = r.do(0, "kctl", "skills", "show", "broken", "--json")
	assert.Contains(t, out, `"body":"Now it works."`)
}
