package shell

import (
	"cmp"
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
	// storeInterval is how often a task's output is stored, and so how much a crash can lose. A reader does
	// not wait for it, since it asks the owner to store first.
	storeInterval = time.Second
	// renewInterval keeps a silent task from ageing out of the stream.
	renewInterval = time.Hour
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

type execAsyncArgs struct {
	Command string `json:"command" jsonschema:"The shell command."`
}

func (s *Shell) execAsync(ctx context.Context, call tools.Call, args execAsyncArgs) (string, error) {
	if err := s.beginWork(); err != nil {
		return "", err
	}
	defer s.running.Done()

	t := &task{
		shell: s, ref: call.Ref, id: "task-" + strings.ToLower(rand.Text()[:8]),
		command: text.Line(args.Command, 200), out: newOutput(taskHead, taskTail),
	}
	taskCtx, stop := context.WithCancelCause(context.Background())
	subscription, err := s.opts.Bus.Tasks.Own(t.ref, t.id, func(request bus.TaskRequest) {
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
	release := func() {
		stop(nil)
		_ = subscription.Unsubscribe() // It fails only once the connection has closed.
	}
	p, err := s.start(ctx, call, args.Command, t.out, taskGrace)
	if err != nil {
		release()
		return "", err
	}
	s.running.Go(func() {
		defer release()
		t.run(taskCtx, p)
	})
	// A task whose id the model never learns could not be stopped.
	err = t.store()
	if err := errors.Join(err, context.Cause(ctx)); err != nil {
		stop(errStopped)
		return "", fmt.Errorf("%w: the command started, and was stopped: %w", tools.ErrOutcomeUnknown, err)
	}
	return "Started, with the task_id " + t.id, nil
}

// run stores the task as it goes, and returns once its end is stored.
func (t *task) run(ctx context.Context, p runningCommand) {
	ended := make(chan string, 1)
	go func() {
		exit, stopped := t.shell.finish(ctx, p)
		if stopped != nil {
			ended <- stopped.Error()
		} else {
			ended <- exit.String()
		}
	}()
	for over := false; ; {
		select {
		case <-time.After(storeInterval):
		case end := <-ended:
			t.mu.Lock()
			t.end, over = end, true
			t.mu.Unlock()
		}
		stored := t.storeOrLog()
		if over && (stored || t.shell.ctx.Err() != nil) {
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
	if t.stored.Size == t.out.written() && t.stored.End == t.end && time.Since(t.storedAt) < renewInterval {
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

// task_output and task_stop know a task only through the bus, so any process can run them.

const (
	maxWait  = 10 * time.Minute
	stopWait = 10 * time.Second
	// An owner counts as dead after ownerTries requests in a row go unanswered.
	ownerTries = 4
	ownerPause = 250 * time.Millisecond
	ownerDied  = "the runtime that ran it died, or can no longer be reached"
)

const (
	taskOutputDescription = `Returns the output of a task from exec_async, and whether it has ended. It can first wait for the end.`
	taskStopDescription   = `Stops a task from exec_async, and all that it started.`
)

type taskOutputArgs struct {
	TaskID string `json:"task_id" jsonschema:"The id that exec_async returned."`
	Offset int64  `json:"offset,omitempty" jsonschema:"The byte to read from, such as the last call's next offset. A negative one counts back from the end."`
	WaitMS int64  `json:"wait_ms,omitempty" jsonschema:"How long to wait for the task to end, up to 600000. By default it does not wait."`
}

type taskStopArgs struct {
	TaskID string `json:"task_id" jsonschema:"The id that exec_async returned."`
}

func (s *Shell) taskOutput(ctx context.Context, call tools.Call, args taskOutputArgs) (string, error) {
	wait := time.Duration(min(max(args.WaitMS, 0), maxWait.Milliseconds())) * time.Millisecond
	task, err := s.await(ctx, call.Ref, args.TaskID, bus.TaskPing, wait)
	if err != nil {
		return "", err
	}
	offset := args.Offset
	if offset < 0 {
		offset = max(0, task.Size+offset)
	}
	page, next := excerpt{size: task.Size, head: task.Head, tail: task.Tail}.page(offset, outputLimit(call), task.End == "")
	return fmt.Sprintf("%s Next offset: %d, of %d bytes.\n%s", status(task), next, task.Size, cmp.Or(page, "(no output)")), nil
}

func (s *Shell) taskStop(ctx context.Context, call tools.Call, args taskStopArgs) (string, error) {
	task, err := s.await(ctx, call.Ref, args.TaskID, bus.TaskStop, stopWait)
	if err != nil {
		return "", err
	}
	if task.End == "" {
		return "", fmt.Errorf("the task was told to stop, and is still running after %s", stopWait)
	}
	return status(task), nil
}

func status(task bus.Task) string {
	if task.End == "" {
		return "The task is running."
	}
	return "The task has ended: " + task.End + "."
}

// await repeats a request to a task's owner until the task ends or the wait is over.
func (s *Shell) await(ctx context.Context, ref events.Ref, id string, request bus.TaskRequest, wait time.Duration) (bus.Task, error) {
	for deadline := time.Now().Add(wait); ; {
		task, err := s.current(ctx, ref, id)
		if err != nil || task.End != "" || !time.Now().Before(deadline) {
			return task, err
		}
		s.pollOwner(ctx, ref, id, request, deadline)
	}
}

// pollOwner repeats a request until the deadline, or until the task's owner stops answering, which it does
// once it has stored the task's end.
func (s *Shell) pollOwner(ctx context.Context, ref events.Ref, id string, request bus.TaskRequest, deadline time.Time) {
	for pause := 5 * time.Millisecond; ; pause = min(2*pause, ownerPause) {
		if err := s.opts.Bus.Tasks.Ask(ctx, ref, id, request); err != nil {
			return
		}
		if !time.Now().Before(deadline) {
			return
		}
		if err := bus.Pause(ctx, min(pause, time.Until(deadline))); err != nil {
			return
		}
	}
}

// current returns a task with its latest output. The task counts as running only if its owner answers. An
// owner's death is reported but not stored, since one that was only disconnected may come back.
func (s *Shell) current(ctx context.Context, ref events.Ref, id string) (bus.Task, error) {
	for try := 0; ; try++ {
		task, err := s.opts.Bus.Tasks.Get(ctx, ref, id)
		switch {
		case errors.Is(err, bus.ErrNotFound):
			return task, s.noSuchTask(ctx, ref, id)
		case err != nil, task.End != "":
			return task, err
		case try == ownerTries:
			task.End = ownerDied
			return task, nil
		}
		err = s.opts.Bus.Tasks.Ask(ctx, ref, id, bus.TaskSync)
		if err == nil {
			return s.opts.Bus.Tasks.Get(ctx, ref, id)
		}
		if errors.Is(err, bus.ErrNoOwner) {
			err = bus.Pause(ctx, time.Duration(try)*ownerPause)
		}
		if err != nil {
			return task, err
		}
	}
}

// noSuchTask lists the tasks that there are, for a model that has lost an id.
func (s *Shell) noSuchTask(ctx context.Context, ref events.Ref, id string) error {
	const most = 20
	message := fmt.Sprintf("this session has no task %q", text.Line(id, 40))
	tasks, _ := s.opts.Bus.Tasks.List(ctx, ref) // The list is only a hint.
	var known []string
	for _, task := range tasks[max(0, len(tasks)-most):] {
		known = append(known, task.ID+": "+task.Command)
	}
	if len(known) == 0 {
		return errors.New(message)
	}
	return fmt.Errorf("%s. It has:\n%s", message, strings.Join(known, "\n"))
}
