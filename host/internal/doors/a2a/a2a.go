// Package a2a serves each agent over the Agent2Agent protocol, version 1.0, with its JSON-RPC binding.
// A task is a run, a context is a session, and a message's id is the prompt's.
//
// Begin with [Door]. The SDK reads each request and calls a [handler], whose methods are in handler.go.
// Its own handler is not used, since that keeps tasks in a store, beside the log. messages.go reads what
// a client sends, tasks.go shows a run as a task, and stream.go as events.
package a2a

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/a2aproject/a2a-go/v2/a2a"
	"github.com/a2aproject/a2a-go/v2/a2asrv"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/httpapi"
)

const (
	keepAlive = 15 * time.Second
	// writeTimeout frees the handler of a client that has stopped reading.
	writeTimeout = time.Minute
)

// Door returns the A2A door. publicURL is the API's address in the cards; without it, that is taken from each request.
func Door(publicURL string) httpapi.Door {
	d := door{publicURL}
	return httpapi.Door{
		Routes: []httpapi.DoorRoute{
			{Pattern: "POST /a2a/{agent}", Needs: auth.Read, Handle: d.serve},
			{Pattern: "POST /a2a/{agent}/{$}", Needs: auth.Read, Handle: d.serve},
			{Pattern: "GET /a2a/{agent}/.well-known/agent-card.json", Public: true, Handle: d.serveCard},
			// The Go SDK takes a URL that has a path for the card's own.
			{Pattern: "GET /a2a/{agent}", Public: true, Handle: d.serveCard},
			{Pattern: "GET /a2a/{agent}/{$}", Public: true, Handle: d.serveCard},
		},
		WriteError: func(w http.ResponseWriter, _ *http.Request, status int, message string) {
			writeError(w, status, nil, refusalOf(status).code, message)
		},
	}
}

type door struct{ publicURL string }

func (d door) serve(w http.ResponseWriter, r *http.Request) error {
	var body json.RawMessage
	if err := httpapi.ReadJSON(w, r, &body); err != nil {
		return err
	}
	// A request with no version is one of 0.3, whose methods have other names.
	version := cmp.Or(r.Header.Get("A2A-Version"), r.URL.Query().Get("A2A-Version"), "0.3")
	if !strings.HasPrefix(version+".", string(a2a.Version)+".") {
		var request struct{ ID json.RawMessage }
		_ = json.Unmarshal(body, &request) // Without an id, the answer's is null.
		writeError(w, http.StatusOK, request.ID, codeVersionNotSupported, fmt.Sprintf("Keel speaks A2A 1.0, and not %.20q; send the header A2A-Version: 1.0", version))
		return nil
	}
	agent := r.PathValue("agent")
	h := &handler{ctx: r.Context(), client: httpapi.ClientOf(r.Context()), agent: agent, card: d.card(r, agent)}
	// The SDK stops writing when its context ends, and a stream must still say why it was cut short.
	r = r.WithContext(context.WithoutCancel(r.Context()))
	r.Body = io.NopCloser(bytes.NewReader(body))
	a2asrv.NewJSONRPCHandler(h, a2asrv.WithTransportKeepAlive(keepAlive)).ServeHTTP(timedWriter{w}, r)
	return nil
}

// serveCard needs no credentials, since a card is how a client learns which to send. So it is
// the same whether the agent exists or not, and only the extended card has the description.
func (d door) serveCard(w http.ResponseWriter, r *http.Request) error {
	return httpapi.WriteJSON(w, http.StatusOK, d.card(r, r.PathValue("agent")))
}

func (d door) card(r *http.Request, agent string) *a2a.AgentCard {
	address := doors.BaseURL(r, d.publicURL) + "/a2a/" + url.PathEscape(agent)
	description := doors.Description(keel.Agent{Name: agent})
	return &a2a.AgentCard{
		Name: agent, Description: description, Version: "1",
		SupportedInterfaces:  []*a2a.AgentInterface{a2a.NewAgentInterface(address, a2a.TransportProtocolJSONRPC)},
		Capabilities:         a2a.AgentCapabilities{Streaming: true, ExtendedAgentCard: true},
		DefaultInputModes:    []string{"text/plain", "application/json", "application/pdf", "image/png", "image/jpeg", "image/gif", "image/webp"},
		DefaultOutputModes:   []string{"text/plain", "application/json"},
		Skills:               []a2a.AgentSkill{{ID: agent, Name: agent, Description: description, Tags: []string{"agent"}}},
		SecuritySchemes:      a2a.NamedSecuritySchemes{"bearer": a2a.HTTPAuthSecurityScheme{Scheme: "Bearer"}},
		SecurityRequirements: a2a.SecurityRequirementsOptions{{"bearer": {}}},
	}
}

// timedWriter gives each write a deadline, which the SDK does not.
type timedWriter struct{ http.ResponseWriter }

func (w timedWriter) Write(p []byte) (int, error) {
	_ = http.NewResponseController(w.ResponseWriter).SetWriteDeadline(time.Now().Add(writeTimeout)) // Middleware may hide deadlines.
	return w.ResponseWriter.Write(p)
}

func (w timedWriter) Flush() {
	_ = http.NewResponseController(w.ResponseWriter).Flush() // The next write fails too.
}

const codeVersionNotSupported = -32009

// refusal is an error of the SDK, with its JSON-RPC code, which the SDK does not export.
type refusal struct {
	err  error
	code int
}

func refusalOf(status int) refusal {
	switch {
	case status == http.StatusUnauthorized:
		return refusal{a2a.ErrUnauthenticated, -31401}
	case status == http.StatusForbidden:
		return refusal{a2a.ErrUnauthorized, -31403}
	case status == http.StatusTooManyRequests:
		return refusal{a2a.ErrServerError, -32000}
	case status < http.StatusInternalServerError:
		return refusal{a2a.ErrInvalidParams, -32602}
	default:
		return refusal{a2a.ErrInternalError, -32603}
	}
}

// writeError answers a request that does not reach the SDK.
func writeError(w http.ResponseWriter, status int, id json.RawMessage, code int, message string) {
	type rpcError struct {
		Code    int    `json:"code"`
		Message string `json:"message"`
	}
	_ = httpapi.WriteJSON(w, status, struct { // It always encodes.
		Version string          `json:"jsonrpc"`
		ID      json.RawMessage `json:"id"`
		Error   rpcError        `json:"error"`
	}{"2.0", id, rpcError{code, message}})
}
