package files_test

import (
	"context"
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/files"
	"github.com/keel-agents/keel/tools/protect"
)

// args are a call's arguments.
type args map[string]any

// tree maps names to contents. A content that starts with "-> " makes a link.
type tree map[string]string

// desk is a workspace, in which keel.yaml and state/store are private, and skills has the skills.
type desk struct {
	testing.TB
	dir      string
	tools    []tools.Tool
	agent    events.AgentSpec
	policy   protect.Policy
	approved bool
}

func noPolicy() protect.Policy { return protect.Policy{} }

func newDesk(t testing.TB, content tree) *desk {
	d := &desk{TB: t, dir: filepath.Join(t.TempDir(), "work"), agent: events.AgentSpec{MaxToolOutput: 16000}}
	require.NoError(t, os.Mkdir(d.dir, 0o755))
	d.policy = protect.Policy{Config: d.path("keel.yaml"), Store: d.path("state/store"), Skills: []string{d.path("skills")}}
	d.tools = files.Tools(func() protect.Policy { return d.policy })
	d.put(content)
	return d
}

func (d *desk) path(name string) string { return filepath.Join(d.dir, name) }

func (d *desk) put(content tree) {
	for name, data := range content {
		require.NoError(d, os.MkdirAll(filepath.Dir(d.path(name)), 0o755))
		if target, isLink := strings.CutPrefix(data, "-> "); isLink {
			require.NoError(d, os.Symlink(target, d.path(name)))
		} else {
			require.NoError(d, os.WriteFile(d.path(name), []byte(data), 0o644))
		}
	}
}

// tree reads back all that is in the workspace or beside it.
func (d *desk) tree() tree {
	found := tree{}
	require.NoError(d, filepath.WalkDir(filepath.Dir(d.dir), func(path string, e fs.DirEntry, err error) error {
		if err != nil || e.IsDir() {
			return err
		}
		name, _ := filepath.Rel(d.dir, path)
		if target, err := os.Readlink(path); err == nil {
			found[filepath.ToSlash(name)] = "-> " + target
			return nil
		}
		data, err := os.ReadFile(path)
		found[filepath.ToSlash(name)] = string(data)
		return err
	}))
	return found
}

func (d *desk) call(ctx context.Context, name string, a args) (tools.Result, error) {
	raw, err := json.Marshal(a)
	if err != nil {
		return tools.Result{}, err
	}
	tool := d.tools[slices.IndexFunc(d.tools, func(tool tools.Tool) bool { return tool.Spec().Name == name })]
	return tool.Call(ctx, tools.Call{Name: name, Arguments: raw, Workspace: d.dir, Spec: d.agent, Approved: d.approved})
}

// ok also checks what holds for every output.
func (d *desk) ok(name string, a args) string {
	d.Helper()
	result, err := d.call(d.Context(), name, a)
	require.NoError(d, err, "%s %v", name, a)
	assert.LessOrEqual(d, len(result.Output), d.agent.MaxToolOutput)
	assert.True(d, utf8.ValidString(result.Output))
	return result.Output
}

func (d *desk) fails(name string, a args, want string) {
	d.Helper()
	_, err := d.call(d.Context(), name, a)
	assert.ErrorContains(d, err, want, "%s %v", name, a)
}

func TestSpecs(t *testing.T) {
	var sensitive, idempotent []string
	for _, tool := range append(files.Tools(noPolicy), files.GenerateImage(nil, noPolicy)) {
		spec := tool.Spec()
		assert.True(t, spec.OnHost, spec.Name)
		assert.Equal(t, map[string]events.Need{"view_image": events.NeedsVision, "generate_image": events.NeedsImageModel}[spec.Name], spec.Needs)
		if spec.Sensitive {
			sensitive = append(sensitive, spec.Name)
		}
		if spec.Idempotent {
			idempotent = append(idempotent, spec.Name)
		}
		_, err := tool.Call(t.Context(), tools.Call{Arguments: json.RawMessage(`{}`)})
		assert.ErrorContains(t, err, "set the agent's `workspace`")
	}
	assert.ElementsMatch(t, strings.Fields("write_file edit batch_edit mkdir rm rename copy download_file generate_image"), sensitive)
	assert.ElementsMatch(t, strings.Fields("cwd ls exists read_file glob find_text view_image mkdir"), idempotent)
}

func TestToolsStopWithTheirContext(t *testing.T) {
	content := tree{"d/a": "old"}
	d := newDesk(t, content)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	for name, a := range map[string]args{
		"ls": {}, "glob": {"pattern": "**"}, "find_text": {"text": "x"}, "read_file": {"path": "d/a"},
		"write_file": {"path": "d/a", "content": "new"}, "edit": {"path": "d/a", "old_text": "old", "new_text": "new"},
		"rm": {"path": "d/a"}, "copy": {"path": "d", "destination": "e"}, "rename": {"path": "d", "destination": "e"},
	} {
		_, err := d.call(ctx, name, a)
		assert.ErrorIs(t, err, context.Canceled, name)
	}
	assert.Equal(t, content, d.tree())
}
