package shell

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
)

// These tools know a task only through the bus, so any process can run them.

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
	page, next := excerpt{size: task.Size, head: task.Head, tail: task.Tail}.page(offset, outputRoom(call), task.End == "")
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
		// The owner stops answering once it has stored the end.
		for pause := 5 * time.Millisecond; s.opts.Bus.Tasks.Ask(ctx, ref, id, request) == nil; pause = min(2*pause, ownerPause) {
			if !time.Now().Before(deadline) || bus.Pause(ctx, min(pause, time.Until(deadline))) != nil {
				break
			}
		}
	}
}

// current returns a task with its latest output. It is running only if its owner
// says so. A death is not stored, since an owner that was cut off may come back.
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
		if err = s.opts.Bus.Tasks.Ask(ctx, ref, id, bus.TaskSync); err == nil {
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
	tasks, _ := s.opts.Bus.Tasks.List(ctx, ref) // The message stands without them.
	var known []string
	for _, task := range tasks[max(0, len(tasks)-most):] {
		known = append(known, task.ID+": "+task.Command)
	}
	if len(known) == 0 {
		return errors.New(message)
	}
	return fmt.Errorf("%s. It has:\n%s", message, strings.Join(known, "\n"))
}
