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
	"github.com/keel-agents/keel/internal/naming"
)

const (
	taskStream = "KEEL_TASKS"
	// taskAnswerTimeout is how long the owner of a task has to answer.
	taskAnswerTimeout = 2 * time.Second
)

// ErrNoOwner means that no process answers for a task: it has ended, or its process has died.
var ErrNoOwner = errors.New("no process answers for the task")

// Tasks holds the output of background commands for a week, and carries requests to the
// processes that run them. Its methods use only the agent and the session of a ref.
type Tasks struct {
	streams  *Streams
	store    *Store
	requests *Requests
	damage   *Damage
}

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

// Provision creates the stream of background tasks, if it is missing.
func (ts *Tasks) Provision(ctx context.Context, replicas int) error {
	return ts.store.EnsureStream(ctx, jetstream.StreamConfig{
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
func (ts *Tasks) Put(ctx context.Context, ref events.Ref, task Task) error {
	data, err := json.Marshal(task)
	if err == nil {
		_, err = ts.streams.publish(ctx, &nats.Msg{Subject: taskSubject(ref, task.ID), Data: data})
	}
	if err != nil {
		return fmt.Errorf("store the task %s: %w", task.ID, err)
	}
	return nil
}

// Get returns a task of ref's session as it was last stored, or [ErrNotFound].
func (ts *Tasks) Get(ctx context.Context, ref events.Ref, id string) (Task, error) {
	msg, err := ts.streams.Last(ctx, taskStream, taskSubject(ref, id))
	if err != nil {
		return Task{}, err
	}
	return ts.decode(ctx, msg)
}

// List returns the tasks of ref's session, in the order of their last writes.
func (ts *Tasks) List(ctx context.Context, ref events.Ref) ([]Task, error) {
	var tasks []Task
	for msg, err := range ts.streams.Walk(ctx, taskStream, taskSubjects(ref)+"*", 0) {
		if err != nil {
			return nil, err
		}
		if task, err := ts.decode(ctx, msg); err == nil {
			tasks = append(tasks, task)
		}
	}
	return tasks, nil
}

// Erase removes the tasks of ref's session.
func (ts *Tasks) Erase(ctx context.Context, ref events.Ref) error {
	return ts.streams.Purge(ctx, taskStream, taskSubjects(ref)+"*", 0)
}

// Own answers requests for a task until the caller ends the subscription. Each request is
// answered once handle has returned.
func (ts *Tasks) Own(ref events.Ref, id string, handle func(TaskRequest)) (*nats.Subscription, error) {
	return ts.streams.nc.Subscribe(taskOwnerSubject(ref, id), func(msg *nats.Msg) {
		ts.requests.handleRequest(msg, func() ([]byte, error) {
			handle(TaskRequest(msg.Data))
			return nil, nil
		})
	})
}

// Ask makes a request of the process that owns a task. It returns [ErrNoOwner] if none
// answers within 2 seconds.
func (ts *Tasks) Ask(ctx context.Context, ref events.Ref, id string, request TaskRequest) error {
	asking, cancel := context.WithTimeout(ctx, taskAnswerTimeout)
	defer cancel()
	_, err := ts.streams.nc.RequestWithContext(asking, taskOwnerSubject(ref, id), []byte(request))
	if ctx.Err() == nil && transient(err) {
		return ErrNoOwner
	}
	return err
}

// decode reports a corrupt task, and treats it as missing.
func (ts *Tasks) decode(ctx context.Context, msg Msg) (task Task, err error) {
	if err := json.Unmarshal(msg.Data, &task); err != nil {
		ts.damage.Report(ctx, taskStream, msg, err)
		return Task{}, ErrNotFound
	}
	return task, nil
}

func taskSubjects(ref events.Ref) string {
	return "keel.task." + naming.Escape(ref.Agent) + "." + naming.Escape(ref.SessionKey()) + "."
}

func taskSubject(ref events.Ref, id string) string { return taskSubjects(ref) + safeToken(id) }

// taskOwnerSubject has one token more than the stream's subjects, so that no request is stored.
func taskOwnerSubject(ref events.Ref, id string) string { return taskSubject(ref, id) + ".owner" }
