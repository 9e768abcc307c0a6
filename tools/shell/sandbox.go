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
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/internal/process"
	"github.com/keel-agents/keel/tools/protect"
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

// environment returns the environment of a call's command, and its sandbox if it has one.
func (s *Shell) environment(call tools.Call, home string) (process.Env, *process.Sandbox) {
	spec := call.Spec.Exec
	env := process.CleanEnv(s.opts.Env)
	maps.Copy(env, process.Env{"TMPDIR": tempIn(home), "PWD": call.Workspace, "TERM": "dumb"})

	var sandbox *process.Sandbox
	if wantsSandbox(spec) && probeFeatures().sandbox == nil {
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
	if sandbox != nil && sandbox.Protection != nil {
		process.WrapGit(env, home)
	}
	return env, sandbox
}

// sandbox lists what a call's command may read and write. user is the runtime's own environment.
func (s *Shell) sandbox(call tools.Call, home string, user process.Env, toolchains []string) *process.Sandbox {
	spec := call.Spec.Exec
	write := append(absolute(spec.Write, call.Workspace, user["HOME"]), call.Workspace, home)
	read := slices.Concat(systemPaths, programPaths(user), toolchains, absolute(spec.Read, call.Workspace, user["HOME"]))
	// An agent's config can grant a system secret or socket, by its exact path.
	withheld := func(paths []string) []string {
		return slices.DeleteFunc(slices.Clone(paths), func(path string) bool { return slices.Contains(read, path) || slices.Contains(write, path) })
	}
	sandbox := &process.Sandbox{
		Read:    dropNested(write, read),
		Write:   append(dropNested(write, write), devices...),
		Network: spec.Network,
		Isolate: probeFeatures().namespaces == nil,
		Sockets: withheld(systemSockets()),
	}
	if probeFeatures().files != nil {
		return sandbox // approvalReason has told a person that files are not protected.
	}
	policy := func() protect.Policy {
		policy := s.opts.Policy()
		policy.Secrets = slices.Concat(policy.Secrets, withheld(systemSecrets))
		return policy
	}
	sandbox.Protection = &process.Protection{Policy: policy, TempDir: home, Servers: spec.Network && probeFeatures().servers == nil}
	ignoreSecrets(home, call.Workspace, policy())
	return sandbox
}

// ignoreSecrets lists the usual secrets in the sandbox's global git ignore file. That keeps them out of
// commits by programs that bypass the git wrapper, such as those that use libgit2.
func ignoreSecrets(home, workspace string, policy protect.Policy) {
	patterns := []string{".env", ".env.*", "!.env*.example", "!.env*.sample", "!.env*.template", "!.env*.d.ts"}
	if protect.Within(workspace, policy.Config) {
		patterns = append(patterns, filepath.Base(policy.Config))
	}
	// A command may have left anything there, such as a link that leads out or a pipe. At worst git complains.
	root, err := os.OpenRoot(home)
	if err != nil {
		return
	}
	defer root.Close()
	temp := "ignore-" + rand.Text()
	if err := root.MkdirAll(".config/git", 0o700); err != nil {
		return
	}
	if err := root.WriteFile(temp, []byte(strings.Join(patterns, "\n")+"\n"), 0o600); err != nil {
		return
	}
	_ = root.Rename(temp, ".config/git/ignore")
}

// dropNested drops the paths below a writable folder. They need no grant, and a
// command could swap one for a link, to have the next command granted its target.
func dropNested(writable, paths []string) []string {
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

// programPaths returns the folders on PATH, and those from which their programs load libraries. It grants a
// parent folder only if it recognises it, since that of ~/.cargo/bin, for one, holds credentials.
func programPaths(user process.Env) []string {
	var paths []string
	for _, dir := range filepath.SplitList(user["PATH"]) {
		dir = filepath.Clean(dir)
		if !filepath.IsAbs(dir) {
			continue
		}
		paths = append(paths, dir)
		parent := filepath.Dir(dir)
		switch {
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

// features holds, for each part of the sandbox, why this machine lacks it. A part that works is nil.
type features struct{ sandbox, files, servers, namespaces, sockets error }

var probeFeatures = sync.OnceValue(func() features {
	if err := process.CanSandbox(); err != nil {
		return features{sandbox: err}
	}
	return features{
		files: process.CanProtectFiles(), servers: process.CanProtectServers(),
		namespaces: process.CanIsolate(), sockets: process.CanLimitSockets(),
	}
})

// risk describes how a command could raise its agent's privileges on this machine, and returns the cause.
// Both are empty if it could not.
func (m features) risk(network bool) (description string, cause error) {
	switch {
	case m.sandbox != nil:
		return "this machine has no sandbox, so the command can do all that the runtime's user can, such as read .env and change the config", m.sandbox
	case m.files != nil:
		return "this machine's sandbox cannot keep the command from reading and changing .env, the config, skills and the store, where those are in its folders", m.files
	case network && m.servers != nil:
		return "this machine's sandbox cannot keep the command from Keel's own ports", m.servers
	case m.namespaces != nil && m.sockets != nil && slices.ContainsFunc(systemSockets(), exists):
		return "this machine's sandbox cannot keep the command from services, such as Docker or systemd, that would run programs outside it", m.namespaces
	}
	return "", nil
}

func wantsSandbox(spec events.ExecSpec) bool { return spec.Sandbox == nil || *spec.Sandbox }

// approvalReason returns why a person must approve each command. It is "" if the whole sandbox works here, or
// if the agent has turned the sandbox off.
func approvalReason(spec events.ExecSpec) string {
	if !wantsSandbox(spec) {
		return ""
	}
	risk, _ := probeFeatures().risk(spec.Network)
	return risk
}

// guarded is a tool that starts commands. It implements [tools.Guarded], so that a machine with an incomplete
// sandbox runs no command unattended.
type guarded struct{ tools.Tool }

func (guarded) ApprovalReason(_ context.Context, call tools.Call) string {
	return approvalReason(call.Spec.Exec)
}

// CheckSandbox returns nil if this machine has the whole sandbox that spec asks for, or if spec asks for
// none. Otherwise the error says what is missing, and whether commands will wait for approval because of it.
func CheckSandbox(spec events.ExecSpec) error {
	if !wantsSandbox(spec) {
		return nil
	}
	risk, cause := probeFeatures().risk(spec.Network)
	if cause != nil {
		cause = fmt.Errorf("each command waits for a person's approval, unless its agent's exec says `sandbox: false`, because %s: %w", risk, cause)
	}
	if probeFeatures().sandbox != nil {
		return cause
	}
	return errors.Join(cause, process.CanLimitSignals())
}
