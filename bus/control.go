package bus

import (
	"context"
	"encoding/json"
	"errors"
	"strings"

	"github.com/nats-io/nats.go"
)

var (
	// ErrEnded means that a run ended before a request to control it.
	ErrEnded = errors.New("the run has already ended")
	// ErrNoRuntime means that NATS is up and no runtime is connected to it.
	ErrNoRuntime = errors.New("no runtime is connected to this NATS server")
	// ErrNotWaiting means that a call is not, or no longer, waiting for approval.
	ErrNotWaiting = errors.New("not waiting for approval")
	// ErrBadControl means that a request makes no sense.
	ErrBadControl = errors.New("bad request")
)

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
func (r Runs) Control(ctx context.Context, c Control) error {
	body, err := json.Marshal(c)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*requestTimeout)
	defer cancel()
	_, err = r.bus.Request(ctx, controlPrefix+Escape(c.Agent)+"."+Escape(c.Run)+"."+string(c.Verb), body)
	return err
}

// ServeControl answers control requests with what handle returns, each run's in
// order. As with asks, every worker hears each one, so handle must be idempotent.
func (r Runs) ServeControl(handle func(Control) error) ([]*nats.Subscription, error) {
	return r.bus.hear(controlPrefix+"*.*.*", func(msg *nats.Msg, id string) (string, func()) {
		tokens := strings.Split(strings.TrimPrefix(msg.Subject, controlPrefix), ".")
		agent, run, verb := Unescape(tokens[0]), tokens[1], Verb(tokens[2])
		answer := func() ([]byte, error) {
			c, err := ReadFields[Control](msg.Data, `{"call_id": "…", "by": "…", "reason": "…"}, each of which may be left out`)
			if err == nil {
				c.Agent, c.Run, c.Verb, c.ID = agent, run, verb, id
				err = handle(c)
			}
			reply := controlReply{Run: run, OK: err == nil}
			if err != nil {
				reply.Error = err.Error()
			}
			body, _ := json.Marshal(reply) // Strings and a bool always encode.
			return body, err
		}
		return run, func() { r.bus.handleRequest(msg, answer) }
	})
}
