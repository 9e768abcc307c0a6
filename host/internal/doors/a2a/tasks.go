package a2a

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/a2aproject/a2a-go/v2/a2a"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors"
)

// answerID is that of a task's only artifact.
const answerID = "answer"

func taskOf(run doors.Snapshot, historyLength *int) *a2a.Task {
	task := &a2a.Task{ID: a2a.TaskID(run.Run), ContextID: run.Session}
	task.Status = statusOf(task, run)
	if historyLength == nil || *historyLength > 0 {
		prompt := a2a.NewMessageForTask(a2a.MessageRoleUser, task, a2a.NewTextPart(run.Input))
		prompt.ID = run.Run + "-prompt"
		task.History = []*a2a.Message{prompt}
	}
	switch {
	case run.End != nil:
		task.Metadata = usageOf(*run.End)
		if run.End.Output != "" || run.End.Result != nil {
			task.Artifacts = []*a2a.Artifact{answerOf(run.End.Output, run.End.Result)}
		}
	case run.Text != "":
		task.Artifacts = []*a2a.Artifact{answerOf(run.Text, nil)}
	}
	return task
}

func answerOf(words string, result json.RawMessage) *a2a.Artifact {
	answer := &a2a.Artifact{ID: answerID, Name: answerID, Parts: a2a.ContentParts{a2a.NewTextPart(words)}}
	if result != nil {
		answer.Parts = append(answer.Parts, a2a.NewDataPart(result))
	}
	return answer
}

func usageOf(end events.RunEnded) map[string]any { return map[string]any{"keel/usage": end.Usage} }

// statesOf is the states that a run of each status can have.
var statesOf = map[events.Status][]a2a.TaskState{
	events.StatusQueued:     {a2a.TaskStateSubmitted},
	events.StatusRunning:    {a2a.TaskStateWorking},
	events.StatusWaiting:    {a2a.TaskStateInputRequired, a2a.TaskStateAuthRequired, a2a.TaskStateWorking},
	events.StatusCompleted:  {a2a.TaskStateCompleted},
	events.StatusCancelled:  {a2a.TaskStateCanceled},
	events.StatusError:      {a2a.TaskStateFailed},
	events.StatusMaxSteps:   {a2a.TaskStateFailed},
	events.StatusOverBudget: {a2a.TaskStateFailed},
}

func statusOf(task a2a.TaskInfoProvider, run doors.Snapshot) a2a.TaskStatus {
	status := a2a.TaskStatus{State: a2a.TaskStateFailed}
	if states := statesOf[run.Status]; states != nil {
		status.State = states[0]
	}
	if !run.Time.IsZero() {
		status.Timestamp = &run.Time
	}
	var parts []*a2a.Part
	for _, w := range run.Waits {
		parts = append(parts, a2a.NewTextPart(describe(w)), a2a.NewDataPart(w.Data()))
	}
	// The protocol has this state for what someone other than the client must allow.
	if run.Waits != nil && !slices.ContainsFunc(run.Waits, func(w doors.Wait) bool { return w.Kind != doors.Approval || w.Self }) {
		status.State = a2a.TaskStateAuthRequired
	}
	if run.End != nil && run.Status != events.StatusCompleted {
		parts = append(parts, a2a.NewTextPart(doors.Failure(*run.End)))
	}
	if parts != nil {
		status.Message = a2a.NewMessageForTask(a2a.MessageRoleAgent, task, parts...)
		status.Message.ID = fmt.Sprint(run.Run, "-", run.Time.UnixNano())
	}
	return status
}

func describe(w doors.Wait) string {
	switch w.Kind {
	case doors.Approval:
		return fmt.Sprintf("The call of %s with %s waits for a person's approval.", w.Name, w.Arguments)
	case doors.ClientTool:
		return fmt.Sprintf("Run the tool %s with %s, and send its result.", w.Name, w.Arguments)
	default:
		return w.Asking()
	}
}

const (
	defaultPage, maxPage = 50, 100
	// listTimeout bounds a list whose filter has to read every run.
	listTimeout = 30 * time.Second
)

// ListTasks lists the newest runs first, by their start.
func (h *handler) ListTasks(_ context.Context, req *a2a.ListTasksRequest) (*a2a.ListTasksResponse, error) {
	if req.PageSize < 0 || req.PageSize > maxPage {
		return nil, h.explain(doors.Invalid("pageSize must be from 1 to %d", maxPage))
	}
	ctx, cancel := context.WithTimeout(h.ctx, listTimeout)
	defer cancel()
	page := &a2a.ListTasksResponse{Tasks: []*a2a.Task{}, PageSize: cmp.Or(req.PageSize, defaultPage)}
	filter := keel.Filter{Agent: h.agent, Session: req.ContextID, Brief: true}
	for status, states := range statesOf {
		if slices.Contains(states, req.Status) {
			filter.Statuses = append(filter.Statuses, status)
		}
	}
	if req.Status != a2a.TaskStateUnspecified && filter.Statuses == nil {
		return page, nil
	}
	var err error
	page.TotalSize, err = h.count(ctx, filter, req)
	if err == nil {
		filter.After = req.PageToken
		err = h.fill(ctx, page, filter, req)
	}
	if err != nil {
		return nil, h.explain(err)
	}
	return page, nil
}

func (h *handler) count(ctx context.Context, filter keel.Filter, req *a2a.ListTasksRequest) (n int, _ error) {
	if req.StatusTimestampAfter == nil && !slices.Contains(filter.Statuses, events.StatusWaiting) {
		total, err := h.client.Total(ctx, filter)
		return total.Runs, err
	}
	for run, err := range h.client.Runs(ctx, filter) {
		var matches bool
		if err == nil {
			matches, err = h.matches(run, req)
		}
		if err != nil {
			return 0, err
		}
		if matches {
			n++
		}
	}
	return n, nil
}

func (h *handler) fill(ctx context.Context, page *a2a.ListTasksResponse, filter keel.Filter, req *a2a.ListTasksRequest) error {
	var cursor string
	for run, err := range h.client.Runs(ctx, filter) {
		var matches bool
		if err == nil {
			matches, err = h.matches(run, req)
		}
		switch {
		case err != nil:
			return err
		case !matches:
			continue
		case len(page.Tasks) == page.PageSize:
			page.NextPageToken = cursor
			return nil
		}
		task, err := h.task(run.ID, req.HistoryLength)
		if err != nil {
			return err
		}
		if !req.IncludeArtifacts {
			task.Artifacts = nil
		}
		page.Tasks, cursor = append(page.Tasks, task), run.Cursor
	}
	return nil
}

// matches applies the conditions that a list of runs cannot: a task's exact state, and the time of its latest change.
func (h *handler) matches(run keel.Run, req *a2a.ListTasksRequest) (bool, error) {
	if req.Status == a2a.TaskStateUnspecified && req.StatusTimestampAfter == nil {
		return true, nil
	}
	changed := run.Ended
	if changed.IsZero() {
		now, err := h.look(run.ID)
		if err != nil {
			return false, err
		}
		if req.Status != a2a.TaskStateUnspecified && statusOf(a2a.TaskInfo{}, now).State != req.Status {
			return false, nil
		}
		changed = now.Time
	}
	return req.StatusTimestampAfter == nil || !changed.Before(*req.StatusTimestampAfter), nil
}
