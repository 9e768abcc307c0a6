package host_test

import (
	"encoding/json"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/local"
	"github.com/keel-agents/keel/tools/shell"
)

// autoApprovingAgent asks nobody before a tool runs, and has every skill.
const autoApprovingAgent = `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s, api_key: sk-written-out}
agents:
  default:
    model: main/m
    permissions: {tools: {allow: ["*"]}, skills: {allow: ["*"]}}
    auto_approve: ["*"]
`

const plainSkill = "---\nname: plain\ndescription: A skill.\n---\nBody."

func needsSandbox(t *testing.T) {
	if err := shell.CheckSandbox(events.ExecSpec{Network: true}); err != nil {
		t.Skip("needs the full sandbox: ", err)
	}
}

func (r *rig) exec(command string) string {
	arguments, err := json.Marshal(map[string]string{"command": command})
	require.NoError(r.t, err)
	return r.ask("default", "exec "+string(arguments)).Output
}

func TestLoadSkillAndInstructionsKeepToThePolicy(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	r.write("SKILL.md", plainSkill)
	r.write("notes.md", "Notes.")
	require.NoError(t, os.Symlink(".", filepath.Join(r.dir, "skills")))
	r.write("data/token", "sk-token")
	h := r.startWith(autoApprovingAgent, host.Options{Data: filepath.Join(r.dir, "data")})
	require.NoError(t, os.Link(filepath.Join(r.dir, "keel.yaml"), filepath.Join(r.dir, "AGENTS.md")))
	require.Len(t, h.Skills().List(), 1)

	assert.Equal(t, "Notes.", r.ask("default", `load_skill {"id":"plain","path":"notes.md"}`).Output)
	for _, path := range []string{"keel.yaml", "skills/keel.yaml", "AGENTS.md", "data/token"} {
		assert.Contains(t, r.ask("default", fmt.Sprintf(`load_skill {"id":"plain","path":%q}`, path)).Output, "private", path)
	}
	log, err := json.Marshal(r.run(keel.Prompt{Text: `load_skill {"id":"plain"}`}))
	require.NoError(t, err)
	assert.NotContains(t, string(log), "sk-written-out")
}

func TestAFileToolWritesASkillOnlyOnceAPersonApproves(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	r.start(1, autoApprovingAgent)
	path := filepath.Join(r.dir, "skills/plain/SKILL.md")
	run := r.prompt(keel.Prompt{Text: fmt.Sprintf(`write_file {"path":%q,"content":%q}`, path, plainSkill)})
	r.awaitApprovals(1)
	assert.NoFileExists(t, path)
	require.NoError(t, r.client.Approve(r.ctx, run, keel.Verdict{}))
	r.collect(run)
	assert.FileExists(t, path)
}

func TestACommandCannotAddASkillThroughALinkInTheSkills(t *testing.T) {
	needsSandbox(t)
	r := newRig(t, callsFromPrompt)
	r.write("skills/plain/SKILL.md", plainSkill)
	require.NoError(t, os.Symlink("../later", filepath.Join(r.dir, "skills/later")))
	r.write("real/SKILL.md", strings.Replace(plainSkill, "plain", "real", 1))
	require.NoError(t, os.Mkdir(filepath.Join(r.dir, "skills/alias"), 0o700))
	require.NoError(t, os.Symlink("../../real/SKILL.md", filepath.Join(r.dir, "skills/alias/SKILL.md")))
	r.start(1, autoApprovingAgent)
	assert.Contains(t, r.exec("mkdir later"), "Read-only")
	assert.Contains(t, r.exec("mkdir real/references"), "Read-only")
}

func TestACommandReachesNeitherKeelsPortsNorItsTokens(t *testing.T) {
	needsSandbox(t)
	tokens, err := local.Dir()
	require.NoError(t, err)
	r := newRig(t, callsFromPrompt)
	h := r.startWith(autoApprovingAgent+fmt.Sprintf("    exec: {network: true, read: [%q]}\n", tokens), host.Options{HTTP: "127.0.0.1:0"})
	connect := func(server string) string {
		u, err := url.Parse(server)
		require.NoError(t, err)
		return r.exec("echo > /dev/tcp/127.0.0.1/" + u.Port() + " && echo connected")
	}
	assert.Contains(t, connect(r.model.URL), "connected")
	assert.Contains(t, connect(h.URL()), "Permission denied")
	assert.Contains(t, connect(h.HTTPURL()), "Permission denied")

	records, err := filepath.Glob(filepath.Join(tokens, "running", "*.json"))
	require.NoError(t, err)
	require.NotEmpty(t, records)
	assert.NotContains(t, r.exec("cat '"+strings.Join(records, "' '")+"'"), "http_token")
}

func TestAStartClearsWhatAKillLeftInEachWorkspace(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	// The journal of a write to the file "a".
	journal := r.write("work/s1/.keel-journal.tmp", `{"id": 1, "files": [{"name": "YQ=="}]}`)
	draft := r.write("work/s1/.keel-1-0.tmp", "half")
	r.start(1, oneAgent+"    workspace: work/{{session}}\n")
	assert.NoFileExists(t, journal)
	assert.NoFileExists(t, draft)
}
