package files_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/tools/files"
)

const batchSize = 300

func batchOf(content string) tree {
	all := tree{}
	for i := range batchSize {
		all[fmt.Sprintf("d/%03d", i)] = content
	}
	return all
}

// TestCallToKill is the process that killDuring starts.
func TestCallToKill(t *testing.T) {
	tool := os.Getenv("KEEL_TEST_TOOL")
	if tool == "" {
		t.Skip("another test runs it")
	}
	d := newDesk(t, nil)
	d.dir = os.Getenv("KEEL_TEST_WORKSPACE")
	var edits []args
	for i := range batchSize {
		edits = append(edits, args{"path": fmt.Sprintf("d/%03d", i), "old_text": "old", "new_text": "new"})
	}
	if tool == "linked" {
		tool = "batch_edit"
		for i := range batchSize {
			require.NoError(t, os.Link(d.path(fmt.Sprintf("d/%03d", i)), d.path(fmt.Sprintf("d/%03d.link", i))))
		}
	}
	d.ok(tool, map[string]args{"batch_edit": {"edits": edits}, "copy": {"path": "d", "destination": "e"}}[tool])
}

// killDuring kills a call once it has got as far as reached says. It starts afresh if the call ended first.
func killDuring(t *testing.T, tool string, reached func(*desk) bool) *desk {
	self, err := os.Executable()
	require.NoError(t, err)
	for range 20 {
		d := newDesk(t, batchOf("old"))
		cmd := exec.Command(self, "-test.run", "^TestCallToKill$")
		cmd.Env = append(os.Environ(), "KEEL_TEST_TOOL="+tool, "KEEL_TEST_WORKSPACE="+d.dir, "TMPDIR="+t.TempDir())
		require.NoError(t, cmd.Start())
		ended := make(chan struct{}, 1)
		go func() { _ = cmd.Wait(); ended <- struct{}{} }()
		for len(ended) == 0 && !reached(d) {
			time.Sleep(100 * time.Microsecond)
		}
		_ = cmd.Process.Kill()
		<-ended
		if reached(d) && d.hasTempFiles() {
			return d
		}
	}
	t.Skip("this disk is too quick for a kill to land in the call")
	return nil
}

func (d *desk) hasTempFiles() bool {
	inner, _ := filepath.Glob(d.path("d/.keel-*.tmp"))
	copied, _ := filepath.Glob(d.path(".keel-*.tmp/*"))
	return len(inner)+len(copied) > 0
}

func (d *desk) hasEditedTheFirst() bool {
	first, _ := os.ReadFile(d.path("d/000"))
	return string(first) == "new"
}

func TestAKillLeavesAllOfAChangeOrNone(t *testing.T) {
	t.Run("among the renames, the next call finishes it", func(t *testing.T) {
		d := killDuring(t, "batch_edit", (*desk).hasEditedTheFirst)
		assert.Equal(t, "new", d.ok("read_file", args{"path": "d/299"}))
		assert.Equal(t, batchOf("new"), d.tree())
	})
	t.Run("among overwrites in place, the next call finishes it", func(t *testing.T) {
		d := killDuring(t, "linked", (*desk).hasEditedTheFirst)
		assert.Equal(t, "new", d.ok("read_file", args{"path": "d/299.link"}))
		want := batchOf("new")
		for name := range batchOf("new") {
			want[name+".link"] = "new"
		}
		assert.Equal(t, want, d.tree())
	})
	t.Run("a file that was edited since is kept", func(t *testing.T) {
		d := killDuring(t, "batch_edit", (*desk).hasEditedTheFirst)
		d.put(tree{"d/299": "a person's"})
		require.NoError(t, files.Repair(d.dir))
		want := batchOf("new")
		want["d/299"] = "a person's"
		assert.Equal(t, want, d.tree())
	})
	for _, tool := range []string{"batch_edit", "copy"} {
		t.Run("among the temp files of "+tool+", it is undone", func(t *testing.T) {
			d := killDuring(t, tool, func(d *desk) bool {
				last, _ := filepath.Glob(d.path("d/.keel-*-299.tmp"))
				return d.hasTempFiles() && len(last) == 0 && !d.hasEditedTheFirst()
			})
			require.NoError(t, files.Repair(d.dir))
			assert.Equal(t, batchOf("old"), d.tree())
		})
	}
}
