package mcp

import (
	"bytes"
	"context"
	"encoding/json"
	"sync"
	"sync/atomic"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel/events"
)

// exchange records what the SDK does not tell about one request: how far it got, when it ended, and its
// result as it was sent, since the SDK decodes every number as a float64. It reaches the transport in the
// request's context.
type exchange struct {
	// owner is whose call it is, for the request's headers.
	owner events.Owner
	// onQuestion, if set, is told of each elicitation in the HTTP response, before the SDK is.
	onQuestion func(message string)
	// delivered is set once an HTTP server may have acted on the request.
	delivered atomic.Bool
	// status is the HTTP status of the response, or 0.
	status atomic.Int32
	result atomic.Pointer[json.RawMessage]
	// ended is closed when the request is answered, or its HTTP response is over.
	ended chan struct{}
	end   func()
	// abandoned keeps the SDK from posting a cancellation of a request that the server has ended.
	abandoned atomic.Bool
}

type exchangeKey struct{}

func withExchange(ctx context.Context) (context.Context, *exchange) {
	ex := &exchange{ended: make(chan struct{})}
	ex.end = sync.OnceFunc(func() { close(ex.ended) })
	return context.WithValue(ctx, exchangeKey{}, ex), ex
}

// exchangeIn returns nil for a request that nobody watches.
func exchangeIn(ctx context.Context) *exchange {
	ex, _ := ctx.Value(exchangeKey{}).(*exchange)
	return ex
}

func (ex *exchange) answer(response *jsonrpc.Response) {
	ex.result.Store(&response.Result)
	ex.end()
}

// decodeResult decodes the result with its numbers as [json.Number]. It leaves into as it is if there is none.
func (ex *exchange) decodeResult(into any) error {
	result := ex.result.Load()
	if result == nil {
		return nil
	}
	return decodeExactly(*result, into)
}

func decodeExactly(data []byte, into any) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	return decoder.Decode(into)
}

// responseIn returns the JSON-RPC response that a message is, or nil. Unlike the SDK, it takes an error whose
// id is null.
func responseIn(message []byte) *jsonrpc.Response {
	if msg, err := jsonrpc.DecodeMessage(message); err == nil {
		response, _ := msg.(*jsonrpc.Response)
		return response
	}
	var unaddressed struct {
		Version string         `json:"jsonrpc"`
		Error   *jsonrpc.Error `json:"error"`
	}
	if err := json.Unmarshal(message, &unaddressed); err != nil || unaddressed.Version == "" || unaddressed.Error == nil {
		return nil
	}
	return &jsonrpc.Response{Error: unaddressed.Error}
}

// watchedTransport fills in exchanges on a transport that has one stream for all answers: stdio, or SSE.
// Streamable HTTP cannot be wrapped, as the SDK calls unexported methods of it, and has [watchedBody].
type watchedTransport struct{ sdk.Transport }

func (t watchedTransport) Connect(ctx context.Context) (sdk.Connection, error) {
	conn, err := t.Transport.Connect(ctx)
	if err != nil {
		return nil, err
	}
	return &watchedConnection{Connection: conn}, nil
}

type watchedConnection struct {
	sdk.Connection
	// pending maps a request's [jsonrpc.ID] to its exchange, until the request's context ends.
	pending sync.Map
}

func (c *watchedConnection) Write(ctx context.Context, msg jsonrpc.Message) error {
	request, _ := msg.(*jsonrpc.Request)
	if ex := exchangeIn(ctx); ex != nil && request != nil && request.IsCall() {
		c.pending.Store(request.ID, ex)
		context.AfterFunc(ctx, func() { c.pending.Delete(request.ID) })
	}
	return c.Connection.Write(ctx, msg)
}

func (c *watchedConnection) Read(ctx context.Context) (jsonrpc.Message, error) {
	msg, err := c.Connection.Read(ctx)
	switch msg := msg.(type) {
	case *jsonrpc.Response:
		if ex, ok := c.pending.LoadAndDelete(msg.ID); ok {
			ex.(*exchange).answer(msg)
		}
	case *jsonrpc.Request:
		if ex, ok := c.pending.Load(cancelledBy(msg)); ok { // That is how a server ends a listen stream on stdio.
			ex.(*exchange).end()
		}
	}
	return msg, err
}

// cancelledBy returns the request that a notification cancels, or the zero ID.
func cancelledBy(notification *jsonrpc.Request) jsonrpc.ID {
	if notification.Method != "notifications/cancelled" {
		return jsonrpc.ID{}
	}
	var params sdk.CancelledParams
	_ = json.Unmarshal(notification.Params, &params) // A malformed one cancels nothing.
	id, _ := jsonrpc.MakeID(params.RequestID)
	return id
}
