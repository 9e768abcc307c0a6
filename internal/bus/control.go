package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"

	"github.com/keel-agents/keel/internal/text"
)

var (
	// ErrEnded means that a run ended before a request to control it.
	ErrEnded = errors.New("the run has already ended")
	// ErrNoRuntime means that NATS is up and no runtime is connected to it.
	ErrNoRuntime = errors.New("no runtime is connected to this NATS server")
	// ErrNotWaiting means that a call is not, or no longer, waiting for approval.
	ErrNotWaiting = errors.New("not waiting for approval")
	// ErrBadControl means that a control request makes no sense.
	ErrBadControl = errors.New("bad request")
)

// controlCodes carries those errors across NATS, in micro's error header.
var controlCodes = map[string]error{"400": ErrBadControl, "404": ErrUnknownRun, "409": ErrNotWaiting, "410": ErrEnded}

// remoteError is an error in a runtime's reply.
type remoteError struct{ code, message string }

func (e remoteError) Error() string { return e.message }
func (e remoteError) Unwrap() error { return controlCodes[e.code] }

// Verb is what a control request asks for.
type Verb string

// The verbs.
const (
	Cancel  Verb = "cancel"
	Approve Verb = "approve"
	Deny    Verb = "deny"
)

// Control is a request on keel.control.<agent>.<run>.<verb>.
type Control struct {
	Agent string `json:"-"`
	Run   string `json:"-"`
	Verb  Verb   `json:"-"`
	// ID is the same for every worker that hears the request.
	ID string `json:"-"`

	CallID string `json:"call_id,omitempty"`
	By     string `json:"by,omitempty"`
	Reason string `json:"reason,omitempty"`
}

type controlReply struct {
	Run   string `json:"run"`
	OK    bool   `json:"ok"`
	Error string `json:"error,omitempty"`
}

// Control sends a request, and returns once it is stored.
func (b *Bus) Control(ctx context.Context, c Control) error {
	body, err := json.Marshal(c)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*requestTimeout)
	defer cancel()
	_, err = b.Request(ctx, controlPrefix+Escape(c.Agent)+"."+Escape(c.Run)+"."+string(c.Verb), body)
	return err
}

// Request asks a runtime, and returns the body of its reply or the error in its headers.
func (b *Bus) Request(ctx context.Context, subject string, body []byte) ([]byte, error) {
	reply, err := b.nc.RequestWithContext(ctx, subject, body)
	if errors.Is(err, nats.ErrNoResponders) {
		return nil, ErrNoRuntime
	}
	if err != nil {
		return nil, fmt.Errorf("no answer from the runtime: %w", err)
	}
	if code := reply.Header.Get(micro.ErrorCodeHeader); code != "" {
		return nil, remoteError{code: code, message: reply.Header.Get(micro.ErrorHeader)}
	}
	return reply.Data, nil
}

// ServeControl answers control requests with what handle returns. As with asks,
// every worker hears each one, so handle must be idempotent.
func (b *Bus) ServeControl(handle func(Control) error) ([]*nats.Subscription, error) {
	return b.hear(controlPrefix+"*.*.*", func(msg *nats.Msg, id string) {
		tokens := strings.Split(strings.TrimPrefix(msg.Subject, controlPrefix), ".")
		c := Control{Agent: Unescape(tokens[0]), Run: tokens[1], Verb: Verb(tokens[2]), ID: id}
		err := c.readBody(msg.Data)
		if err == nil {
			err = handle(c)
		}
		reply := controlReply{Run: c.Run, OK: err == nil}
		if err != nil {
			reply.Error = err.Error()
		}
		body, _ := json.Marshal(reply) // Strings and a bool always encode.
		respond(msg, body, err)
	})
}

// readBody takes no other keys: an answer whose call_id is misspelled must not
// reach another call.
func (c *Control) readBody(data []byte) error {
	body, err := text.Decode(data)
	if err == nil && strings.TrimSpace(body) != "" {
		dec := json.NewDecoder(strings.NewReader(body))
		dec.DisallowUnknownFields()
		err = dec.Decode(c)
	}
	if err != nil {
		return fmt.Errorf(`%w: the body must be empty, or JSON with any of "call_id", "by" and "reason" as strings`, ErrBadControl)
	}
	return nil
}

// Serve answers requests whose subject ends in a name, one at a time.
func (b *Bus) Serve(subject string, handle func(name string, body []byte) ([]byte, error)) (*nats.Subscription, error) {
	return b.nc.Subscribe(subject, func(msg *nats.Msg) {
		body, err := handle(Unescape(msg.Subject[strings.LastIndex(msg.Subject, ".")+1:]), msg.Data)
		respond(msg, body, err)
	})
}

func respond(request *nats.Msg, body []byte, err error) {
	reply := &nats.Msg{Header: nats.Header{}, Data: body}
	if err != nil {
		reply.Header.Set(micro.ErrorHeader, text.Line(err.Error(), 1000))
		reply.Header.Set(micro.ErrorCodeHeader, "500")
		for code, known := range controlCodes {
			if errors.Is(err, known) {
				reply.Header.Set(micro.ErrorCodeHeader, code)
			}
		}
	}
	_ = request.RespondMsg(reply) // A plain publish wants no answer.
}
