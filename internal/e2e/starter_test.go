//go:build unix

package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestTheStarterRunsWithNoKey(t *testing.T) {
	r := newRig(t, "", echo)
	r.do(0, "kctl", "init", "новый проект")
	r.dir = filepath.Join(r.dir, "новый проект")
	printed, _ := r.do(0, "kctl", "schema")
	assert.Equal(t, printed, r.read("keel.schema.json"))
	assert.Contains(t, r.read(".gitignore"), ".env\n.keel/\n")

	r.serve()
	answer, _ := r.do(0, "kctl", "ask", "--server", "nats://"+r.url+"/", "What files are here?")
	assert.Contains(t, answer, "AGENTS.md")

	replies, err := r.nc.SubscribeSync("tickets.triaged")
	require.NoError(t, err)
	require.NoError(t, r.nc.Flush())
	keeltest.Eventually(t, "the trigger to run", func() bool {
		triggers, _ := r.client.Triggers(r.ctx)
		return len(triggers) == 1 && triggers[0].Running
	})
	r.do(0, "kctl", "emit", "tickets.opened", `{"title": "The login page is blank"}`)
	reply, err := replies.NextMsgWithContext(r.ctx)
	require.NoError(t, err)
	assert.Contains(t, string(reply.Data), `"status":"completed"`)
	r.do(0, "kctl", "doctor")
}

func TestTheStartersCommentsWorkWhenTakenUp(t *testing.T) {
	r := newRig(t, "", echo)
	r.do(0, "kctl", "init")
	setting := regexp.MustCompile(`(?m)^( *)# ( *[a-z_]+:( |$))`)
	r.write("keel.yaml", setting.ReplaceAllString(r.read("keel.yaml"), "$1$2"))
	r.do(0, "kctl", "agents", "set", "default", "max_steps=5") // It saves only what a runtime would take.
	assert.Contains(t, r.read("keel.yaml"), "\n    model: local/")
}

func TestInitOverwritesNothing(t *testing.T) {
	r := newRig(t, "", echo)
	r.write("AGENTS.md", "Mine.")
	r.write(".gitignore", "/.env\r\n")
	did, advice := r.do(0, "kctl", "init")
	assert.Contains(t, did, "kept  AGENTS.md")
	assert.Contains(t, advice, "Add .keel to .gitignore")
	assert.Equal(t, "Mine./.env\r\n", r.read("AGENTS.md")+r.read(".gitignore"))

	r.write("keel.yaml", "version: 1")
	require.NoError(t, os.RemoveAll(filepath.Join(r.dir, "skills")))
	_, refusal := r.do(1, "kctl", "init")
	assert.Contains(t, refusal, "keel.yaml exists")
	assert.Equal(t, "version: 1", r.read("keel.yaml"))
	assert.NoDirExists(t, filepath.Join(r.dir, "skills"))
}

func TestEveryCommandHasAnExample(t *testing.T) {
	r := newRig(t, "", echo)
	section := func(help, heading string) string {
		_, rest, _ := strings.Cut(help, "\n"+heading+":\n")
		body, _, _ := strings.Cut(rest, "\n\n")
		return body
	}
	var walked []string
	var walk func(path ...string)
	walk = func(path ...string) {
		walked = append(walked, strings.Join(path, " "))
		help, _ := r.do(0, path[0], append(path[1:len(path):len(path)], "--help")...)
		assert.Contains(t, section(help, "Examples"), strings.Join(path, " "))
		for _, group := range regexp.MustCompile(`(?m)^(\w+ Commands):$`).FindAllStringSubmatch(help, -1) {
			for line := range strings.Lines(section(help, group[1])) {
				walk(append(path, strings.Fields(line)[0])...)
			}
		}
	}
	for _, name := range []string{"kctl", "runtime"} {
		walk(name)
		version, _ := r.do(0, name, "--version")
		assert.Contains(t, version, keel.Version)
	}
	assert.Subset(t, walked, []string{"kctl session import", "runtime completion"})
}

func TestCompletion(t *testing.T) {
	r := newRig(t, config, echo)
	offered := func(args ...string) (names []string) {
		out, _ := r.do(0, "kctl", append([]string{"__complete"}, args...)...)
		for line := range strings.Lines(out) {
			if !strings.HasPrefix(line, ":") {
				names = append(names, strings.Fields(line)[0])
			}
		}
		return names
	}
	script, _ := r.do(0, "kctl", "completion", "bash")
	assert.Contains(t, script, "__complete")
	r.do(2, "kctl", "completion", "csh")
	assert.Contains(t, offered("runs", "--status", ""), "waiting")
	assert.Empty(t, offered("replay", ""), "there is no server yet")
	assert.Contains(t, offered("agents", "show", ""), "default")
	assert.Contains(t, offered("skills", "list", "--trigger", ""), "schedule")
	out, _ := r.do(0, "kctl", "__complete", "ask", "--model", "")
	assert.Equal(t, ":4\n", out, "a model is no file")

	r.serve()
	var runs []string
	for _, session := range []string{"order-7", "two words"} {
		ref, err := r.client.Prompt(r.ctx, "", keel.Prompt{Text: "Hello.", Session: session})
		require.NoError(t, err)
		r.collect(ref.Run)
		runs = append(runs, ref.Run)
	}
	assert.Equal(t, []string{runs[1], runs[0]}, offered("replay", "r_"))
	assert.Equal(t, runs[:1], offered("retry", runs[1], ""))
	assert.Empty(t, offered("replay", runs[0], ""))
	assert.Equal(t, []string{"default"}, offered("session", "show", "--agent", ""))
	assert.Equal(t, []string{"order-7"}, offered("session", "show", ""))
}

func TestASlowStartShowsProgressOnATerminal(t *testing.T) {
	r := newRig(t, config, echo)
	piped := r.spawn("runtime", "--nats", r.url)
	r.await(&piped.stderr, "waiting for NATS")
	screen := r.onTerminal("runtime", "--nats", r.url)
	screen.expect("starting (")
	screen.expect("\r\x1b[J")
	assert.NotContains(t, piped.stderr.String(), "starting (")
}

func TestKctlAgentsShowsThePreset(t *testing.T) {
	r := newRig(t, "", echo)
	r.do(0, "kctl", "init")
	listed, _ := r.do(0, "kctl", "agents")
	assert.Regexp(t, `explore +\(preset`, listed)
	shown, _ := r.do(0, "kctl", "agents", "show", "explore")
	assert.Contains(t, shown, "tools: {allow: [cwd, exists, find_text, glob, ls, read_file]}")
	_, refusal := r.do(1, "kctl", "agents", "set", "explore", "permissions.tools.allow=exec")
	assert.Contains(t, refusal, "explore is a preset")

	r.do(0, "kctl", "agents", "add", "explore", "description=Mine.")
	listed, _ = r.do(0, "kctl", "agents")
	assert.Contains(t, listed, "Mine.")
	assert.NotContains(t, listed, "preset")
}
