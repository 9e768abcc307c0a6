package shell

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/protect"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/internal/process"
)

var (
	systemPaths = []string{
		"/bin", "/sbin", "/lib", "/lib32", "/lib64", "/usr", "/opt", "/snap", "/nix/store", "/proc", "/sys", "/etc",
		"/etc/resolv.conf", // It is often a link out of /etc.
	}
	devices = []string{"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"}
)

// systemSecrets is what root could read in /etc.
var systemSecrets = []string{"/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-", "/etc/ssh", "/etc/ssl/private"}

// systemSockets returns the usual sockets of services that would run commands, or use keys, for their callers.
func systemSockets() []string {
	paths := []string{"/run/docker.sock", "/run/containerd", "/run/podman", "/run/dbus", "/run/systemd/private"}
	for _, name := range []string{"bus", "systemd", "docker.sock", "podman", "gnupg", "keyring"} {
		paths = append(paths, fmt.Sprintf("/run/user/%d/%s", os.Getuid(), name))
	}
	return paths
}

// surroundings returns the environment of a call's command, and its sandbox if it has one.
func (s *Shell) surroundings(call tools.Call, home string) (process.Env, *process.Sandbox) {
	spec := call.Spec.Exec
	env := process.CleanEnv(s.opts.Env)
	maps.Copy(env, process.Env{"TMPDIR": tempIn(home), "PWD": call.Workspace, "TERM": "dumb"})

	var sandbox *process.Sandbox
	if wantsSandbox(spec) && machine().sandbox == nil {
		toolchains := s.toolchains(env["HOME"], spec.Network)
		sandbox = s.sandbox(call, home, env, slices.Collect(maps.Values(toolchains)))
		maps.Copy(env, toolchains)
		env["HOME"] = home
	}
	for _, name := range spec.Env {
		if value, ok := s.opts.Env[name]; ok {
			env[name] = value
		}
	}
	if sandbox != nil && sandbox.Walls != nil {
		process.WrapGit(env, home)
	}
	return env, sandbox
}

func (s *Shell) sandbox(call tools.Call, home string, user process.Env, toolchains []string) *process.Sandbox {
	spec := call.Spec.Exec
	write := append(absolute(spec.Write, call.Workspace, user["HOME"]), call.Workspace, home)
	read := slices.Concat(systemPaths, programs(user), toolchains, absolute(spec.Read, call.Workspace, user["HOME"]))
	// An agent's config can grant a system secret or socket, by its exact path.
	withheld := func(paths []string) []string {
		return slices.DeleteFunc(slices.Clone(paths), func(path string) bool { return slices.Contains(read, path) || slices.Contains(write, path) })
	}
	sandbox := &process.Sandbox{
		Read:    outside(write, read),
		Write:   append(outside(write, write), devices...),
		Network: spec.Network,
		Isolate: machine().namespaces == nil,
		Sockets: withheld(systemSockets()),
	}
	if machine().walls != nil {
		return sandbox // A person has been told so.
	}
	rule := func() protect.Policy {
		rule := s.opts.Policy()
		rule.Secrets = slices.Concat(rule.Secrets, withheld(systemSecrets))
		return rule
	}
	sandbox.Walls = &process.Walls{Rule: rule, Scratch: home, Servers: spec.Network && machine().servers == nil}
	ignoreSecrets(home, call.Workspace, rule())
	return sandbox
}

// ignoreSecrets keeps the usual secrets from what reads git's config but does not run the git on PATH, such as libgit2.
func ignoreSecrets(home, workspace string, rule protect.Policy) {
	patterns := []string{".env", ".env.*", "!.env*.example", "!.env*.sample", "!.env*.template", "!.env*.d.ts"}
	if protect.Within(workspace, rule.Config) {
		patterns = append(patterns, filepath.Base(rule.Config))
	}
	// A command may have left anything there, such as a link that leads out or a pipe. At worst git complains.
	root, err := os.OpenRoot(home)
	if err != nil {
		return
	}
	defer root.Close()
	draft := "ignore-" + rand.Text()
	if root.MkdirAll(".config/git", 0o700) == nil && root.WriteFile(draft, []byte(strings.Join(patterns, "\n")+"\n"), 0o600) == nil {
		_ = root.Rename(draft, ".config/git/ignore")
	}
}

// outside drops the paths below a writable folder. They need no grant, and a
// command could swap one for a link, to have the next command granted its target.
func outside(writable, paths []string) []string {
	return slices.DeleteFunc(slices.Clone(paths), func(path string) bool {
		return slices.ContainsFunc(writable, func(root string) bool { return root != path && protect.Within(root, path) })
	})
}

func absolute(paths []string, workspace, userHome string) []string {
	var all []string
	for _, path := range paths {
		if path == "~" || strings.HasPrefix(path, "~/") {
			path = userHome + path[1:]
		} else if !filepath.IsAbs(path) {
			path = filepath.Join(workspace, path)
		}
		all = append(all, filepath.Clean(path))
	}
	return all
}

// programs returns the folders on PATH, and those that their programs load from.
// It grants no parent blindly: that of ~/.cargo/bin holds credentials.
func programs(user process.Env) []string {
	var paths []string
	for _, dir := range filepath.SplitList(user["PATH"]) {
		if dir = filepath.Clean(dir); !filepath.IsAbs(dir) {
			continue
		}
		paths = append(paths, dir)
		switch parent := filepath.Dir(dir); {
		case filepath.Base(dir) == "shims", exists(filepath.Join(parent, "pkg", "tool")):
			paths = append(paths, parent) // A version manager's own folder, or Go's.
		case filepath.Base(dir) == "bin" && parent != user["HOME"]:
			for _, name := range []string{"lib", "lib64", "libexec", "include", "pyvenv.cfg"} {
				paths = append(paths, filepath.Join(parent, name))
			}
		}
	}
	return slices.DeleteFunc(paths, func(path string) bool { return protect.Within(path, user["HOME"]) })
}

// toolchains points compilers at what they keep in the user's home, since a
// command has a home of its own.
func (s *Shell) toolchains(userHome string, network bool) process.Env {
	env := process.Env{"RUSTUP_HOME": cmp.Or(s.opts.Env["RUSTUP_HOME"], filepath.Join(userHome, ".rustup"))}
	if !network { // With it, Go needs a cache that it can add to.
		gopath, _, _ := strings.Cut(s.opts.Env["GOPATH"], string(filepath.ListSeparator))
		gopath = cmp.Or(gopath, filepath.Join(userHome, "go"))
		env["GOMODCACHE"] = cmp.Or(s.opts.Env["GOMODCACHE"], filepath.Join(gopath, "pkg", "mod"))
	}
	maps.DeleteFunc(env, func(_, path string) bool { return !filepath.IsAbs(path) || !exists(path) })
	return env
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// support says why this machine lacks each part of the sandbox. A part that it has is nil.
type support struct{ sandbox, walls, servers, namespaces, sockets error }

var machine = sync.OnceValue(func() support {
	if err := process.CanSandbox(); err != nil {
		return support{sandbox: err}
	}
	return support{
		walls: process.CanWall(), servers: process.CanWallServers(),
		namespaces: process.CanIsolate(), sockets: process.CanLimitSockets(),
	}
})

// gap says how a command could raise its agent's rights here, and why. Both are empty if it could not.
func (m support) gap(network bool) (risk string, cause error) {
	switch {
	case m.sandbox != nil:
		return "this machine has no sandbox, so the command can do all that the runtime's user can, such as read .env and change the config", m.sandbox
	case m.walls != nil:
		return "this machine's sandbox cannot keep the command from reading and changing .env, the config, skills and the store, where those are in its folders", m.walls
	case network && m.servers != nil:
		return "this machine's sandbox cannot keep the command from Keel's own ports", m.servers
	case m.namespaces != nil && m.sockets != nil && slices.ContainsFunc(systemSockets(), exists):
		return "this machine's sandbox cannot keep the command from services, such as Docker or systemd, that would run programs outside it", m.namespaces
	}
	return "", nil
}

func wantsSandbox(spec events.ExecSpec) bool { return spec.Sandbox == nil || *spec.Sandbox }

// approvalReason is "" if the command's walls hold, or its agent does without them.
func approvalReason(spec events.ExecSpec) string {
	if !wantsSandbox(spec) {
		return ""
	}
	risk, _ := machine().gap(spec.Network)
	return risk
}

// guarded is a tool that starts commands.
type guarded struct{ tools.Tool }

func (guarded) ApprovalReason(_ context.Context, call tools.Call) string {
	return approvalReason(call.Spec.Exec)
}

// CheckSandbox says what this machine's sandbox lacks for an agent's commands, or returns nil.
func CheckSandbox(spec events.ExecSpec) error {
	if !wantsSandbox(spec) {
		return nil
	}
	risk, cause := machine().gap(spec.Network)
	if cause != nil {
		cause = fmt.Errorf("each command waits for a person's approval, unless its agent's exec says `sandbox: false`, because %s: %w", risk, cause)
	}
	if machine().sandbox != nil {
		return cause
	}
	return errors.Join(cause, process.CanLimitSignals())
}
