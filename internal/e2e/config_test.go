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
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"

	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/skills"
)

const commented = `# Our agents.
providers:
  main: {type: openai-chat, base_url: "http://127.0.0.1:1/v1", api_key: "${UNSET_KEY}"}   # from the vault

agents:
  # The front desk.
  support:
    model: main/small     # cheap
    system: ${GREETING:-Grüß Gott}

  old: {model: main/small}

skills: {paths: []}
`

func TestAgentEditsKeepTheRestOfTheFile(t *testing.T) {
	want := strings.NewReplacer(
		"main/small     #", "main/large     #",
		"Gott}\n", "Gott}\n    budget:\n      tokens: 500\n",
		"  old: {model: main/small}\n", "  triage:\n    model: main/small\n    system: |-\n      Sort: fast # or not\n      ${TONE:-calm}\n    permissions:\n      tools:\n        allow: [ls, '*_file']\n",
	).Replace(commented)
	for name, form := range map[string]struct {
		encoding.Encoding
		newline string
	}{"plain": {encoding.Nop, "\n"}, "BOM": {unicode.UTF8BOM, "\r\n"}, "UTF-16": {unicode.UTF16(unicode.LittleEndian, unicode.UseBOM), "\r\n"}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, "", echo)
			saved := func(source string) string {
				encoded, err := form.NewEncoder().String(strings.ReplaceAll(source, "\n", form.newline))
				require.NoError(t, err)
				return encoded
			}
			r.write("real.yaml", saved(commented))
			target := filepath.Join(r.dir, "real.yaml")
			require.NoError(t, os.Chmod(target, 0o660))
			require.NoError(t, os.Symlink("real.yaml", filepath.Join(r.dir, "keel.yaml")))

			r.do(0, "kctl", "agents", "set", "support", "model=main/large", "budget.tokens=500", "persona=")
			r.do(0, "kctl", "agents", "add", "triage", "model=main/small", "system=Sort: fast # or not\n${TONE:-calm}", "permissions.tools.allow=ls,*_file")
			r.do(0, "kctl", "agents", "rm", "old")

			assert.Equal(t, saved(want), r.read("real.yaml"))
			info, err := os.Stat(target)
			require.NoError(t, err)
			assert.EqualValues(t, 0o660, info.Mode())
			left, _ := os.ReadDir(r.dir)
			assert.Len(t, left, 2)

			listed, _ := r.do(0, "kctl", "agents")
			assert.Regexp(t, `support +main/large.*\ntriage +main/small`, listed)
			shown, _ := r.do(0, "kctl", "agents", "show", "support")
			assert.Equal(t, "support:\n  model: main/large     # cheap\n  system: ${GREETING:-Grüß Gott}\n  budget:\n    tokens: 500\n", shown)
			shown, _ = r.do(0, "kctl", "agents", "show", "support", "--json", "--config", target)
			assert.JSONEq(t, `{"name": "support", "model": "main/large", "system": "${GREETING:-Grüß Gott}", "budget": {"tokens": 500}}`, shown)
		})
	}
}

func TestAgentEditsThatCannotHoldAreRefused(t *testing.T) {
	r := newRig(t, commented, echo)
	for _, c := range []struct {
		code       int
		args, want string
	}{
		{1, "set support max_steps=5 model=mian/x", `agents.support.model: the provider "mian"`},
		{1, "set support max_steps=many", "expected a whole number"},
		{1, "set support model=", "say which model"},
		{1, "set support permissions.skills.allow=tone", `no skill "tone"`},
		{1, "set supprt max_steps=5", `did you mean "support"`},
		{1, "add support", "already has"},
		{1, "add a.b model=main/x", "the agent name"},
		{2, "set support systen=hi", `did you mean "system"`},
		{2, "set support max_steps", "expected KEY=VALUE"},
	} {
		_, stderr := r.do(c.code, "kctl", strings.Fields("agents "+c.args)...)
		assert.Contains(t, stderr, c.want)
	}
	assert.Equal(t, commented, r.read("keel.yaml"))
	r.do(0, "kctl", "agents", "rm", "old")
	_, stderr := r.do(1, "kctl", "agents", "rm", "support")
	assert.Contains(t, stderr, "the last agent")
}

func TestAgentEditsAtOnceLoseNothing(t *testing.T) {
	r := newRig(t, "", echo)
	var adding []*process
	for i := range 8 {
		adding = append(adding, r.spawn("kctl", "agents", "add", fmt.Sprint("agent", i)))
	}
	for _, p := range adding {
		require.Zero(t, r.exitCode(p))
	}
	listed, _ := r.do(0, "kctl", "agents", "list", "--json")
	assert.Equal(t, 8, strings.Count(listed, "\n"))
}

func TestARuntimeTakesUpAnAddedAgent(t *testing.T) {
	r := newRig(t, config, func(req keeltest.Request, reply *keeltest.Reply) { reply.Say(req.System[0]) })
	r.serve()
	r.do(0, "kctl", "agents", "add", "poet", "model=main/m", "system=Rhyme.")
	answer, _ := r.do(0, "kctl", "ask", "--agent", "poet", "hi")
	assert.Contains(t, answer, "Rhyme.")
}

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
