package shell

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"sync"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/internal/process"
	"github.com/keel-agents/keel/tools/protect"
)

var errClosed = errors.New("the runtime shut down")

// Options configures a [Shell].
type Options struct {
	// Bus stores the output and the outcome of background tasks. It is required.
	Bus *bus.Bus
	// Replicas is for the stream of tasks, if it has to be created.
	Replicas int
	// Env is the variables that an agent's exec.env picks from.
	Env map[string]string
	// Policy returns what sandboxed commands may not touch. It is required, and is called again every second
	// while a command runs.
	Policy func() protect.Policy
	// Logger is silent by default.
	Logger *slog.Logger
}

// Shell runs the commands of all sessions in one process.
type Shell struct {
	opts  Options
	homes *homes

	// mu keeps a command from beginning while Close waits for the rest.
	mu      sync.Mutex
	ctx     context.Context
	cancel  context.CancelCauseFunc
	running sync.WaitGroup
}

// New returns a shell, which must be closed. It creates the stream of tasks if that is missing, and ctx
// bounds only that. It fails if opts has no Bus or no Policy, or if the stream cannot be created.
func New(ctx context.Context, opts Options) (*Shell, error) {
	if opts.Bus == nil {
		return nil, errors.New("the shell needs a bus, for its background tasks")
	}
	if opts.Policy == nil {
		return nil, errors.New("the shell needs a policy, which says what its commands may not touch")
	}
	if err := opts.Bus.Tasks.Provision(ctx, opts.Replicas); err != nil {
		return nil, err
	}
	opts.Logger = cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	s := &Shell{opts: opts, homes: newHomes(process.CleanEnv(opts.Env)["HOME"])}
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	return s, nil
}

// Tools returns exec, exec_async, task_output and task_stop.
func (s *Shell) Tools() []tools.Tool {
	return []tools.Tool{
		guarded{tools.Func("exec", execDescription, s.exec, execParameters, tools.Sensitive(), tools.OnHost())},
		guarded{tools.Func("exec_async", execAsyncDescription, s.execAsync, tools.Sensitive(), tools.OnHost())},
		tools.Func("task_output", taskOutputDescription, s.taskOutput, tools.Idempotent()),
		tools.Func("task_stop", taskStopDescription, s.taskStop, tools.Idempotent()),
	}
}

// Close ends every command and task, and removes their temp folders. Call it
// while the bus still works, so that the end of each task is stored.
func (s *Shell) Close() {
	s.mu.Lock()
	s.cancel(errClosed)
	s.mu.Unlock()
	s.running.Wait()
	s.homes.close()
}

// beginWork counts a command that Close must wait for, until the caller calls running.Done. It fails once the
// shell is closed.
func (s *Shell) beginWork() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return fmt.Errorf("%w: %w", tools.ErrNotBegun, errClosed)
	}
	s.running.Add(1)
	return nil
}

const (
	defaultTimeout = 2 * time.Minute
	// execGrace is long enough for a program to remove its lock files, and short enough that a cancel feels
	// immediate.
	execGrace = 150 * time.Millisecond
)

const execDescription = `Runs a shell command in the workspace, and returns its output and errors together. ` +
	`Each call has a new shell, with no input and a time limit, and whatever it leaves running is ended: ` +
	`use exec_async for servers and long jobs. Long output loses its middle. ` +
	`A sandbox may keep it from the network and from files outside the workspace, so put temporary files in $TMPDIR. ` +
	`The runtime's own files, such as .env, may look empty: never commit them.`

func (s *Shell) exec(ctx context.Context, call tools.Call, args execArgs) (string, error) {
	if err := s.beginWork(); err != nil {
		return "", err
	}
	defer s.running.Done()

	room := outputLimit(call)
	out := newOutput(room/2, room/2)
	p, err := s.start(ctx, call, args.Command, out, execGrace)
	if err != nil {
		return "", err
	}
	timeout, timedOut := args.Timeout.within(cmp.Or(call.Spec.Exec.Timeout, defaultTimeout))
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, timedOut)
	defer cancel()

	exit, stopped := s.finish(ctx, p)
	printed := cmp.Or(out.kept().ends(), "(no output)")
	switch {
	case stopped != nil:
		return "", fmt.Errorf("%w: %w. Its output so far:\n%s", tools.ErrOutcomeUnknown, stopped, printed)
	case exit.Code != 0:
		return "", fmt.Errorf("%s\n%s", exit, printed)
	default:
		return printed, nil
	}
}

// runningCommand is a command's process tree, and the function that releases its session's temp folder.
type runningCommand struct {
	tree    *process.Tree
	release func()
}

// start starts a command in the sandbox that the call's agent asks for. On success the caller must call
// [Shell.finish]. Every error wraps [tools.ErrNotBegun].
func (s *Shell) start(ctx context.Context, call tools.Call, command string, out io.Writer, grace time.Duration) (p runningCommand, err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("%w: %w", tools.ErrNotBegun, err)
		}
	}()
	switch {
	case call.Workspace == "":
		return p, errors.New("this agent has no folder to run commands in; set its `workspace`")
	case ctx.Err() != nil:
		return p, context.Cause(ctx)
	}
	if err := checkCommand(command); err != nil {
		return p, err
	}
	if reason := approvalReason(call.Spec.Exec); reason != "" && !call.Approved {
		return p, fmt.Errorf("a person must approve each command, because %s", reason)
	}
	home, releaseHome, err := s.homes.acquire(call.Agent, call.SessionKey())
	if err != nil {
		return p, fmt.Errorf("make a temp folder: %w", err)
	}
	args, removeScript, err := commandLine(command, home)
	if err != nil {
		releaseHome()
		return p, err
	}
	release := func() {
		removeScript()
		releaseHome()
	}
	env, sandbox := s.environment(call, home)
	if link := chain.From(ctx); link.Depth > 0 {
		env[chain.Variable] = link.String()
	}
	tree, err := process.Start(process.Command{
		Args: args, Dir: call.Workspace, Env: env, Sandbox: sandbox,
		Stdout: out, Stderr: out, Grace: grace,
	})
	if err != nil {
		release()
		return p, err
	}
	return runningCommand{tree: tree, release: release}, nil
}

// finish waits until all of a command's processes have gone. If it had to stop them, stopped says why.
func (s *Shell) finish(ctx context.Context, p runningCommand) (exit process.Exit, stopped error) {
	defer p.release()
	select {
	case <-p.tree.Done():
	case <-ctx.Done():
		stopped = context.Cause(ctx)
	case <-s.ctx.Done():
		stopped = errClosed
	}
	p.tree.Stop()
	return p.tree.Wait(), stopped
}
