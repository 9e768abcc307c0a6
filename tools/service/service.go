// Package service makes a tool of any NATS request/reply service. Begin with [New].
package service

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/tools"
)

var literalSubject = regexp.MustCompile(`^[^\s.*>]+(\.[^\s.*>]+)*$`)

// New returns a tool that sends its arguments to a subject as JSON, and takes the reply as its result. A
// reply with NATS micro's error headers is an error. While nobody listens, a call retries until the spec's
// timeout, and then fails with [tools.ErrNotBegun].
//
// New fails if the subject has a wildcard or a space.
func New(spec events.ToolSpec, nc *nats.Conn, subject string) (tools.Tool, error) {
	if !literalSubject.MatchString(subject) {
		return nil, fmt.Errorf("the tool %s needs a subject without wildcards or spaces, such as shop.orders.get", spec.Name)
	}
	spec.Subject = subject
	return &tool{spec: spec, nc: nc}, nil
}

type tool struct {
	spec events.ToolSpec
	nc   *nats.Conn
}

func (t *tool) Spec() events.ToolSpec { return t.spec }

func (t *tool) Call(ctx context.Context, call tools.Call) (tools.Result, error) {
	request := &nats.Msg{Subject: t.spec.Subject, Data: call.Arguments, Header: nats.Header{
		"Content-Type":    {"application/json"},
		"Keel-Run":        {call.Run},
		"Keel-Session":    {naming.Escape(call.Session)},
		"Idempotency-Key": {call.IdempotencyKey()},
	}}
	if call.TraceParent != "" {
		request.Header.Set("traceparent", call.TraceParent)
	}
	bus.SetOwnerHeaders(request.Header, call.Owner)
	bus.SetResultHeaders(request.Header, call.ResultURL, call.ResultSubject)
	chain.Inject(ctx, request.Header)
	for pause := 25 * time.Millisecond; ; pause = min(2*pause, 500*time.Millisecond) {
		reply, err := t.send(ctx, request)
		if err == nil {
			return result(reply)
		}
		if !errors.Is(err, nats.ErrNoResponders) {
			return tools.Result{}, fmt.Errorf("no reply from %s: %w", request.Subject, err)
		}
		// No responders means that nobody got the request, so any tool may try again.
		if deadline, set := ctx.Deadline(); set && time.Until(deadline) < 2*pause {
			<-ctx.Done() // A try that the timeout cut short would make the outcome unknown.
		}
		_ = bus.Pause(ctx, pause) // It fails only if ctx has ended.
		if ctx.Err() != nil {
			return tools.Result{}, fmt.Errorf("%w: nobody is listening on %s", tools.ErrNotBegun, request.Subject)
		}
	}
}

// send makes one try. One that could not even be sent counts as having found no responder.
func (t *tool) send(ctx context.Context, request *nats.Msg) (*nats.Msg, error) {
	done, err := bus.DelayRestart(ctx, t.nc)
	if err != nil {
		return nil, nats.ErrNoResponders
	}
	defer done()
	return t.nc.RequestMsgWithContext(ctx, request)
}

func result(reply *nats.Msg) (tools.Result, error) {
	code, description := reply.Header.Get(micro.ErrorCodeHeader), reply.Header.Get(micro.ErrorHeader)
	if code == "" && description == "" {
		return tools.Result{Output: string(reply.Data)}, nil
	}
	return tools.Result{}, errors.New(strings.TrimSpace(code + " " + description + "\n" + string(reply.Data)))
}
