package a2a

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"time"

	"github.com/a2aproject/a2a-go/v2/a2a"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/httpapi"
)

// cancelWait is how long CancelTask waits for the run to end, which a tool that is at work can delay.
const cancelWait = 10 * time.Second

// handler is an a2asrv.RequestHandler for one request.
type handler struct {
	noPush
	// ctx is the request's. The methods use it in place of the SDK's, which does not end with it.
	ctx    context.Context
	client *auth.Client
	agent  string
	card   *a2a.AgentCard
}

func (h *handler) SendMessage(_ context.Context, req *a2a.SendMessageRequest) (a2a.SendMessageResult, error) {
	run, err := h.accept(req)
	if err != nil {
		return nil, h.explain(err)
	}
	config := cmp.Or(req.Config, &a2a.SendMessageConfig{})
	if !config.ReturnImmediately {
		for u, err := range doors.FollowOpenPauses(h.ctx, h.client, run.Run, run.From) {
			if err != nil {
				return nil, h.explain(err)
			}
			if u.Kind == doors.Paused {
				break
			}
		}
	}
	return h.task(run.Run, config.HistoryLength)
}

func (h *handler) SendStreamingMessage(_ context.Context, req *a2a.SendMessageRequest) iter.Seq2[a2a.Event, error] {
	return func(yield func(a2a.Event, error) bool) {
		run, err := h.accept(req)
		if err != nil {
			yield(nil, h.explain(err))
			return
		}
		h.stream(run, true, yield)
	}
}

func (h *handler) SubscribeToTask(_ context.Context, req *a2a.SubscribeToTaskRequest) iter.Seq2[a2a.Event, error] {
	return func(yield func(a2a.Event, error) bool) {
		run, err := h.look(string(req.ID))
		if err == nil && run.End != nil {
			err = a2a.NewError(a2a.ErrUnsupportedOperation, "the task has ended; GetTask has its outcome")
		}
		if err != nil {
			yield(nil, h.explain(err))
			return
		}
		h.stream(run, false, yield)
	}
}

func (h *handler) GetTask(_ context.Context, req *a2a.GetTaskRequest) (*a2a.Task, error) {
	return h.task(string(req.ID), req.HistoryLength)
}

func (h *handler) CancelTask(_ context.Context, req *a2a.CancelTaskRequest) (*a2a.Task, error) {
	run, err := h.look(string(req.ID))
	if err == nil && run.Status != events.StatusCancelled {
		err = h.client.Cancel(h.ctx, run.Run, keel.Verdict{Reason: "its A2A client cancelled it"})
	}
	if errors.Is(err, keel.ErrEnded) {
		return nil, a2a.NewError(a2a.ErrTaskNotCancelable, "the task has ended")
	}
	if err != nil {
		return nil, h.explain(err)
	}
	ending, cancel := context.WithTimeout(h.ctx, cancelWait)
	defer cancel()
	for _, err := range doors.Follow(ending, h.client, run.Run, run.From) {
		if err != nil {
			break // The task says how the run stands.
		}
	}
	return h.task(run.Run, nil)
}

func (h *handler) GetExtendedAgentCard(context.Context, *a2a.GetExtendedAgentCardRequest) (*a2a.AgentCard, error) {
	agents, err := h.client.Agents(h.ctx)
	if err != nil {
		return nil, h.explain(err)
	}
	for _, agent := range agents {
		if agent.Name == h.agent {
			h.card.Description = doors.Description(agent)
			h.card.Skills[0].Description = h.card.Description
			return h.card, nil
		}
	}
	return nil, h.explain(cmp.Or(doors.CheckAgent(h.ctx, h.client, auth.Read, h.agent), a2a.ErrExtendedCardNotConfigured))
}

// look returns a run of the handler's agent, or [keel.ErrUnknownRun].
func (h *handler) look(id string) (doors.Snapshot, error) {
	return doors.LookIn(h.ctx, h.client, h.agent, id)
}

func (h *handler) task(id string, historyLength *int) (*a2a.Task, error) {
	run, err := h.look(id)
	if err != nil {
		return nil, h.explain(err)
	}
	return taskOf(run, historyLength), nil
}

// explain returns the protocol's error for err, with what the caller may be told.
func (h *handler) explain(err error) error {
	if _, worded := errors.AsType[*a2a.Error](err); worded {
		return err
	}
	if errors.Is(err, keel.ErrUnknownRun) {
		return a2a.ErrTaskNotFound
	}
	status, message := httpapi.Explain(h.ctx, err)
	return a2a.NewError(refusalOf(status).err, message)
}

// noPush refuses push notifications, with which a caller could have the runtime post to any address.
type noPush struct{}

func errNoPush() error {
	return a2a.NewError(a2a.ErrPushNotificationNotSupported, "Keel posts only to the endpoints under notify in its config; use SubscribeToTask or GetTask")
}

func (noPush) GetTaskPushConfig(context.Context, *a2a.GetTaskPushConfigRequest) (*a2a.PushConfig, error) {
	return nil, errNoPush()
}

func (noPush) ListTaskPushConfigs(context.Context, *a2a.ListTaskPushConfigRequest) (*a2a.ListTaskPushConfigResponse, error) {
	return nil, errNoPush()
}

func (noPush) CreateTaskPushConfig(context.Context, *a2a.PushConfig) (*a2a.PushConfig, error) {
	return nil, errNoPush()
}

func (noPush) DeleteTaskPushConfig(context.Context, *a2a.DeleteTaskPushConfigRequest) error {
	return errNoPush()
}
