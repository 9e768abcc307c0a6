// Package service makes a tool of any NATS request/reply service.
package service

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/tools"
)

const (
	defaultTimeout = 30 * time.Second
	noParameters   = `{"type":"object","properties":{}}`
)

var literalSubject = regexp.MustCompile(`^[^\s.*>]+(\.[^\s.*>]+)*$`)

// Config describes a service. The tags are its keys in keel.yaml.
type Config struct {
	Name        string `yaml:"-"`
	Subject     string `yaml:"subject"`
	Description string `yaml:"description"`
	// Parameters is a JSON Schema. Without one the tool takes no arguments.
	Parameters json.RawMessage `yaml:"parameters"`
	Idempotent bool            `yaml:"idempotent"`
	// Timeout is 30 s by default.
	Timeout time.Duration `yaml:"timeout"`
}

// New returns the tool that sends its arguments to a subject, and takes the reply
// as its result. NATS micro's error headers make the result an error.
func New(nc *nats.Conn, config Config) (tools.Tool, error) {
	if !literalSubject.MatchString(config.Subject) {
		return nil, fmt.Errorf("the tool %s needs a subject without wildcards or spaces, such as shop.orders.get", config.Name)
	}
	if config.Parameters == nil {
		config.Parameters = json.RawMessage(noParameters)
	}
	return &tool{nc: nc, config: config}, nil
}

type tool struct {
	nc     *nats.Conn
	config Config
}

func (t *tool) Spec() events.ToolSpec {
	c := t.config
	return events.ToolSpec{
		Name: c.Name, Description: c.Description, Parameters: c.Parameters,
		Idempotent: c.Idempotent, Timeout: cmp.Or(c.Timeout, defaultTimeout),
	}
}

func (t *tool) Call(ctx context.Context, call tools.Call) (tools.Result, error) {
	request := &nats.Msg{Subject: t.config.Subject, Data: call.Arguments, Header: nats.Header{
		"Content-Type":    {"application/json"},
		"Keel-Run":        {call.Run},
		"Keel-Session":    {bus.Escape(call.Session)},
		"Idempotency-Key": {call.IdempotencyKey()},
	}}
	for pause := 25 * time.Millisecond; ; pause = min(2*pause, 500*time.Millisecond) {
		reply, err := t.nc.RequestMsgWithContext(ctx, request)
		if err == nil {
			return result(reply)
		}
		if !errors.Is(err, nats.ErrNoResponders) {
			return tools.Result{}, fmt.Errorf("no reply from %s: %w", request.Subject, err)
		}
		// No responders means that nobody got the request, so any tool may try again.
		if bus.Pause(ctx, pause) != nil {
			return tools.Result{}, fmt.Errorf("%w: nobody is listening on %s", tools.ErrNotBegun, request.Subject)
		}
	}
}

func result(reply *nats.Msg) (tools.Result, error) {
	code, description := reply.Header.Get(micro.ErrorCodeHeader), reply.Header.Get(micro.ErrorHeader)
	if code == "" && description == "" {
		return tools.Result{Output: string(reply.Data)}, nil
	}
	return tools.Result{}, errors.New(strings.TrimSpace(code + " " + description + "\n" + string(reply.Data)))
}
