// Package mcp serves the agents as the tools of a Model Context Protocol server, at /mcp.
//
// Begin with [Door], which hands each request to a server of the SDK that lasts only for that request.
// tools.go has the tools, call.go follows the run of a call, and results.go says how it stands.
// elicitation.go asks the host's user for approvals and answers. tasks.go is the tasks extension, and
// legacy.go does without a session what versions before 2026-07-28 need one for.
//
// No tool approves a call, since a model chooses the tools. Only an elicitation does, which the host puts to a person.
package mcp

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/modelcontextprotocol/go-sdk/oauthex"

	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/httpapi"
)

const (
	// statelessVersion is the first with no handshake and no session.
	statelessVersion = "2026-07-28"
	// writeTimeout frees the handler of a client that has stopped reading.
	writeTimeout = 2 * time.Minute
)

// callWait is how long a call waits for its run. The TypeScript SDK gives up after a minute. Tests shorten it.
var callWait = 45 * time.Second

// Options configures the door.
type Options struct {
	// PublicURL is where clients reach the API. Without it, that is taken from each request.
	PublicURL string
	// Issuer returns the identity provider whose tokens the API takes, or "".
	Issuer func() string
}

// Door returns the MCP door.
func Door(opts Options) httpapi.Door {
	return httpapi.Door{
		Routes: []httpapi.DoorRoute{
			{Pattern: "POST /mcp", Needs: auth.Read, Handle: serve},
			{Pattern: "POST /mcp/{$}", Needs: auth.Read, Handle: serve},
			{Pattern: "GET /.well-known/oauth-protected-resource/mcp", Public: true, Handle: opts.describeResource},
		},
		WriteError: func(w http.ResponseWriter, _ *http.Request, status int, message string) {
			writeError(w, status, nil, &jsonrpc.Error{Code: codeOf(status), Message: message})
		},
	}
}

// describeResource tells a host where its user can log in, as RFC 9728 has it.
func (o Options) describeResource(w http.ResponseWriter, r *http.Request) error {
	issuer := o.Issuer()
	if issuer == "" {
		return httpapi.Refuse(http.StatusNotFound, "the config has no auth.oidc; send a key as the bearer token")
	}
	return httpapi.WriteJSON(w, http.StatusOK, oauthex.ProtectedResourceMetadata{
		Resource: doors.BaseURL(r, o.PublicURL) + "/mcp", AuthorizationServers: []string{issuer},
	})
}

// message is a JSON-RPC request, notification or response.
type message struct {
	Version string          `json:"jsonrpc"`
	ID      json.RawMessage `json:"id,omitempty"`
	Method  string          `json:"method,omitempty"`
	Params  json.RawMessage `json:"params,omitempty"`
	Result  json.RawMessage `json:"result,omitempty"`
	Error   *jsonrpc.Error  `json:"error,omitempty"`
}

// request is one POST.
type request struct {
	w      http.ResponseWriter
	r      *http.Request
	client *auth.Client
	message
}

func serve(w http.ResponseWriter, r *http.Request) error {
	var body json.RawMessage
	if err := httpapi.ReadJSON(w, r, &body); err != nil {
		return err
	}
	req := &request{w: w, r: r, client: httpapi.ClientOf(r.Context())}
	if err := json.Unmarshal(body, &req.message); err != nil {
		return doors.Invalid("the body must be one JSON-RPC message; batches are not taken")
	}
	if r.Header.Get("Mcp-Protocol-Version") < statelessVersion {
		served, err := req.serveLegacy()
		if served {
			return err
		}
	}
	if mismatch := req.checkTaskHeader(); mismatch != nil {
		writeError(w, http.StatusBadRequest, req.ID, mismatch)
		return nil
	}
	server, err := req.newServer()
	if err != nil {
		return err
	}
	// The SDK stops writing when its context ends, and a call must still say why it was cut short.
	if req.Method == "tools/call" {
		r = r.WithContext(context.WithoutCancel(r.Context()))
	}
	r.Body = io.NopCloser(bytes.NewReader(body))
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(writeTimeout)) // Middleware may hide deadlines.
	// The API has checked the host, the origin and the size.
	options := &sdk.StreamableHTTPOptions{Stateless: true, DisableLocalhostProtection: true, MaxRequestBodyBytes: -1}
	sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return server }, options).ServeHTTP(w, r)
	return nil
}

// newServer returns a server whose handlers work for the request's caller.
func (req *request) newServer() (*sdk.Server, error) {
	capabilities := &sdk.ServerCapabilities{Tools: &sdk.ToolCapabilities{}}
	capabilities.AddExtension(tasksExtension, nil)
	server := sdk.NewServer(&sdk.Implementation{Name: "keel", Version: "1"}, &sdk.ServerOptions{Capabilities: capabilities})
	// The tools differ by caller, and a result may be a task, so neither goes through the SDK's own registry.
	server.AddReceivingMiddleware(func(next sdk.MethodHandler) sdk.MethodHandler {
		return func(ctx context.Context, method string, received sdk.Request) (sdk.Result, error) {
			switch received := received.(type) {
			case *sdk.ListToolsRequest:
				list, err := req.listTools()
				return list, req.explain(err)
			case *sdk.CallToolRequest:
				return req.callTool(ctx, received)
			}
			if family, _, _ := strings.Cut(method, "/"); family == "prompts" || family == "resources" {
				// The SDK would answer with empty lists, for capabilities that are not declared.
				return nil, &jsonrpc.Error{Code: jsonrpc.CodeMethodNotFound, Message: "this server has only tools"}
			}
			return next(ctx, method, received)
		}
	})
	return server, req.addTaskMethods(server)
}

// callTool serves a call on 2026-07-28 or later. ctx only ties notifications to the request.
func (req *request) callTool(ctx context.Context, received *sdk.CallToolRequest) (sdk.Result, error) {
	capabilities := received.ClientCapabilities()
	c := &call{
		request: req, params: received.Params, elicits: takesForms(capabilities), wantsTask: hasTasks(capabilities), stopsOnDisconnect: true,
		notify: func(progress *sdk.ProgressNotificationParams) {
			_ = received.Session.NotifyProgress(ctx, progress) // The request's context tells when the client has left.
		},
	}
	res, err := c.serve()
	if err != nil {
		return nil, err
	}
	if res.Type == "" {
		res.Type = complete
	}
	return res, nil
}

// explain turns an error into a JSON-RPC error with what the caller may be told. It keeps nil.
func (req *request) explain(err error) error {
	if _, worded := errors.AsType[*jsonrpc.Error](err); worded || err == nil {
		return err
	}
	status, words := httpapi.Explain(req.r.Context(), err)
	return &jsonrpc.Error{Code: codeOf(status), Message: words}
}

func codeOf(status int) int64 {
	switch {
	case status >= http.StatusInternalServerError:
		return jsonrpc.CodeInternalError
	case status == http.StatusNotFound:
		return jsonrpc.CodeInvalidParams
	default:
		return jsonrpc.CodeInvalidRequest
	}
}

func invalidParams(format string, args ...any) *jsonrpc.Error {
	return &jsonrpc.Error{Code: jsonrpc.CodeInvalidParams, Message: fmt.Sprintf(format, args...)}
}

func writeError(w http.ResponseWriter, status int, id json.RawMessage, err *jsonrpc.Error) {
	_ = httpapi.WriteJSON(w, status, message{Version: "2.0", ID: id, Error: err}) // It always encodes.
}
