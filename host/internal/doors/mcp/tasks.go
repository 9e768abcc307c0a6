package mcp

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors"
)

const (
	tasksExtension = "io.modelcontextprotocol/tasks"
	pollInterval   = time.Second
)

// task is a run, for a client with the tasks extension.
type task struct {
	ID      string    `json:"taskId"`
	Status  string    `json:"status"`
	Message string    `json:"statusMessage,omitempty"`
	Created time.Time `json:"createdAt"`
	Updated time.Time `json:"lastUpdatedAt"`
	// TTL is always null, for no limit: a task lasts as long as its run is kept.
	TTL          *int64  `json:"ttlMs"`
	PollInterval int64   `json:"pollIntervalMs"`
	Result       *result `json:"result,omitempty"`
}

type taskParams struct {
	sdk.ParamsBase
	ID             string               `json:"taskId"`
	InputResponses sdk.InputResponseMap `json:"inputResponses"`
}

func hasTasks(c *sdk.ClientCapabilities) bool { return c != nil && c.Extensions[tasksExtension] != nil }

func (req *request) addTaskMethods(server *sdk.Server) error {
	add := func(method string, handle func(context.Context, *taskParams) (*result, error)) error {
		return sdk.AddReceivingCustomMethod(server, method, func(_ context.Context, session *sdk.ServerSession, params *taskParams) (*result, error) {
			if params == nil {
				return nil, invalidParams("%s needs a taskId", method)
			}
			received := sdk.ServerRequest[*taskParams]{Session: session, Params: params}
			if !hasTasks(received.ClientCapabilities()) {
				return nil, &jsonrpc.Error{
					Code: sdk.CodeMissingRequiredClientCapabilities, Message: "the client has not declared the extension " + tasksExtension,
					Data: json.RawMessage(`{"requiredCapabilities": {"extensions": {"` + tasksExtension + `": {}}}}`),
				}
			}
			res, err := handle(req.r.Context(), params)
			return res, req.explain(err)
		})
	}
	return errors.Join(add("tasks/get", req.getTask), add("tasks/update", req.updateTask), add("tasks/cancel", req.cancelTask))
}

// checkTaskHeader does for the extension's methods what the SDK does for its own: a proxy
// may have routed or allowed the request by its header, so the body must name the same task.
func (req *request) checkTaskHeader() *jsonrpc.Error {
	if !slices.Contains([]string{"tasks/get", "tasks/update", "tasks/cancel"}, req.Method) {
		return nil
	}
	var params struct {
		ID string `json:"taskId"`
	}
	_ = json.Unmarshal(req.Params, &params) // The SDK reports those that are malformed.
	if req.r.Header.Get("Mcp-Name") != params.ID {
		return &jsonrpc.Error{Code: sdk.CodeHeaderMismatch, Message: "the header Mcp-Name must be the taskId"}
	}
	return nil
}

func taskOf(run doors.Snapshot) *task {
	return &task{ID: run.Run, Status: "working", Created: run.Began, Updated: run.Time, PollInterval: pollInterval.Milliseconds()}
}

func (req *request) newTask(ctx context.Context, id string) (*result, error) {
	run, err := doors.Look(ctx, req.client, id)
	return &result{Type: taskCreated, task: taskOf(run)}, err
}

func (req *request) getTask(ctx context.Context, params *taskParams) (*result, error) {
	run, err := doors.Look(ctx, req.client, params.ID)
	if err != nil {
		return nil, err
	}
	res := &result{Type: complete, task: taskOf(run), InputRequests: req.formsFor(run.Waits)}
	switch {
	case run.Status == events.StatusCancelled:
		res.Status = "cancelled"
	case run.End != nil: // The status "failed" is for errors of the protocol, and not of a tool.
		res.Status, res.Result = "completed", req.resultOf(run)
		res.Result.Type = complete
	case res.InputRequests != nil:
		res.Status = inputRequired
	default:
		res.Message = req.describeWaits(run.Waits)
	}
	return res, nil
}

func (req *request) updateTask(ctx context.Context, params *taskParams) (*result, error) {
	if _, err := req.client.Run(ctx, params.ID); err != nil {
		return nil, err
	}
	_, err := req.settleForms(ctx, params.InputResponses)
	return &result{Type: complete}, err
}

func (req *request) cancelTask(ctx context.Context, params *taskParams) (*result, error) {
	return &result{Type: complete}, req.cancelRun(ctx, params.ID)
}
