package process

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/tools/protect"
)

// Under [Protection], the git on PATH is a wrapper: a link to this executable. It runs the real git, and
// tells it to skip the protected files, on which git would otherwise fail halfway through. The wrapper is a
// convenience inside the sandbox, and no guard: git run by another path just fails on those files.

// wrapperFolder holds the link, in a command's temp folder.
const wrapperFolder = ".keel-bin"

// The wrapper is known by its name alone, since a program may run git with an environment of its own.
func init() {
	if len(os.Args) == 0 || filepath.Base(os.Args[0]) != "git" {
		return
	}
	if self, _ := os.Executable(); filepath.Base(self) == "git" {
		return
	}
	code, err := runGit(os.Args[1:])
	if err != nil {
		fmt.Fprintln(os.Stderr, "git:", err)
		code = 128
	}
	syscall.Exit(code)
}

// runGit takes the wrapper off PATH, or another wrapper there could call it back without end.
func runGit(args []string) (int, error) {
	var own string
	var others []string
	for _, folder := range filepath.SplitList(cmp.Or(os.Getenv("PATH"), "/usr/bin:/bin")) {
		if filepath.Base(folder) == wrapperFolder {
			own = folder
		} else {
			others = append(others, folder)
		}
	}
	path := strings.Join(others, ":")
	if err := os.Setenv("PATH", path); err != nil {
		return 0, err
	}
	program, err := lookPath("git", "", Env{"PATH": path})
	if err != nil {
		return 0, err
	}
	if isSelf(program) {
		return 0, fmt.Errorf("%s leads to the sandbox's wrapper of git; take it off PATH", program)
	}
	return parseGit(program, args).run(cmp.Or(os.Getenv("TMPDIR"), own))
}

func isSelf(path string) bool {
	running, _ := os.Stat("/proc/self/exe")
	other, _ := os.Stat(path) // One that is missing is not the same.
	return os.SameFile(running, other)
}

// WrapGit puts the git wrapper on the PATH of a command that has [Protection], by a link in its temp folder.
// If that cannot be done, the command gets the real git.
func WrapGit(env Env, tempDir string) {
	if _, err := lookPath("git", "", env); err != nil {
		return
	}
	self, _ := os.Executable()
	if !isSelf(self) || filepath.Base(self) == "git" { // After an upgrade it is another file, which the sandbox may not run.
		return
	}
	root, err := os.OpenRoot(tempDir) // A command may have left a link there that leads out.
	if err != nil {
		return
	}
	defer root.Close()
	_ = root.Mkdir(wrapperFolder, 0o700) // Both exist, unless this is the first command.
	_ = root.Symlink(self, wrapperFolder+"/git")
	env["PATH"] = filepath.Join(tempDir, wrapperFolder) + ":" + env["PATH"]
}

// gitUse is what a subcommand does with the files of the working tree.
type gitUse int

const (
	// gitStages reads them into the index. Aliases and unknown subcommands are assumed to.
	gitStages gitUse = iota
	// gitReads only reads them.
	gitReads
	// gitRewrites changes or removes them.
	gitRewrites
	// gitIgnoresTree does not use them, or sets the index's flags itself.
	gitIgnoresTree
)

func useOf(subcommand string) gitUse {
	switch subcommand {
	case "status", "diff", "diff-files", "diff-index", "describe", "grep", "ls-files":
		return gitReads
	case "stash", "clean", "reset", "restore", "checkout", "switch", "merge", "rebase", "pull", "cherry-pick", "revert":
		return gitRewrites
	case "", "blame", "branch", "cat-file", "check-ignore", "clone", "config", "fetch", "for-each-ref", "gc", "init", "log", "ls-remote",
		"ls-tree", "merge-base", "push", "remote", "rev-list", "rev-parse", "show", "sparse-checkout", "tag", "update-index", "version":
		return gitIgnoresTree
	}
	return gitStages
}

// gitCommand is a command line of git. Options come before the subcommand, and args after it.
type gitCommand struct {
	program, subcommand string
	options, args       []string
}

func parseGit(program string, args []string) gitCommand {
	takeValues := []string{"-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env", "--attr-source"}
	for i := 0; i < len(args); i++ {
		switch {
		case slices.Contains(takeValues, args[i]):
			i++
		case !strings.HasPrefix(args[i], "-"):
			return gitCommand{program: program, options: slices.Clone(args[:i]), subcommand: args[i], args: args[i+1:]}
		}
	}
	return gitCommand{program: program, options: args}
}

// hasFlag finds a flag by its letter, also among others as in -fdX.
func (g gitCommand) hasFlag(letter string) bool {
	for _, arg := range g.args {
		if arg == "--" {
			break
		}
		flags, isFlag := strings.CutPrefix(arg, "-")
		if end := strings.IndexAny(flags, "-em"); end >= 0 { // A long name or a value follows.
			flags = flags[:end]
		}
		if isFlag && strings.Contains(flags, letter) {
			return true
		}
	}
	return false
}

func (g gitCommand) stashesIgnored() bool {
	return g.subcommand == "stash" && (g.hasFlag("a") || slices.Contains(g.args, "--all"))
}

// run returns git's exit code. It keeps its own files under tempRoot.
func (g gitCommand) run(tempRoot string) (int, error) {
	if useOf(g.subcommand) == gitIgnoresTree {
		return 0, g.replaceProcess()
	}
	tree, err := findWorktree(g)
	if err != nil {
		return 0, g.replaceProcess() // Git says why, if it needs one.
	}
	tracked, untracked := tree.changedProtected(), tree.untrackedProtected()
	if len(tracked)+len(untracked) == 0 {
		return 0, g.replaceProcess()
	}
	if g.stashesIgnored() && len(untracked) > 0 {
		return 0, fmt.Errorf("stash --all would have to remove %q, which is protected; use --include-untracked", untracked[0])
	}

	// From here a signal must not end the wrapper before it has put the index back.
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	temp, err := os.MkdirTemp(tempRoot, "git-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(temp)
	if err := g.ignore(untracked, tree, temp); err != nil {
		return 0, err
	}
	restore, err := tree.skip(tracked, temp)
	if err != nil {
		return 0, err
	}
	defer restore()
	return g.wait(signals)
}

// ignore adds untracked paths to those that the user has git ignore.
func (g *gitCommand) ignore(paths []string, tree worktree, temp string) error {
	escape := strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`, " ", `\ `, "\n", "?")
	patterns := []string{tree.userExcludes()}
	for _, path := range paths {
		pattern := "/" + escape.Replace(path)
		patterns = append(patterns, pattern)
		if g.subcommand != "clean" {
			continue
		}
		if g.hasFlag("X") { // It removes just what is ignored.
			pattern = "!" + pattern
		}
		g.args = append([]string{"--exclude=" + pattern}, g.args...) // Unlike the file, this holds with -x.
	}
	file := filepath.Join(temp, "ignore")
	g.options = append(g.options, "-c", "core.excludesFile="+file)
	return os.WriteFile(file, []byte(strings.Join(patterns, "\n")+"\n"), 0o600)
}

func (g gitCommand) argv() []string {
	argv := append([]string{g.program}, g.options...)
	if g.subcommand != "" {
		argv = append(argv, g.subcommand)
	}
	return append(argv, g.args...)
}

func (g gitCommand) replaceProcess() error { return syscall.Exec(g.program, g.argv(), os.Environ()) }

func (g gitCommand) wait(signals <-chan os.Signal) (int, error) {
	cmd := &exec.Cmd{Path: g.program, Args: g.argv(), Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr}
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	go func() {
		for sig := range signals {
			_ = cmd.Process.Signal(sig) // It may have ended.
		}
	}()
	err := cmd.Wait()
	exit, failed := errors.AsType[*exec.ExitError](err)
	if !failed {
		return 0, err
	}
	if status, ok := exit.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return 128 + int(status.Signal()), nil
	}
	return exit.ExitCode(), nil
}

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
	where := []string{"-C", w.top, "--git-dir", w.gitDir, "--work-tree", w.top}
	out, err := exec.Command(w.command.program, slices.Concat(w.command.options, where, args)...).Output()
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

// isProtected asks the broker whether a path, or anything below it, is protected, by trying a rename that
// cannot succeed. The kernel refuses the first because the target exists and the second because it leaves
// /proc, but the broker checks the policy before that.
func (w worktree) isProtected(path string) bool {
	path = filepath.Join(w.top, path)
	err := unix.Renameat2(unix.AT_FDCWD, path, unix.AT_FDCWD, path, unix.RENAME_NOREPLACE)
	if errors.Is(err, unix.ENOENT) {
		err = unix.Renameat2(unix.AT_FDCWD, "/proc/version", unix.AT_FDCWD, path, unix.RENAME_NOREPLACE)
	}
	return errors.Is(err, errProtected)
}

// wouldFail reports whether the command would fail on a protected file. A file that git can read, such as a
// skill, can still be committed.
func (w worktree) wouldFail(path string) bool {
	if useOf(w.command.subcommand) == gitRewrites {
		return true
	}
	fd, err := unix.Open(filepath.Join(w.top, path), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err == nil {
		unix.Close(fd)
	}
	return errors.Is(err, unix.EACCES)
}

// changedProtected returns the tracked files to skip.
func (w worktree) changedProtected() []string {
	paths := w.list("diff-files", "--name-only", "--ignore-submodules", "--diff-filter=MTD")
	if w.command.subcommand == "grep" || w.command.subcommand == "diff" { // These also read files that have not changed.
		paths = append(paths, slices.DeleteFunc(w.list("ls-files"), func(path string) bool { return !mayBeSecret(path) })...)
	}
	paths = slices.DeleteFunc(paths, func(path string) bool { return !w.wouldFail(path) || !w.isProtected(path) })
	return append(paths, w.leftSkipped()...)
}

// mayBeSecret spares asking the broker about each file of a large repository.
func mayBeSecret(path string) bool {
	return protect.IsEnvFile(filepath.Base(path)) || filepath.Ext(path) == ".yaml" || filepath.Ext(path) == ".yml"
}

// untrackedProtected returns the untracked files and folders to skip.
func (w worktree) untrackedProtected() (paths []string) {
	query := []string{"ls-files", "--others", "--directory"}
	if w.command.subcommand != "clean" && !w.command.stashesIgnored() {
		query = append(query, "--exclude-standard")
	}
	for _, path := range w.list(query...) {
		paths = append(paths, w.protectedBelow(filepath.Clean(path))...)
	}
	return slices.DeleteFunc(paths, func(path string) bool { return !w.wouldFail(path) })
}

// protectedBelow returns the protected paths at or under path. It returns a folder only if none of its
// contents is the cause, so that git still sees the folder's other files.
func (w worktree) protectedBelow(path string) (paths []string) {
	if !w.isProtected(path) {
		return nil
	}
	if info, err := os.Lstat(filepath.Join(w.top, path)); err == nil && info.IsDir() {
		entries, _ := os.ReadDir(filepath.Join(w.top, path)) // On an error the whole folder is skipped.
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
	case useOf(w.command.subcommand) == gitReads:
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
