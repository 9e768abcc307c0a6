package skills_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/skills"
)

func TestLoadHoldsDeclaredPermissionsAgainstTheRuns(t *testing.T) {
	always := []events.Approval{{}}
	access := skills.Access{Denied: []string{"download_file", "rm"}, Tools: []events.ToolSpec{
		{Name: "read_file"}, {Name: "write_file", Approve: always}, {Name: "exec", Approve: always}, {Name: "agent__scout"},
		{Name: "refund", Approve: []events.Approval{{When: "args.amount > 50"}}}, {Name: "git__log", Server: "git"},
	}}
	report := func(declared string) string {
		ix := open(tree{"a/SKILL.md": skillMD("a", "permissions: "+declared, "Do it.")}.write(t)).Snapshot()
		_, output, err := ix.CallLoadTool(json.RawMessage(`{"id":"a"}`), access, 1000)
		require.NoError(t, err)
		_, lines, _ := strings.Cut(output, "In this run they are:\n- ")
		return strings.ReplaceAll(lines, "\n- ", "; ")
	}
	for declared, want := range map[string]string{
		`{filesystem: read, network: all, shell: true}`:      "Granted: filesystem read; Need approval: shell; Denied: network all",
		`{filesystem: {read: true, write: [out]}}`:           "Granted: filesystem read; Need approval: filesystem write out",
		`{filesystem: read-write, network: none, exec: no}`:  "Need approval: filesystem read-write",
		`{tools: {allow: [refund, rm, "r*"], deny: [exec]}}`: "Need approval for some calls: tools refund; Denied: tools rm, tools r*",
		`{mcps: [git, jira], subagents: scout, skills: [b]}`: "Granted: mcps git, subagents scout; Denied: mcps jira, skills b",
		`["fs:read", "Bash(git *)", read_file, rm, camera]`:  "Granted: fs read, read_file; Need approval: Bash git *; Denied: rm; Unknown here, so not granted: camera",
		`network, filesystem.write`:                          "Need approval: filesystem write; Denied: network",
		`{network: false}`:                                   "",
		`none`:                                               "",
	} {
		assert.Equal(t, want, report(declared), declared)
	}
	access.Exec.Network = true
	assert.Equal(t, "Need approval: network example.com", report(`{network: [example.com]}`))
}
