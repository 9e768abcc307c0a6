package shell

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"runtime"
	"strings"
	"time"

	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/internal/proctree"
)

const (
	defaultTimeout = 2 * time.Minute
	// execGrace lets a program remove its lock files, and keeps a cancel prompt.
	execGrace = 150 * time.Millisecond
)

const execDescription = `Runs a shell command in the workspace, and returns its output and errors together. ` +
	`Each call has a new shell, with no input and a time limit, and whatever it leaves running is ended: ` +
	`use exec_async for servers and long jobs. Long output loses its middle. ` +
	`A sandbox may keep it from the network and from files outside the workspace, so put temporary files in $TMPDIR. ` +
	`The runtime's own files, such as .env, may look empty: never commit them.`

type commandArgs struct {
	Command string `json:"command" jsonschema:"The shell command."`
}

func (s *Shell) exec(ctx context.Context, call tools.Call, args commandArgs) (string, error) {
	if err := s.enter(); err != nil {
		return "", err
	}
	defer s.running.Done()

	room := outputRoom(call)
	out := newOutput(room/2, room/2)
	p, err := s.start(ctx, call, args.Command, out, execGrace)
	if err != nil {
		return "", err
	}
	timeout := cmp.Or(call.Spec.Exec.Timeout, defaultTimeout)
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("it timed out after %s", timeout))
	defer cancel()

	exit, cut := s.finish(ctx, p)
	switch printed := cmp.Or(out.kept().ends(), "(no output)"); {
	case cut != nil:
		return "", fmt.Errorf("%w: %w. Its output so far:\n%s", tools.ErrOutcomeUnknown, cut, printed)
	case exit.Code != 0:
		return "", fmt.Errorf("%s\n%s", exit, printed)
	default:
		return printed, nil
	}
}

// process is a running command, and its hold on its session's temp folder.
type process struct {
	tree    *proctree.Tree
	release func()
}

// start runs a command as the call's agent allows. [Shell.finish] must follow.
func (s *Shell) start(ctx context.Context, call tools.Call, command string, out io.Writer, grace time.Duration) (p process, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("%w: %w", tools.ErrNotBegun, err)
		}
	}()
	switch {
	case call.Workspace == "":
		return p, errors.New("this agent has no folder to run commands in; set its `workspace`")
	case strings.TrimSpace(command) == "":
		return p, errors.New("the command is empty")
	case ctx.Err() != nil:
		return p, context.Cause(ctx)
	}
	if reason := approvalReason(call.Spec.Exec); reason != "" && !call.Approved {
		return p, fmt.Errorf("a person must approve each command, because %s", reason)
	}
	home, release, err := s.homes.acquire(call.Agent, call.Session)
	if err != nil {
		return p, fmt.Errorf("make a temp folder: %w", err)
	}
	env, sandbox := s.surroundings(call, home)
	if link := chain.From(ctx); link.Depth > 0 {
		env[chain.Variable] = link.String()
	}
	tree, err := proctree.Start(proctree.Command{
		Args: interpreter(command), Dir: call.Workspace, Env: env, Sandbox: sandbox,
		Stdout: out, Stderr: out, Grace: grace,
	})
	if err != nil {
		release()
		return p, err
	}
	return process{tree: tree, release: release}, nil
}

// finish returns once nothing is left of a command. If it had to be stopped, cut says why.
func (s *Shell) finish(ctx context.Context, p process) (exit proctree.Exit, cut error) {
	defer p.release()
	select {
	case <-p.tree.Done():
	case <-ctx.Done():
		cut = context.Cause(ctx)
	case <-s.life.Done():
		cut = errClosed
	}
	p.tree.Stop()
	return p.tree.Wait(), cut
}

// interpreter prefers bash, since that is what models write.
func interpreter(command string) []string {
	if runtime.GOOS == "windows" {
		return []string{"powershell", "-NoProfile", "-NonInteractive", "-Command", command}
	}
	for _, name := range []string{"/bin/bash", "bash"} {
		if bash, err := exec.LookPath(name); err == nil {
			return []string{bash, "-c", "--", command}
		}
	}
	return []string{"/bin/sh", "-c", "--", command}
}
