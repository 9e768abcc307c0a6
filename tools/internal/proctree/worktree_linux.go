package proctree

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/internal/walls"
)

// worktree is the working tree of a wrapped git command. Paths in it are relative to its top.
type worktree struct {
	command            gitCommand
	top, gitDir, index string
}

func findWorktree(g gitCommand) (worktree, error) {
	query := []string{"rev-parse", "--path-format=absolute", "--show-toplevel", "--git-dir", "--git-path", "index"}
	out, err := exec.Command(g.program, slices.Concat(g.options, query)...).Output()
	lines := strings.Split(strings.TrimSuffix(string(out), "\n"), "\n")
	if err != nil || len(lines) != 3 {
		return worktree{}, errors.New("no working tree")
	}
	return worktree{command: g, top: lines[0], gitDir: lines[1], index: lines[2]}, nil
}

// git runs the real git at the top of the tree.
func (w worktree) git(args ...string) (string, error) {
	place := []string{"-C", w.top, "--git-dir", w.gitDir, "--work-tree", w.top}
	out, err := exec.Command(w.command.program, slices.Concat(w.command.options, place, args)...).Output()
	if exit, failed := errors.AsType[*exec.ExitError](err); failed {
		err = fmt.Errorf("%s: %s", args[0], strings.TrimSpace(string(exit.Stderr)))
	}
	return string(out), err
}

func (w worktree) list(args ...string) []string {
	out, _ := w.git(append(args, "-z")...) // The command itself will meet the same fault, and report it.
	return splitPaths(out)
}

func splitPaths(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == 0 })
}

func (w worktree) userExcludes() string {
	file, _ := w.git("config", "--path", "--default", "~/.config/git/ignore", "core.excludesFile")
	file = strings.TrimSuffix(file, "\n")
	if !filepath.IsAbs(file) {
		file = filepath.Join(w.top, file)
	}
	patterns, _ := os.ReadFile(file) // There need be none.
	return string(patterns)
}

// isWalled asks the broker whether a path, or anything below it, is protected. The kernel refuses
// both renames, the first since the target exists and the second since it leaves /proc, but the broker judges first.
func (w worktree) isWalled(path string) bool {
	path = filepath.Join(w.top, path)
	err := unix.Renameat2(unix.AT_FDCWD, path, unix.AT_FDCWD, path, unix.RENAME_NOREPLACE)
	if errors.Is(err, unix.ENOENT) {
		err = unix.Renameat2(unix.AT_FDCWD, "/proc/version", unix.AT_FDCWD, path, unix.RENAME_NOREPLACE)
	}
	return errors.Is(err, errWalled)
}

// isInTheWay reports whether the command would fail on a protected file. One that git can read, such as a skill, it may commit.
func (w worktree) isInTheWay(path string) bool {
	if useOf(w.command.subcommand) == gitRewrites {
		return true
	}
	fd, err := unix.Open(filepath.Join(w.top, path), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err == nil {
		unix.Close(fd)
	}
	return errors.Is(err, unix.EACCES)
}

// changedProtected returns the tracked files to pass over.
func (w worktree) changedProtected() []string {
	paths := w.list("diff-files", "--name-only", "--ignore-submodules", "--diff-filter=MTD")
	if w.command.subcommand == "grep" || w.command.subcommand == "diff" { // These also read files that have not changed.
		paths = append(paths, slices.DeleteFunc(w.list("ls-files"), func(path string) bool { return !hasSecretsName(path) })...)
	}
	paths = slices.DeleteFunc(paths, func(path string) bool { return !w.isInTheWay(path) || !w.isWalled(path) })
	return append(paths, w.leftSkipped()...)
}

// hasSecretsName spares asking the broker about each file of a large repository.
func hasSecretsName(path string) bool {
	return walls.IsEnvFile(filepath.Base(path)) || filepath.Ext(path) == ".yaml" || filepath.Ext(path) == ".yml"
}

// untrackedProtected returns the untracked files and folders to pass over.
func (w worktree) untrackedProtected() (paths []string) {
	query := []string{"ls-files", "--others", "--directory"}
	if w.command.subcommand != "clean" && !w.command.stashesIgnored() {
		query = append(query, "--exclude-standard")
	}
	for _, path := range w.list(query...) {
		paths = append(paths, w.protectedBelow(filepath.Clean(path))...)
	}
	return slices.DeleteFunc(paths, func(path string) bool { return !w.isInTheWay(path) })
}

// protectedBelow names a folder only if nothing in it is the cause, so that its other files stay git's.
func (w worktree) protectedBelow(path string) (paths []string) {
	if !w.isWalled(path) {
		return nil
	}
	if info, err := os.Lstat(filepath.Join(w.top, path)); err == nil && info.IsDir() {
		entries, _ := os.ReadDir(filepath.Join(w.top, path)) // Then the folder is passed over whole.
		for _, entry := range entries {
			paths = append(paths, w.protectedBelow(filepath.Join(path, entry.Name()))...)
		}
	}
	if len(paths) == 0 {
		return []string{path}
	}
	return paths
}

// journal lists the files that are marked in the real index. After a kill, the next command takes the marks off.
func (w worktree) journal() string { return w.index + ".keel-skipped" }

func (w worktree) leftSkipped() []string {
	data, _ := os.ReadFile(w.journal()) // There is none, unless a wrapper was killed.
	if len(data) == 0 {
		return nil
	}
	inIndex := w.list("ls-files")
	return slices.DeleteFunc(splitPaths(string(data)), func(path string) bool { return !slices.Contains(inIndex, path) })
}

// skip marks tracked files as skip-worktree until restore, so that git keeps what the index has for them.
// A mark that stayed would hide the user's edits from the user's own git.
func (w worktree) skip(paths []string, temp string) (restore func(), err error) {
	restore = func() {}
	switch {
	case len(paths) == 0:
		return restore, nil
	case useOf(w.command.subcommand) == gitViews:
		err = w.useCopyOfIndex(filepath.Join(temp, "index"))
	default:
		err = os.WriteFile(w.journal(), []byte(strings.Join(paths, "\x00")), 0o600)
		restore = w.unskip
	}
	if err == nil {
		_, err = w.git(append([]string{"update-index", "--skip-worktree", "--"}, paths...)...)
	}
	return restore, err
}

func (w worktree) unskip() {
	if _, err := w.git(append([]string{"update-index", "--no-skip-worktree", "--"}, w.leftSkipped()...)...); err == nil {
		_ = os.Remove(w.journal()) // Otherwise the next command does this again.
	}
}

// useCopyOfIndex lets commands that only look run side by side, with no lock on the index.
func (w worktree) useCopyOfIndex(path string) error {
	info, err := os.Stat(w.index)
	if err != nil {
		return err
	}
	data, err := os.ReadFile(w.index)
	if err != nil {
		return err
	}
	// By the index's time git knows which files may have changed within the same second.
	return errors.Join(os.WriteFile(path, data, 0o600), os.Chtimes(path, time.Time{}, info.ModTime()), os.Setenv("GIT_INDEX_FILE", path))
}
