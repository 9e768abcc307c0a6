package shell

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
)

const (
	// A task is one message, which must fit a NATS server's default limit of 1 MiB.
	taskHead, taskTail = 64 << 10, 192 << 10
	taskGrace          = time.Second
	// storeEvery is how much output a crash can lose. Readers do not wait for it.
	storeEvery = time.Second
	// renewEvery keeps a silent task from ageing out of the stream.
	renewEvery = time.Hour
)

const execAsyncDescription = `Starts a shell command in the background, as exec runs one but with no time limit, ` +
	`and returns its task_id for task_output and task_stop. The task ends when the command does, ` +
	`with all that it started, so run a server in the foreground, without & or nohup.`

var errStopped = errors.New("it was stopped")

// task is a background command that this process owns.
type task struct {
	shell   *Shell
	ref     events.Ref
	id      string
	command string
	out     *output

	// mu keeps an older record from being stored after a newer one.
	mu       sync.Mutex
	end      string
	stored   bus.Task
	storedAt time.Time
}

func (s *Shell) execAsync(ctx context.Context, call tools.Call, args commandArgs) (string, error) {
	if err := s.enter(); err != nil {
		return "", err
	}
	defer s.running.Done()

	t := &task{
		shell: s, ref: call.Ref, id: "task-" + strings.ToLower(rand.Text()[:8]),
		command: text.Line(args.Command, 200), out: newOutput(taskHead, taskTail),
	}
	life, stop := context.WithCancelCause(context.Background())
	owning, err := s.opts.Bus.Tasks.Own(t.ref, t.id, func(request bus.TaskRequest) {
		switch request {
		case bus.TaskStop:
			stop(errStopped)
		case bus.TaskSync:
			t.storeOrLog()
		}
	})
	if err != nil {
		stop(nil)
		return "", fmt.Errorf("%w: %w", tools.ErrNotBegun, err)
	}
	disown := func() {
		stop(nil)
		_ = owning.Unsubscribe() // It fails only once the connection has closed.
	}
	p, err := s.start(ctx, call, args.Command, t.out, taskGrace)
	if err != nil {
		disown()
		return "", err
	}
	s.running.Go(func() {
		defer disown()
		t.run(life, p)
	})
	// A task whose id the model never learns could not be stopped.
	if err := errors.Join(t.store(), context.Cause(ctx)); err != nil {
		stop(errStopped)
		return "", fmt.Errorf("%w: the command started, and was stopped: %w", tools.ErrOutcomeUnknown, err)
	}
	return "Started, with the task_id " + t.id, nil
}

// run stores the task as it goes, and returns once its end is stored.
func (t *task) run(ctx context.Context, p process) {
	ended := make(chan string, 1)
	go func() {
		if exit, cut := t.shell.finish(ctx, p); cut != nil {
			ended <- cut.Error()
		} else {
			ended <- exit.String()
		}
	}()
	for over := false; ; {
		select {
		case <-time.After(storeEvery):
		case end := <-ended:
			t.mu.Lock()
			t.end, over = end, true
			t.mu.Unlock()
		}
		if stored := t.storeOrLog(); over && (stored || t.shell.life.Err() != nil) {
			return
		}
	}
}

func (t *task) storeOrLog() bool {
	err := t.store()
	if err != nil {
		t.shell.opts.Logger.Warn("cannot store a background task", "agent", t.ref.Agent, "session", t.ref.Session, "error", err)
	}
	return err == nil
}

// store does nothing if the bus is up to date.
func (t *task) store() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.stored.Size == t.out.written() && t.stored.End == t.end && time.Since(t.storedAt) < renewEvery {
		return nil
	}
	kept := t.out.kept()
	record := bus.Task{ID: t.id, Command: t.command, Size: kept.size, Head: kept.head, Tail: kept.tail, End: t.end}
	if err := t.shell.opts.Bus.Tasks.Put(context.Background(), t.ref, record); err != nil {
		return err
	}
	t.stored, t.storedAt = record, time.Now()
	return nil
}
