package bus

import (
	"context"
	"encoding/json"
	"errors"
	"strings"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// Errors of a control request.
var (
	// ErrEnded means that the run ended before the request.
	ErrEnded = errors.New("the run has already ended")
	// ErrNotWaiting means that the call is not, or no longer, waiting for approval.
	ErrNotWaiting = errors.New("not waiting for approval")
)

// Verb is what a control request asks for.
type Verb string

// The verbs.
const (
	Cancel  Verb = "cancel"
	Approve Verb = "approve"
	Deny    Verb = "deny"
	Answer  Verb = "answer"
)

// Control is a request to cancel a run, or to approve, deny or answer one of its tool calls. It is
// sent on keel.control.<agent>.<run>.<verb>.
type Control struct {
	Agent string `json:"-"`
	Run   string `json:"-"`
	Verb  Verb   `json:"-"`
	// ID is set by [Runs.ServeControl], and is the same in every worker that receives the request.
	ID string `json:"-"`

	// Key, if the sender gives one, makes a later request to the run with the same key a copy of this one.
	Key string `json:"id,omitempty"`
	// CallID names the call to approve, deny or answer. It may be empty if only one is waiting.
	CallID string `json:"call_id,omitempty"`
	// Output is an answer, and Error says why there is none. A request to [Answer] has one of them.
	Output *Output `json:"output,omitempty"`
	Error  string  `json:"error,omitempty"`
	// Token, in place of CallID, is the one that a long job was given to post its result with.
	Token string `json:"token,omitempty"`
	// Arguments, in a request to [Approve], replaces the call's. It is a JSON object.
	Arguments json.RawMessage `json:"arguments,omitempty"`
	// By and Reason are optional, and are recorded in the log.
	By     string `json:"by,omitempty"`
	Reason string `json:"reason,omitempty"`
	// Caller is who asks, and is recorded too. It is also the default for By.
	Caller events.Caller `json:"caller,omitzero"`
}

// ControlID returns the ID of a run's request that has a Key, as the request's event records it.
func ControlID(run, key string) string { return naming.Digest("control", run, key) }

type controlReply struct {
	Run   string `json:"run"`
	OK    bool   `json:"ok"`
	Error string `json:"error,omitempty"`
}

// Control sends a request, and waits up to 10 seconds until a worker has stored its effect.
// It may return [ErrNoRuntime], [ErrUnknownRun], [ErrEnded], [ErrNotWaiting] or [ErrBadControl].
func (r *Runs) Control(ctx context.Context, c Control) error {
	body, err := text.JSON(c)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*requestTimeout)
	defer cancel()
	_, err = r.requests.Send(ctx, controlPrefix+naming.Escape(c.Agent)+"."+naming.Escape(c.Run)+"."+string(c.Verb), body)
	return err
}

// ServeControl answers control requests with what handle returns, each run's in order. Every
// worker receives each request, so handle must be idempotent. It returns [ErrElsewhere] to leave
// one to the others. End the subscriptions with [Requests.Drain].
func (r *Runs) ServeControl(handle func(Control) error) ([]*nats.Subscription, error) {
	return r.requests.serveOnAll(controlPrefix+"*.*.*", func(msg *nats.Msg, id string) (string, func()) {
		tokens := strings.Split(strings.TrimPrefix(msg.Subject, controlPrefix), ".")
		agent, run, verb := naming.Unescape(tokens[0]), tokens[1], Verb(tokens[2])
		answer := func() ([]byte, error) {
			c, err := ReadFields[Control](msg.Data, `{"call_id": "…", "by": "…", "reason": "…"}, each of which may be left out`)
			if err == nil {
				c.Agent, c.Run, c.Verb, c.ID = agent, run, verb, id
				if c.Key != "" {
					c.ID = ControlID(run, c.Key)
				}
				err = handle(c)
			}
			if errors.Is(err, ErrElsewhere) {
				return nil, r.leaveToOthers(msg)
			}
			reply := controlReply{Run: run, OK: err == nil}
			if err != nil {
				reply.Error = err.Error()
			}
			body, _ := json.Marshal(reply) // Strings and a bool always encode.
			return body, err
		}
		return run, func() { r.requests.handleRequest(msg, answer) }
	})
}

// leaveToOthers makes sure that the other workers hear a request. One with no reply subject came only to this one.
func (r *Runs) leaveToOthers(request *nats.Msg) error {
	if request.Reply != "" {
		return errLeftUnanswered
	}
	return r.requests.nc.PublishRequest(request.Subject, nats.NewInbox(), request.Data)
}
