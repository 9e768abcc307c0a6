// Package keel is the client of Keel, a durable agent runtime on NATS JetStream.
//
// Begin with [New]. It needs only a NATS connection, and links no server and no model vendor's
// SDK. To run the agents in your own program too, see [github.com/keel-agents/keel/host].
//
//	client, err := keel.New(nc)
//	if err != nil {
//		return err
//	}
//	answer, err := client.Ask(ctx, "support", keel.Prompt{Session: "order-7", Text: "Where is my parcel?"})
//
// # Prompts, runs and sessions
//
// A prompt to an agent starts one run, whose events are stored in a log. A session is a
// conversation: its runs go one at a time, and each adds a turn to its history.
//
//   - Send a prompt with [Client.Ask], [Client.Stream] or [Client.Prompt].
//   - Read runs with [Client.Follow], [Client.Run], [Client.Runs] and [Client.Record].
//   - Steer them with [Client.Approve], [Client.Deny] and [Client.Cancel].
//   - Continue an old run with [Client.Retry] or [Client.Fork].
//   - Manage sessions with [Client.Session], [Client.Snapshot] and [Client.DeleteSession].
//   - Total their runs, tokens and dollars with [Client.Usage].
//   - Give out keys to the HTTP API with [Client.AddKey].
//   - Publish an event for triggers with [Client.Emit].
//
// # Errors
//
// Test for this package's errors with [errors.Is], since they are usually wrapped. A method that uses
// the store may return [ErrNoStreams], and one that needs a running process [ErrNoRuntime]. A run
// that fails is not an error of the client: see its status. An iterator ends after it yields an error.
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
	"github.com/keel-agents/keel/kv"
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
	// ErrBadControl means that an answer or a correction is refused. Its call still waits.
	ErrBadControl = bus.ErrBadControl
	// ErrNoRuntime means that a request needs a runtime, and none is connected.
	ErrNoRuntime = bus.ErrNoRuntime
	// ErrFull means that the store takes no new prompts until space is freed.
	ErrFull = bus.ErrFull
	// ErrNoStreams means that no runtime has ever started on this NATS account.
	ErrNoStreams = bus.ErrNoStreams
)

// Prompt asks an agent for one run. See [events.Prompt] for its fields.
type Prompt = events.Prompt

// Client talks to Keel through NATS. It is safe for concurrent use.
type Client struct {
	bus    *bus.Bus
	caller events.Caller
}

// New returns a client on a connection, which stays the caller's to close.
func New(nc *nats.Conn) (*Client, error) {
	b, err := bus.New(nc)
	if err != nil {
		return nil, err
	}
	return &Client{bus: b}, nil
}

// For returns a client that acts for a caller, on the same connection. Its prompts, approvals and
// cancels are that caller's unless they name another, and a session's name means one of that
// caller's sessions. It is no access control: a run's id still reaches any run.
func (c *Client) For(caller events.Caller) *Client {
	scoped := *c
	scoped.caller = caller
	return &scoped
}

// store returns a new Store each time. One that lasted would cache turns, and go on
// returning them after another process had erased their session.
func (c *Client) store() *kv.Store { return kv.New(c.bus) }

// Prompt stores a prompt for an agent, and returns the run that it will start. From then on
// the run will end, whatever is killed; no runtime need be up yet.
//
// An empty agent means [DefaultAgent], an empty p.Session a new session, and an empty p.ID a
// random one. Sending the same ID to the same session again returns the same run, so set it to
// retry safely. A prompt that cannot run, such as an empty one, ends as a run with an error.
//
// It fails if a name or a label is invalid or the text is not UTF-8, and with [ErrFull] if the store is full.
func (c *Client) Prompt(ctx context.Context, agent string, p Prompt) (events.Ref, error) {
	agent = cmp.Or(agent, DefaultAgent)
	p, err := c.checkPrompt(agent, p)
	if err != nil {
		return events.Ref{}, err
	}
	return c.bus.Inbox.Submit(ctx, agent, p)
}

// checkPrompt returns a prompt with its defaults, or why it cannot be sent.
func (c *Client) checkPrompt(agent string, p Prompt) (Prompt, error) {
	p.ID, p.Caller = cmp.Or(p.ID, rand.Text()), cmp.Or(p.Caller, c.caller)
	err := errors.Join(bus.CheckAgent(agent), naming.Check("prompt's id", p.ID), p.Caller.Owner().CheckSession(p.Session), p.Caller.Check(), events.CheckLabels(p.Labels))
	if err == nil && !utf8.ValidString(p.Text) {
		err = errors.New("the prompt is not UTF-8 text; send a file as an attachment")
	}
	return p, err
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
			e.Ref = cmp.Or(e.Ref, ref)
			if !yield(e, err) {
				return
			}
		}
	}
}

// Ask sends a prompt, and waits for its run to end. The error is about reaching Keel:
// how the run went is in the answer's Status and Error. Once the prompt is stored, the
// answer beside an error names the run, which goes on.
func (c *Client) Ask(ctx context.Context, agent string, p Prompt) (events.Answer, error) {
	agent = cmp.Or(agent, DefaultAgent)
	p, err := c.checkPrompt(agent, p)
	if err != nil {
		return events.Answer{}, err
	}
	var stored events.Ref
	ended, err := c.bus.Runs.Ask(ctx, p.Ref(agent), func() error {
		ref, err := c.bus.Inbox.Submit(ctx, agent, p)
		if err == nil {
			stored = ref
		}
		return err
	})
	return events.Answer{Run: stored.Run, Session: stored.Session, RunEnded: ended}, err
}

// Follow yields a run's events from its start, waiting for those to come, and ends after
// run.ended or an error. It misses and repeats none, through restarts of the server too.
// It yields [ErrUnknownRun] if the run is neither stored nor queued.
//
// If the prompt joined another run, under when_busy: steer, its own run.started is followed by that
// run's events, from the run.steered that has the prompt.
func (c *Client) Follow(ctx context.Context, run string) iter.Seq2[events.Event, error] {
	return c.bus.Runs.FollowPrompt(ctx, run)
}

// Replay yields what is stored of a run so far, and does not wait for more. It yields
// nothing if the run is queued, and [ErrUnknownRun] if there is no such run.
func (c *Client) Replay(ctx context.Context, run string) iter.Seq2[events.Event, error] {
	return c.bus.Runs.Replay(ctx, run)
}

// Locate returns a run's agent, session and owner, or [ErrUnknownRun]. It is cheaper than [Client.Run].
func (c *Client) Locate(ctx context.Context, run string) (events.Ref, error) {
	return c.bus.Runs.Locate(ctx, run)
}

// Watch yields the events of all runs from now on, until ctx ends.
func (c *Client) Watch(ctx context.Context) iter.Seq2[events.Event, error] {
	return c.bus.Runs.Watch(ctx)
}

// Cancel stops a run, or ends it without starting if it is still queued. It returns once
// the request is stored, which may be before the run has ended.
//
// It returns [ErrUnknownRun], [ErrEnded] if the run has already ended, or [ErrNoRuntime].
func (c *Client) Cancel(ctx context.Context, run string, why events.CancelRequested) error {
	return c.control(ctx, bus.Control{Run: run, Verb: bus.Cancel, By: why.By, Reason: why.Reason, Caller: why.Caller})
}

// ModelCall is one direct call to a model.
type ModelCall struct {
	// Text is the user's message, and is required.
	Text string `json:"text"`
	// Model is a model that the config names, or "provider/id". By default it is
	// the default agent's.
	Model string `json:"model,omitempty"`
	// System is an optional system prompt.
	System string `json:"system,omitempty"`
}

// Generate has a runtime call a model once, with that runtime's keys and settings. There is no
// run: nothing is stored or retried, so give ctx a deadline. It returns the model's error if the
// call fails, and [ErrNoRuntime] if no process with the agents role is up.
func (c *Client) Generate(ctx context.Context, call ModelCall) (response events.LLMResponse, err error) {
	body, err := json.Marshal(call)
	if err == nil {
		body, err = c.bus.Requests.Send(ctx, bus.ModelCallSubject, body)
	}
	if err == nil {
		err = json.Unmarshal(body, &response)
	}
	return response, err
}
