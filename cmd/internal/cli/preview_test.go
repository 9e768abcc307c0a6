package cli_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
)

func TestAPreviewLeavesNothingOut(t *testing.T) {
	outside := t.TempDir()
	workspace := filepath.Join(outside, "work")
	require.NoError(t, os.Mkdir(workspace, 0o700))
	for _, name := range []string{"secret", "work/.env", "work/a.txt"} {
		require.NoError(t, os.WriteFile(filepath.Join(outside, name), []byte("old\n"), 0o600))
	}
	for _, test := range []struct{ name, tool, arguments, want string }{
		{"a gap", "exec", `{"command":"ls` + strings.Repeat(" ", 500) + `; rm x"}`, "│ ls⟨500 blanks⟩; rm x\n"},
		{"an invisible character", "exec", `{"command":"a\u200bb"}`, "│ a⟨U+200B⟩b\n"},
		{"an unknown argument", "exec", `{"command":"ls","Command":"rm x"}`, "│ ls\n├ Command: \"rm x\"\n"},
		{"another tool's shape", "exec", `{"command":1}`, "│ {\n│   \"command\": 1\n│ }\n"},
		{"a joined line", "edit", `{"path":"a","old_text":"x\n","new_text":"x"}`, "├ a\n│  x\n│ -\n"},
		{
			"all of an edit's text", "edit", `{"path":"a","old_text":"1\n2\n3\n4\n5","new_text":"1\n2\n3\n4\n6"}`,
			"├ a\n│  1\n│  2\n│  3\n│  4\n│ -5\n│ +6\n",
		},
		{
			"a batch", "batch_edit", `{"edits":[{"path":"a","old_text":"x","new_text":"y"},{"path":"b","old_text":"y","new_text":"z","replace_all":true}]}`,
			"├ a\n│ -x\n│ +y\n├ b\n│ -y\n│ +z\n├ replace_all: true\n",
		},
		{
			"a replaced file", "write_file", `{"path":"a.txt","content":"old"}`,
			"├ a.txt (replaces the file)\n├ at line 1\n│ -old\n│ +old\n├ no newline at the end\n",
		},
		{"a file outside", "write_file", `{"path":"../secret","content":"x"}`, "├ ../secret (1 byte, in place of any file there)\n│ +x\n"},
		{"a file of keys", "write_file", `{"path":".env","content":"x"}`, "├ .env (1 byte, in place of any file there)\n│ +x\n"},
	} {
		request := events.ApprovalRequested{Name: test.tool, Arguments: []byte(test.arguments)}
		_, body, _ := strings.Cut(cli.Preview(keel.Approval{ApprovalRequested: request}, workspace, false), "\n")
		assert.Equal(t, test.want, body, test.name)
	}
}
