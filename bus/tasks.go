package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
)

const (
	taskStream = "KEEL_TASKS"
	// taskAnswerTimeout is how long the owner of a task has to answer.
	taskAnswerTimeout = 2 * time.Second
)

// ErrNoOwner means that no process answers for a task.
var ErrNoOwner = errors.New("no process answers for the task")

// Task is all that is kept of a background command. It belongs to a session.
type Task struct {
	ID      string `json:"id"`
	Command string `json:"command"`
	// Size counts all the output, of which only Head and Tail are kept.
	Size int64  `json:"size"`
	Head []byte `json:"head,omitempty"`
	Tail []byte `json:"tail,omitempty"`
	// End says how the task ended. It is empty while it runs, and if its owner died.
	End string `json:"end,omitempty"`
}

// TaskRequest is what the process that owns a task can be asked.
type TaskRequest string

// The requests to the owner of a task.
const (
	// TaskPing asks only for an answer.
	TaskPing TaskRequest = "ping"
	// TaskSync asks it to store the output so far.
	TaskSync TaskRequest = "sync"
	// TaskStop asks it to begin to stop the task.
	TaskStop TaskRequest = "stop"
)

func taskSubjects(ref events.Ref) string {
	return "keel.task." + Escape(ref.Agent) + "." + Escape(ref.Session) + "."
}

func taskSubject(ref events.Ref, id string) string { return taskSubjects(ref) + safeToken(id) }

// taskOwnerSubject has one token more than the stream takes.
func taskOwnerSubject(ref events.Ref, id string) string { return taskSubject(ref, id) + ".owner" }

// Provision creates the stream of background tasks, if it is missing.
func (ts Tasks) Provision(ctx context.Context, replicas int) error {
	return ts.bus.Store.EnsureStream(ctx, jetstream.StreamConfig{
		Name:              taskStream,
		Description:       "The output and end of background commands, for a week",
		Subjects:          []string{"keel.task.*.*.*"},
		MaxMsgsPerSubject: 1,
		MaxAge:            7 * 24 * time.Hour,
		MaxBytes:          128 << 20,
		Replicas:          replicas,
	})
}

// Put stores a task of ref's session, in place of what was stored of it.
func (ts Tasks) Put(ctx context.Context, ref events.Ref, task Task) error {
	data, err := json.Marshal(task)
	if err == nil {
		_, err = ts.bus.publish(ctx, &nats.Msg{Subject: taskSubject(ref, task.ID), Data: data})
	}
	if err != nil {
		return fmt.Errorf("store the task %s: %w", task.ID, err)
	}
	return nil
}

// Get returns a task of ref's session as it was last stored, or [ErrNotFound].
func (ts Tasks) Get(ctx context.Context, ref events.Ref, id string) (Task, error) {
	msg, err := ts.bus.Last(ctx, taskStream, taskSubject(ref, id))
	if err != nil {
		return Task{}, err
	}
	return ts.decodeTask(ctx, msg)
}

// List returns the tasks of ref's session, the one last stored coming last.
func (ts Tasks) List(ctx context.Context, ref events.Ref) ([]Task, error) {
	var tasks []Task
	for msg, err := range ts.bus.Walk(ctx, taskStream, taskSubjects(ref)+"*", 0) {
		if err != nil {
			return nil, err
		}
		if task, err := ts.decodeTask(ctx, msg); err == nil {
			tasks = append(tasks, task)
		}
	}
	return tasks, nil
}

func (ts Tasks) decodeTask(ctx context.Context, msg Msg) (task Task, err error) {
	if err := json.Unmarshal(msg.Data, &task); err != nil {
		ts.bus.Store.SetAside(ctx, taskStream, msg, err)
		return Task{}, ErrNotFound
	}
	return task, nil
}

// Own answers for a task until the subscription ends. Each request is
// answered once handle has returned.
func (ts Tasks) Own(ref events.Ref, id string, handle func(TaskRequest)) (*nats.Subscription, error) {
	return ts.bus.nc.Subscribe(taskOwnerSubject(ref, id), func(msg *nats.Msg) {
		ts.bus.handleRequest(msg, func() ([]byte, error) {
			handle(TaskRequest(msg.Data))
			return nil, nil
		})
	})
}

// Ask makes a request of the process that owns a task, or returns [ErrNoOwner].
func (ts Tasks) Ask(ctx context.Context, ref events.Ref, id string, request TaskRequest) error {
	asking, cancel := context.WithTimeout(ctx, taskAnswerTimeout)
	defer cancel()
	_, err := ts.bus.nc.RequestWithContext(asking, taskOwnerSubject(ref, id), []byte(request))
	if ctx.Err() == nil && passing(err) {
		return ErrNoOwner
	}
	return err
}
