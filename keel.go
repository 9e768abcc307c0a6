// Package keel is the client of Keel, a durable agent runtime on NATS JetStream:
// it sends prompts, and follows, replays, lists and cancels runs.
//
// It needs only a NATS connection. To run agents in a Go program, see the
// package [github.com/keel-agents/keel/host].
package keel

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"iter"
	"unicode/utf8"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// DefaultAgent is the agent of a runtime that has no config.
const DefaultAgent = events.DefaultAgent

// Version is the version of Keel.
const Version = "0.1.0"

var (
	// ErrUnknownRun means that a run is neither stored nor queued.
	ErrUnknownRun = bus.ErrUnknownRun
	// ErrEnded means that a run ended before it could be cancelled.
	ErrEnded = bus.ErrEnded
	// ErrNotWaiting means that a call is not, or no longer, waiting for approval.
	ErrNotWaiting = bus.ErrNotWaiting
	// ErrNoRuntime means that a request needs a runtime, and none is connected.
	ErrNoRuntime = bus.ErrNoRuntime
	// ErrFull means that the store takes no new prompts until space is freed.
	ErrFull = bus.ErrFull
	// ErrNoStreams means that no runtime has ever started on this NATS account.
	ErrNoStreams = bus.ErrNoStreams
)

// Prompt asks an agent for one run.
type Prompt = events.Prompt

// Client talks to Keel through NATS. It is safe for concurrent use.
type Client struct {
	bus *bus.Bus
}

// New returns a client on a connection, which stays the caller's to close.
func New(nc *nats.Conn) (*Client, error) {
	b, err := bus.New(nc)
	if err != nil {
		return nil, err
	}
	return &Client{bus: b}, nil
}

// Prompt stores a prompt for an agent, and returns the run that it will start.
// From then on the run will end, whatever is killed; no runtime need be up yet.
// A prompt that cannot run, such as an empty one, ends as a run with an error.
func (c *Client) Prompt(ctx context.Context, agent string, p Prompt) (events.Ref, error) {
	agent, p.ID = cmp.Or(agent, DefaultAgent), cmp.Or(p.ID, rand.Text())
	err := errors.Join(bus.CheckAgent(agent), naming.Check("prompt's id", p.ID), naming.Check("session's name", p.Session))
	if err != nil {
		return events.Ref{}, err
	}
	if !utf8.ValidString(p.Text) {
		return events.Ref{}, errors.New("the prompt is not UTF-8 text; send a file as an attachment")
	}
	return c.bus.Inbox.Submit(ctx, agent, p)
}

// Stream sends a prompt when it is ranged over, and yields its run's events as
// [Client.Follow] does. Once the prompt is stored, the event beside an error names
// the run. Leaving the loop does not cancel the run, and ranging again starts no other.
func (c *Client) Stream(ctx context.Context, agent string, p Prompt) iter.Seq2[events.Event, error] {
	p.ID = cmp.Or(p.ID, rand.Text())
	return func(yield func(events.Event, error) bool) {
		ref, err := c.Prompt(ctx, agent, p)
		if err != nil {
			yield(events.Event{}, err)
			return
		}
		for e, err := range c.Follow(ctx, ref.Run) {
			if e.Ref = ref; !yield(e, err) {
				return
			}
		}
	}
}

// Ask sends a prompt, and waits for its run to end. The error is about reaching Keel:
// how the run went is in the answer's Status and Error. Once the prompt is stored, the
// answer beside an error names the run, which goes on.
func (c *Client) Ask(ctx context.Context, agent string, p Prompt) (events.Answer, error) {
	ref, err := c.Prompt(ctx, agent, p)
	if err != nil {
		return events.Answer{}, err
	}
	ended, err := c.bus.Runs.AwaitEnd(ctx, ref)
	return events.Answer{Run: ref.Run, Session: ref.Session, RunEnded: ended}, err
}

// Follow yields a run's events from its start, and ends after run.ended or an
// error. It misses and repeats none, through restarts of the server too.
func (c *Client) Follow(ctx context.Context, run string) iter.Seq2[events.Event, error] {
	return c.bus.Runs.Follow(ctx, run)
}

// Replay yields what is stored of a run so far, which is nothing if it is queued.
func (c *Client) Replay(ctx context.Context, run string) iter.Seq2[events.Event, error] {
	return c.bus.Runs.Replay(ctx, run)
}

// Watch yields the events of all runs from now on, until ctx ends.
func (c *Client) Watch(ctx context.Context) iter.Seq2[events.Event, error] {
	return c.bus.Runs.Watch(ctx)
}

// Cancel stops a run, or ends it unrun if it is still queued. It returns once
// the request is stored.
func (c *Client) Cancel(ctx context.Context, run string, why events.CancelRequested) error {
	return c.control(ctx, bus.Control{Run: run, Verb: bus.Cancel, By: why.By, Reason: why.Reason})
}

// ModelCall is one direct call to a model.
type ModelCall struct {
	Text string `json:"text"`
	// Model is a model that the config names, or "provider/id". By default it is
	// the default agent's.
	Model  string `json:"model,omitempty"`
	System string `json:"system,omitempty"`
}

// Generate has a runtime call a model once, with its keys and settings. There is
// no run: nothing is stored or retried, so give ctx a deadline.
func (c *Client) Generate(ctx context.Context, call ModelCall) (response events.LLMResponse, err error) {
	body, err := json.Marshal(call)
	if err == nil {
		body, err = c.bus.Request(ctx, bus.ModelCallSubject, body)
	}
	if err == nil {
		err = json.Unmarshal(body, &response)
	}
	return response, err
}
