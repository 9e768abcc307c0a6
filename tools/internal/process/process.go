// Package process runs a command so that nothing it starts outlives it, or the process that ran it. On Linux
// it can also confine the command in a sandbox. Begin with [Start].
//
// On Unix the command's parent is a supervisor: this same executable, entered from an init function. It
// terminates the process tree when a pipe from its own parent closes, which the system does however the
// parent dies. On Windows a job object does the same.
//
// The files, in the order in which a sandboxed command meets them:
//
//   - start_unix.go starts the supervisor, and sends it the command.
//   - supervisor_*.go spawn the command, reap its processes and terminate them.
//   - sandbox_linux.go applies namespaces and Landlock, and probes what the kernel supports.
//   - filter_linux.go is the seccomp filter, which diverts system calls on paths to the broker.
//   - broker_*.go check those calls against the [protect.Policy], and make them for the command.
//   - git_linux.go wraps git, so that it skips protected files.
package process

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/keel-agents/keel/tools/protect"
)

// drainTimeout bounds the wait for output that an escaped process holds open.
const drainTimeout = 2 * time.Second

// Command is a program to run.
type Command struct {
	// Args must not be empty. It begins with the program, which is looked up on the PATH of Env.
	Args []string
	Dir  string
	Env  Env
	// Stdin is empty if it is nil.
	Stdin *os.File
	// Stdout and Stderr share one pipe, and so keep their order, if they are equal.
	Stdout, Stderr io.Writer
	// Grace is how long processes have between SIGTERM and SIGKILL.
	Grace time.Duration
	// Sandbox, if it is not nil, confines the command.
	Sandbox *Sandbox
}

// Exit is how a command ended.
type Exit struct {
	// Code is -1 if a signal ended it.
	Code   int
	Signal string
}

func (e Exit) String() string {
	if e.Signal != "" {
		return "signal: " + e.Signal
	}
	return fmt.Sprintf("exit code %d", e.Code)
}

// Tree is a running command and all that it has started. It ends when the
// command does.
type Tree struct {
	stop func()
	done chan struct{}
	exit Exit
}

// Start starts a command, and returns once its program is running. It returns an error if the program or the
// folder is missing, or if the sandbox cannot be built: a command never runs with less than the sandbox that
// it asked for.
func Start(cmd Command) (*Tree, error) {
	path, err := lookPath(cmd.Args[0], cmd.Dir, cmd.Env)
	if err != nil {
		return nil, err
	}
	if cmd.Dir != "" {
		if _, err := os.Stat(cmd.Dir); err != nil {
			return nil, fmt.Errorf("the folder to run in: %w", err)
		}
	}
	stop, wait, err := start(path, cmd)
	if err != nil {
		return nil, err
	}
	t := &Tree{stop: sync.OnceFunc(stop), done: make(chan struct{})}
	go func() {
		defer close(t.done)
		t.exit = wait()
		t.stop()
	}()
	return t, nil
}

// Stop sends SIGTERM to the tree, and SIGKILL after the command's Grace. On Windows it kills at once. It does
// not wait, and may be called at any time, more than once.
func (t *Tree) Stop() { t.stop() }

// Done is closed once every process has gone and the output has been written.
func (t *Tree) Done() <-chan struct{} { return t.done }

// Wait waits until the tree is done, and returns how the command ended.
func (t *Tree) Wait() Exit {
	<-t.done
	return t.exit
}

// Sandbox lists all that a confined command may reach. [CanSandbox] must have succeeded. Its paths are
// absolute, and those that do not exist are ignored.
type Sandbox struct {
	// Read may be read and run. Write may also be changed.
	Read, Write []string
	// Network allows TCP and UDP.
	Network bool
	// Isolate gives the command its own mount namespace and, without Network, its own network namespace. It
	// needs [CanIsolate].
	Isolate bool
	// Sockets are hidden by mounts if Isolate is set. Early versions of Landlock let a command connect to any
	// Unix socket, such as Docker's.
	Sockets []string
	// Protection, if it is not nil, applies even inside Read and Write. It needs [CanProtectFiles].
	Protection *Protection
}

// Protection has the broker check each of a command's file operations against a policy.
type Protection struct {
	// Policy is called again every second while the command runs, so that changes reach long commands.
	Policy func() protect.Policy
	// TempDir is the command's own temp folder.
	TempDir string
	// Servers also blocks connections to the policy's servers. It needs [CanProtectServers].
	Servers bool
}

func (s *Sandbox) hasProtection() bool { return s != nil && s.Protection != nil }

// Env is the whole environment of a command.
type Env map[string]string

// CleanEnv returns the few variables that programs need and that hold no secret.
// Each comes from source, or else from this process.
func CleanEnv(source map[string]string) Env {
	env := Env{}
	for _, name := range []string{
		"PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE",
		// Windows
		"PATHEXT", "COMSPEC", "SYSTEMROOT", "SYSTEMDRIVE", "PROGRAMFILES", "TEMP", "TMP",
		"USERNAME", "USERPROFILE", "APPDATA", "LOCALAPPDATA",
	} {
		if value := cmp.Or(source[name], os.Getenv(name)); value != "" {
			env[name] = value
		}
	}
	return env
}

// pairs returns NAME=value strings. The result is never nil, which exec would take to mean this process's
// environment.
func (e Env) pairs() []string {
	pairs := make([]string, 0, len(e))
	for name, value := range e {
		pairs = append(pairs, name+"="+value)
	}
	slices.Sort(pairs)
	return pairs
}

// lookPath searches the command's own PATH, where exec.LookPath searches this
// process's. A relative path starts at dir.
func lookPath(program, dir string, env Env) (string, error) {
	if filepath.Base(program) != program {
		if !filepath.IsAbs(program) {
			program = filepath.Join(dir, program)
		}
		program, err := filepath.Abs(program)
		if err != nil {
			return "", err
		}
		return exec.LookPath(program)
	}
	for _, folder := range filepath.SplitList(env["PATH"]) {
		if path, err := exec.LookPath(filepath.Join(folder, program)); err == nil && filepath.IsAbs(path) {
			return path, nil
		}
	}
	if strings.Contains(program, " ") {
		return "", fmt.Errorf("the command has a space in it, and is no program on PATH; give its arguments apart: %w", exec.ErrNotFound)
	}
	return "", fmt.Errorf("%s: %w", program, exec.ErrNotFound)
}
