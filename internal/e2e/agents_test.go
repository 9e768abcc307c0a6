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

func (r *rig) read(name string) string {
	content, err := os.ReadFile(filepath.Join(r.dir, name))
	require.NoError(r.t, err)
	return string(content)
}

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
