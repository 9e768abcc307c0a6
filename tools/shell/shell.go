// Package shell is the tools that run commands: exec, and exec_async with
// task_output and task_stop for those that run in the background.
//
// Commands run under a supervisor, which is the program's own executable started
// again. It takes over during package initialisation, so main needs no call, but
// the init functions of packages that do not import this one may run in it.
package shell

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/walls"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/internal/proctree"
)

var errClosed = errors.New("the runtime shut down")

// Options configures a [Shell].
type Options struct {
	// Bus keeps the output and end of background tasks.
	Bus *bus.Bus
	// Replicas is for the stream of tasks, if it has to be created.
	Replicas int
	// Env is the variables that an agent's exec.env picks from.
	Env map[string]string
	// Walls returns what sandboxed commands are kept from, as it is now.
	Walls func() walls.Rule
	// Logger is silent by default.
	Logger *slog.Logger
}

// Shell runs the commands of all sessions in one process.
type Shell struct {
	opts  Options
	homes *homes

	// mu keeps a command from beginning while Close waits for the rest.
	mu      sync.Mutex
	life    context.Context
	end     context.CancelCauseFunc
	running sync.WaitGroup
}

// New creates the stream of tasks if it is missing. The context bounds only that.
func New(ctx context.Context, opts Options) (*Shell, error) {
	if opts.Bus == nil {
		return nil, errors.New("the shell needs a bus, for its background tasks")
	}
	if err := opts.Bus.Tasks.Provision(ctx, opts.Replicas); err != nil {
		return nil, err
	}
	opts.Logger = cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	s := &Shell{opts: opts, homes: newHomes(proctree.CleanEnv(opts.Env)["HOME"])}
	s.life, s.end = context.WithCancelCause(context.Background())
	return s, nil
}

// Tools returns exec, exec_async, task_output and task_stop.
func (s *Shell) Tools() []tools.Tool {
	return []tools.Tool{
		guarded{tools.Func("exec", execDescription, s.exec, tools.Sensitive(), tools.OnHost())},
		guarded{tools.Func("exec_async", execAsyncDescription, s.execAsync, tools.Sensitive(), tools.OnHost())},
		tools.Func("task_output", taskOutputDescription, s.taskOutput, tools.Idempotent()),
		tools.Func("task_stop", taskStopDescription, s.taskStop, tools.Idempotent()),
	}
}

// Close ends every command and task, and removes their temp folders. Call it
// while the bus still works, so that the end of each task is stored.
func (s *Shell) Close() {
	s.mu.Lock()
	s.end(errClosed)
	s.mu.Unlock()
	s.running.Wait()
	s.homes.close()
}

// enter counts work that Close must wait for, until running.Done.
func (s *Shell) enter() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.life.Err() != nil {
		return fmt.Errorf("%w: %w", tools.ErrNotBegun, errClosed)
	}
	s.running.Add(1)
	return nil
}
