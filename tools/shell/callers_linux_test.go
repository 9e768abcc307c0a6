package shell_test

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/tools/internal/process"
	"github.com/keel-agents/keel/tools/protect"
	"github.com/keel-agents/keel/tools/shell"
)

func TestCallersWithOneSessionNameShareNoTempFolderOrTask(t *testing.T) {
	r := newRig(t, shell.Options{})
	r.call.User = "ann"
	r.run(`echo mine > "$TMPDIR/note"`)
	task := r.begin("echo mine")
	r.awaitOutput(task, "mine")
	assert.Contains(t, r.run(`ls "$TMPDIR"`), "note")

	r.call.User = "bob"
	assert.NotContains(t, r.run(`ls "$TMPDIR"`), "note")
	_, err := r.use(t.Context(), "task_output", args{TaskID: task})
	assert.ErrorContains(t, err, "no task")
}

func TestACommandReachesNoOtherCallersFolder(t *testing.T) {
	needs(t, process.CanSandbox, process.CanProtectFiles)
	r := newRig(t, shell.Options{})
	project := r.call.Workspace
	tenant := filepath.Join(project, protect.CallersFolder, "acme")
	write(t, filepath.Join(tenant, "ann", "note"), "ann's")
	write(t, filepath.Join(tenant, "bob", "note"), "bob's")
	assert.NotRegexp(t, "'s|acme", r.run("cat .keel-callers/*/*/note 2>/dev/null; find . ; grep -r . . ; true"), "a secret reads as empty")
	assert.NotContains(t, r.run("cat .keel-callers/acme/ann/note; true"), "ann's")
	r.refusesEach("Read-only file system", "mv .keel-callers mine", "echo x > .keel-callers/acme/ann/note")

	// As when the project lies under /opt, which every command may read.
	r.call.Workspace, r.call.Spec.Exec.Read = filepath.Join(tenant, "bob"), []string{project}
	assert.Contains(t, r.run(`mkdir sub && cp note sub/copy && cat "$(realpath sub)/copy" && ls "$PWD"`), "bob's")
	assert.NotRegexp(t, "ann|acme", r.run("cat ../ann/note 2>/dev/null; ls .. ../..; true"))
	needsProgram(t, "git")
	assert.Contains(t, r.run("git init -q . && git add -A && git status --short"), "sub/copy")
}
