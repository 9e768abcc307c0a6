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
	// ErrBadControl means that a control request makes no sense.
	ErrBadControl = errors.New("bad request")
)

// controlCodes carries those errors across NATS, in micro's error header.
var controlCodes = map[string]error{"400": ErrBadControl, "404": ErrUnknownRun, "409": ErrEnded}

// Control is a request on keel.control.<agent>.<run>.<verb>.
type Control struct {
	Agent  string `json:"-"`
	Run    string `json:"-"`
	Verb   string `json:"-"`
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
	_, err = b.Request(ctx, controlPrefix+Escape(c.Agent)+"."+Escape(c.Run)+"."+c.Verb, body)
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
	code, message := reply.Header.Get(micro.ErrorCodeHeader), reply.Header.Get(micro.ErrorHeader)
	if known := controlCodes[code]; known != nil && message == known.Error() {
		return nil, known
	}
	if code != "" {
		return nil, errors.New(message)
	}
	return reply.Data, nil
}

// ServeControl answers control requests with what handle returns. As with asks,
// every worker hears each one, so handle must be idempotent.
func (b *Bus) ServeControl(handle func(Control) error) (*nats.Subscription, error) {
	return b.nc.Subscribe(controlPrefix+"*.*.*", func(msg *nats.Msg) {
		tokens := strings.Split(strings.TrimPrefix(msg.Subject, controlPrefix), ".")
		c := Control{Agent: unescape(tokens[0]), Run: tokens[1], Verb: tokens[2]}
		err := c.readBody(msg.Data)
		if err == nil {
			err = handle(c)
		}
		_ = msg.RespondMsg(controlMsg(c.Run, err)) // A plain publish wants no answer.
	})
}

// readBody takes a JSON object, or plain text as the reason.
func (c *Control) readBody(data []byte) error {
	body, err := text.Decode(data)
	if body = strings.TrimSpace(body); err == nil && !strings.HasPrefix(body, "{") {
		c.Reason = body
	} else if err != nil || json.Unmarshal([]byte(body), c) != nil {
		return fmt.Errorf(`%w: the body must be empty, or {"by": "…", "reason": "…"}`, ErrBadControl)
	}
	return nil
}

func controlMsg(run string, err error) *nats.Msg {
	msg, reply := &nats.Msg{Header: nats.Header{}}, controlReply{Run: run, OK: err == nil}
	if err != nil {
		reply.Error = err.Error()
		msg.Header.Set(micro.ErrorHeader, text.Line(reply.Error, 200))
		msg.Header.Set(micro.ErrorCodeHeader, "500")
		for code, known := range controlCodes {
			if errors.Is(err, known) {
				msg.Header.Set(micro.ErrorCodeHeader, code)
			}
		}
	}
	msg.Data, _ = json.Marshal(reply) // Strings and a bool always encode.
	return msg
}
