package mcp

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"net/http"
	"strings"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/httpapi"
	"github.com/keel-agents/keel/internal/naming"
)

// Before 2026-07-28 a client states its capabilities once, and sends a cancel, or the response to a form, in a
// POST of its own. The SDK needs a session in memory for that, which another process or a restart would lack.
// Here each such message carries all that it needs: the session's id has the capability, a form's id names
// its wait, and a run has its request as a label. A session's id grants nothing.
const (
	sessionHeader = "Mcp-Session-Id"
	// formsSuffix ends the session id of a client that takes forms.
	formsSuffix  = ".forms"
	requestLabel = "mcp_request"
)

// serveLegacy serves the messages that would need a session, and leaves the others to the SDK.
func (req *request) serveLegacy() (served bool, err error) {
	switch {
	case req.Method == "initialize":
		var params sdk.InitializeParams
		id := rand.Text()
		_ = json.Unmarshal(req.Params, &params) // The SDK reports those that are malformed.
		if takesForms(params.Capabilities) {
			id += formsSuffix
		}
		req.w.Header().Set(sessionHeader, id)
		return false, nil
	case req.Method == "tools/call" && req.ID != nil:
		req.callLegacy()
		return true, nil
	case req.Method == "notifications/cancelled":
		err = req.cancelLegacy()
	case req.Method == "" && req.ID != nil:
		err = req.takeResponse()
	default:
		return false, nil
	}
	if err == nil {
		req.w.WriteHeader(http.StatusAccepted)
	}
	return true, err
}

func (req *request) callLegacy() {
	stream := httpapi.OpenStream(req.w, req.r)
	defer stream.Close()
	send := func(m message) {
		m.Version = "2.0"
		stream.Send("message", m)
	}
	asked := map[string]bool{}
	c := &call{
		request: req, params: &sdk.CallToolParamsRaw{}, labels: req.labelsOf(req.ID),
		elicits: strings.HasSuffix(req.r.Header.Get(sessionHeader), formsSuffix),
		notify: func(progress *sdk.ProgressNotificationParams) {
			send(message{Method: "notifications/progress", Params: encode(progress)})
		},
		elicit: func(forms sdk.InputRequestMap) {
			for key, form := range forms {
				if !asked[key] {
					asked[key] = true
					// A later call may send the same form, and a request's id must be new.
					send(message{ID: encode(rand.Text() + ":" + key), Method: "elicitation/create", Params: encode(form)})
				}
			}
		},
	}
	if err := json.Unmarshal(req.Params, c.params); err != nil {
		send(message{ID: req.ID, Error: invalidParams("tools/call needs a name and arguments")})
		return
	}
	res, err := c.serve()
	if refusal, failed := errors.AsType[*jsonrpc.Error](err); failed {
		send(message{ID: req.ID, Error: refusal})
		return
	}
	send(message{ID: req.ID, Result: encode(res)})
}

// takeResponse settles a form's wait. The call that sent the form sees that in the run's log, wherever it is served.
func (req *request) takeResponse() error {
	var id string
	var form sdk.ElicitResult
	if err := errors.Join(json.Unmarshal(req.ID, &id), json.Unmarshal(req.Result, &form)); err != nil {
		return nil //nolint:nilerr // The host could not show the form, so its call goes on waiting.
	}
	_, key, _ := strings.Cut(id, ":")
	_, err := req.settleForms(req.r.Context(), sdk.InputResponseMap{key: &form})
	return err
}

// cancelLegacy cancels the run that a request began. A request that only waited for a run has none.
func (req *request) cancelLegacy() error {
	var params struct {
		RequestID json.RawMessage `json:"requestId"`
	}
	if err := json.Unmarshal(req.Params, &params); err != nil {
		return doors.Invalid("notifications/cancelled needs a requestId")
	}
	labels := req.labelsOf(params.RequestID)
	if labels == nil {
		return nil
	}
	ctx := req.r.Context()
	unended := []events.Status{events.StatusQueued, events.StatusRunning, events.StatusWaiting}
	for run, err := range req.client.Runs(ctx, keel.Filter{Labels: labels, Statuses: unended, Brief: true}) {
		if err == nil && run.ParentRun == "" { // Its sub-agents have its labels, and end with it.
			err = req.cancelRun(ctx, run.ID)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// labelsOf returns the labels of the run that a request begins, or nil if the client keeps no session.
func (req *request) labelsOf(id json.RawMessage) map[string]string {
	session := req.r.Header.Get(sessionHeader)
	if session == "" {
		return nil
	}
	return map[string]string{requestLabel: naming.Digest(session, string(id))}
}

func encode[T any](value T) json.RawMessage {
	data, _ := json.Marshal(value) // The values here are strings, numbers, and JSON that has been checked.
	return data
}
