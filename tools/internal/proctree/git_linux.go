package proctree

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
)

// Within walls, the git on PATH is a wrapper: this executable, through a link. It runs the real
// git, told to pass over the files that it could not read or change, on which it would stop halfway.
// The wrapper is inside the sandbox and guards nothing: git by another path fails on those files.

// wrapperFolder holds the link, in a command's scratch folder.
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

// WrapGit puts the wrapper on the PATH of a command that has [Walls], with its link in their scratch folder.
// Where it cannot, the command has the real git.
func WrapGit(env Env, scratch string) {
	if _, err := lookPath("git", "", env); err != nil {
		return
	}
	self, _ := os.Executable()
	if !isSelf(self) || filepath.Base(self) == "git" { // After an upgrade it is another file, which the sandbox may not run.
		return
	}
	root, err := os.OpenRoot(scratch) // A command may have left a link there that leads out.
	if err != nil {
		return
	}
	defer root.Close()
	_ = root.Mkdir(wrapperFolder, 0o700) // Both exist, unless this is the first command.
	_ = root.Symlink(self, wrapperFolder+"/git")
	env["PATH"] = filepath.Join(scratch, wrapperFolder) + ":" + env["PATH"]
}

// gitUse is what a subcommand does with the files of the working tree.
type gitUse int

const (
	// gitRecords reads them into the index. An alias is taken for such a one.
	gitRecords gitUse = iota
	// gitViews only reads them.
	gitViews
	// gitRewrites changes or removes them.
	gitRewrites
	// gitOverlooks has no use for them, or sets the index's flags itself.
	gitOverlooks
)

func useOf(subcommand string) gitUse {
	switch subcommand {
	case "status", "diff", "diff-files", "diff-index", "describe", "grep", "ls-files":
		return gitViews
	case "stash", "clean", "reset", "restore", "checkout", "switch", "merge", "rebase", "pull", "cherry-pick", "revert":
		return gitRewrites
	case "", "blame", "branch", "cat-file", "check-ignore", "clone", "config", "fetch", "for-each-ref", "gc", "init", "log", "ls-remote",
		"ls-tree", "merge-base", "push", "remote", "rev-list", "rev-parse", "show", "sparse-checkout", "tag", "update-index", "version":
		return gitOverlooks
	}
	return gitRecords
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
	if useOf(g.subcommand) == gitOverlooks {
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
