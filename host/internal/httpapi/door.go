package httpapi

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"time"

	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/internal/text"
)

// Door is another protocol that the API serves, with the same callers, roles and origins as its own
// routes. The doors are beneath host/internal/doors, and this file is all that they use of this package.
type Door struct {
	Routes []DoorRoute
	// WriteError answers with an error in the protocol's shape. The headers that belong to the status are set.
	WriteError func(w http.ResponseWriter, r *http.Request, status int, message string)
}

// DoorRoute is one of a door's routes. It is not in openapi.yaml, and its query is not checked.
type DoorRoute struct {
	// Pattern is a method and a path. The caller must reach the {run} or the {agent} in it.
	Pattern string
	// Needs is what the caller must be allowed, unless the route is Public and so has no caller.
	Needs  auth.Permission
	Public bool
	// Handle answers, or returns an error before it has written anything. It has no deadline. The
	// request's context ends when the client leaves, its credentials stop working, or the API stops.
	Handle func(http.ResponseWriter, *http.Request) error
}

// ErrStopping is why the requests of doors end when the API stops.
var ErrStopping error = refuse(http.StatusServiceUnavailable, "the runtime is stopping, and its runs go on; send the request again")

type apiKey struct{}

func (a *API) doorRoutes() (routes []route) {
	for _, door := range a.opts.Doors {
		for _, given := range door.Routes {
			rt := route{pattern: given.Pattern, handle: a.untilStopped(given.Handle), needs: given.Needs, streams: true, door: &door}
			if given.Public {
				rt.exposure = public
			}
			routes = append(routes, rt)
		}
	}
	return routes
}

// untilStopped lets a handler wait as long as a run takes, but not hold up the server's shutdown.
func (a *API) untilStopped(handle handler) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		ctx, cancel := context.WithCancelCause(context.WithValue(r.Context(), apiKey{}, a))
		defer cancel(nil)
		defer context.AfterFunc(a.streaming, func() { cancel(ErrStopping) })()
		_ = http.NewResponseController(w).SetWriteDeadline(time.Time{}) // A Go program's middleware may hide deadlines.
		err := handle(w, r.WithContext(ctx))
		if err != nil && ctx.Err() != nil {
			return context.Cause(ctx)
		}
		return err
	}
}

// ClientOf returns Keel as the caller has it, given the context of a request to a route that is not public.
func ClientOf(ctx context.Context) *auth.Client { return ctx.Value(clientKey{}).(*auth.Client) }

// Refuse returns an error that is answered with a status, and whose text is fit for any caller.
func Refuse(status int, format string, args ...any) error { return refuse(status, format, args...) }

// Explain returns the status of an error, and what its caller may be told. It is for an error that a
// door reports itself, as in a stream. The context is that of a request to a route that is not public.
func Explain(ctx context.Context, err error) (status int, message string) {
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	status = statusOf(err)
	if isWorded(err) || status < http.StatusInternalServerError {
		return status, err.Error()
	}
	if ctx.Err() == nil {
		ctx.Value(apiKey{}).(*API).opts.Logger.Warn("a request to a door failed", "error", err)
	}
	if ClientOf(ctx).May(auth.Administer) {
		return status, err.Error()
	}
	return status, hiddenFailure
}

// ReadJSON reads a body within the API's limit. It ignores unknown fields, since protocols gain them.
func ReadJSON[T any](w http.ResponseWriter, r *http.Request, into *T) error {
	body, err := readBody(w, r)
	if err == nil {
		body, err = asJSON(body)
	}
	if err != nil {
		return err
	}
	err = json.Unmarshal(body, into)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		if wrong.Field == "" {
			return invalid("the body must be a JSON object")
		}
		return invalid("%s cannot be a JSON %s", text.Line(wrong.Field, 80), text.Line(wrong.Value, 40))
	}
	if err != nil {
		return invalid("%s", text.Line(err.Error(), 300))
	}
	return nil
}

// WriteJSON answers with a value. It fails only if the value cannot be encoded.
func WriteJSON[T any](w http.ResponseWriter, status int, value T) error {
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(stallLimit))
	return writeJSON(w, status, value)
}

// IdempotencyKey returns the request's Idempotency-Key, or "". It fails if that cannot be a prompt's id.
func IdempotencyKey(r *http.Request) (string, error) { return idempotencyKey(r) }

// Stream is a door's server-sent events, with keep-alives. It outlasts its request's context,
// so that a door can say why it ends. Once a write has failed, it sends nothing more.
type Stream struct{ stream *stream }

// OpenStream sends the headers of a stream. The handler must close it before it returns.
func OpenStream(w http.ResponseWriter, r *http.Request) Stream {
	s := &stream{api: r.Context().Value(apiKey{}).(*API), w: w, control: http.NewResponseController(w), detach: func() bool { return true }}
	s.ctx, s.end = context.WithCancel(context.WithoutCancel(r.Context()))
	s.open()
	return Stream{s}
}

// Send sends a value as JSON, under the name of an event unless that is "".
func (s Stream) Send(event string, value any) {
	data, err := json.Marshal(value)
	if err != nil {
		_ = s.stream.failed(err)
		return
	}
	head := "data: "
	if event != "" {
		head = "event: " + event + "\n" + head
	}
	s.stream.share.tryAcquire(len(data))
	defer s.stream.share.release()
	s.stream.write([]byte(head), data, []byte("\n\n"))
}

// SendText sends one line that is not JSON, such as "[DONE]".
func (s Stream) SendText(line string) { s.stream.write([]byte("data: " + line + "\n\n")) }

// Close stops the keep-alives.
func (s Stream) Close() { s.stream.close() }
