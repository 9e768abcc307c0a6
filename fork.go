package keel

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// ErrCannotTakeUp means that a run cannot be forked or retried as asked. The wrapping error says why.
var ErrCannotTakeUp = loop.ErrCannotTakeUp

// Fork says at which step a fork branches from its run, and how it differs. Only At is required.
type Fork struct {
	// At is the first step to take again, from 1.
	At int `json:"at"`
	// Model is a model that the config names, or any "provider/id".
	Model string `json:"model,omitempty"`
	// System replaces the agent's system prompt for this run.
	System *string `json:"system,omitempty"`
	// Results replaces the output of calls before that step. A key is a call's id,
	// or the name of a tool that was called once.
	Results map[string]string `json:"results,omitempty"`
	// Session names the new session. By default it gets a name of its own.
	Session string `json:"session,omitempty"`
	// Live lets calls that are not idempotent run as in any other run, though the original may have made them.
	Live bool `json:"live,omitempty"`
	// Recorded answers each call that the original made, with the same arguments, from its log. The
	// tool does not run, and the call needs no approval. Any other call goes as in every fork.
	Recorded bool `json:"recorded,omitempty"`
	// ID makes the fork safe to ask for again: the same run, session and id give the same fork.
	ID string `json:"id,omitempty"`
}

// Fork starts a new run, in a new session, that branches from a run at the step f.At. It keeps the
// session's earlier turns and the run's earlier steps, none of which runs again. The original is untouched.
// A fork, like a retry, has the original's caller and labels, whoever asks for it.
//
// The new steps use the current config. Unless f.Live is set, each of their calls that is not
// idempotent waits for approval. If Fork is interrupted, call it again.
//
// It returns [ErrUnknownRun], [ErrCannotTakeUp] if the run has no such step or call, or
// [ErrSessionExists] if f.Session is in use.
func (c *Client) Fork(ctx context.Context, run string, f Fork) (events.Ref, error) {
	log, err := c.log(ctx, run)
	if err != nil {
		return events.Ref{}, err
	}
	order, err := loop.PlanFork(log, f.At, f.Results)
	if err != nil {
		return events.Ref{}, err
	}
	if err := cmp.Or(log[0].CheckSession(f.Session), naming.Check("fork's id", f.ID)); err != nil {
		return events.Ref{}, err
	}
	order.Origin.Model, order.Origin.System = cmp.Or(f.Model, order.Origin.Model), cmp.Or(f.System, order.Origin.System)
	order.Origin.Key, order.Lineage = f.ID, &events.Lineage{ForkOf: run, Live: f.Live, Recorded: f.Recorded}
	id := f.promptID(run)
	ref := log[0].RefOf(log[0].Agent, f.Session, id)
	turns, err := c.store().Turns(ctx, log[0].Ref, order.After)
	if err != nil {
		return events.Ref{}, err
	}
	err = c.createForkSession(ctx, ref, turns)
	if errors.Is(err, bus.ErrConflict) {
		err = c.createForkSession(ctx, ref, turns) // The same request may have stored the same turns just then.
	}
	switch {
	case errors.Is(err, bus.ErrConflict):
		return c.repeatedFork(ctx, ref, *order.Origin)
	case err != nil:
		return events.Ref{}, err
	default:
		return c.submitOrder(ctx, ref, id, order)
	}
}

// HasFork reports whether [Client.Fork] has already made the fork that f asks for. It is false if f has no ID.
func (c *Client) HasFork(ctx context.Context, run string, f Fork) (bool, error) {
	original, err := c.bus.Runs.Locate(ctx, run)
	if err != nil || f.ID == "" {
		return false, err
	}
	_, err = c.bus.Runs.Locate(ctx, original.RefOf(original.Agent, f.Session, f.promptID(run)).Run)
	if errors.Is(err, ErrUnknownRun) {
		return false, nil
	}
	return err == nil, err
}

// promptID is the same for calls that must not make two forks, however they race.
func (f Fork) promptID(run string) string {
	key := naming.Digest(f.Session)
	if f.Session == "" {
		key = naming.Digest(run, cmp.Or(f.ID, rand.Text()))
	}
	return loop.OriginPromptID(events.OriginFork, key)
}

// createForkSession gives turns to a session that has had no prompt, or returns [bus.ErrConflict].
// One that has these very turns was left by a fork that was cut short, and will do.
func (c *Client) createForkSession(ctx context.Context, ref events.Ref, turns []kv.Turn) error {
	// The inbox first, since a prompt leaves it only once the head has taken it.
	if _, err := c.bus.Inbox.Next(ctx, ref); !errors.Is(err, bus.ErrNotFound) {
		return cmp.Or(err, bus.ErrConflict)
	}
	last := ""
	if len(turns) > 0 {
		last = turns[len(turns)-1].ID
	}
	head, err := c.store().Head(ctx, ref)
	switch {
	case err != nil, head.Run != "":
		return cmp.Or(err, bus.ErrConflict)
	case head.Exists() && head.Last == last:
		return nil
	default:
		return c.store().CreateSession(ctx, ref, turns)
	}
}

// repeatedFork returns the fork in a session that is in use, if the same request made it.
func (c *Client) repeatedFork(ctx context.Context, ref events.Ref, wanted events.Origin) (events.Ref, error) {
	started, err := c.startOf(ctx, ref)
	if err != nil {
		return events.Ref{}, err
	}
	if made := started.Origin; made != nil && wanted.Key != "" && made.Key == wanted.Key && made.Run == wanted.Run {
		return ref, nil
	}
	return events.Ref{}, fmt.Errorf("%w: %q; a fork needs a new one", ErrSessionExists, text.Line(ref.Session, 80))
}

// startOf returns how a fork starts, whether it is queued or has begun. It is empty if there is no such fork.
func (c *Client) startOf(ctx context.Context, ref events.Ref) (events.RunStarted, error) {
	// The order first, since it is removed only once the log has run.started.
	order, err := c.store().PendingStart(ctx, ref)
	if !errors.Is(err, bus.ErrNotFound) {
		return order, err
	}
	for rec, err := range c.bus.Runs.Log(ctx, ref.Run, bus.Record{}) {
		started, _ := rec.Event.Data.(events.RunStarted)
		return started, err
	}
	return events.RunStarted{}, nil
}

func (c *Client) submitOrder(ctx context.Context, ref events.Ref, id string, order events.RunStarted) (events.Ref, error) {
	if err := c.store().SavePendingStart(ctx, ref, order); err != nil {
		return events.Ref{}, err
	}
	// The text is only for listing it while it is queued.
	label := fmt.Sprintf("%s of %s: %s", order.Origin.Kind, order.Origin.Run, text.Line(order.Input, 200))
	p := Prompt{ID: id, Session: ref.Session, Text: label}
	p.Caller, p.Labels = order.Caller, order.Labels
	return c.bus.Inbox.Submit(ctx, ref.Agent, p)
}

// log returns a run's logged events, which are none if it is queued.
func (c *Client) log(ctx context.Context, run string) ([]events.Event, error) {
	var log []events.Event
	for rec, err := range c.bus.Runs.Log(ctx, run, bus.Record{}) {
		if err != nil {
			return nil, err
		}
		log = append(log, rec.Event)
	}
	if log != nil {
		return log, nil
	}
	_, err := c.bus.Runs.Locate(ctx, run)
	return nil, err
}

// Retry continues a run that did not complete. A new run in the same session goes on from
// the last stored step, under the current config, and repeats no stored tool call.
//
// A run has only one retry. If that has failed too, Retry continues from it; otherwise it returns
// the existing one, so Retry is safe to call again.
//
// It returns [ErrUnknownRun], or [ErrCannotTakeUp] if the run completed, has not ended, or is a sub-agent's.
func (c *Client) Retry(ctx context.Context, run string) (events.Ref, error) {
	return c.RetryWithID(ctx, run, "")
}

// RetryWithID is [Client.Retry] for a request that may come again after a lost reply.
// For a day, the same run and id give the same retry, even if that has failed meanwhile.
func (c *Client) RetryWithID(ctx context.Context, run, id string) (events.Ref, error) {
	if err := naming.Check("retry's id", id); err != nil {
		return events.Ref{}, err
	}
	ref, order, err := c.planRetry(ctx, run)
	if err != nil {
		return ref, err
	}
	if id != "" {
		first, err := c.store().SetOnce(ctx, retryRequest(run, id), ref.Run)
		if err != nil {
			return events.Ref{}, err
		}
		if first != ref.Run {
			return events.Ref{Agent: ref.Agent, Session: ref.Session, Run: first, Owner: ref.Owner}, nil
		}
	}
	if order.Origin == nil {
		return ref, nil
	}
	return c.submitOrder(ctx, ref, loop.OriginPromptID(events.OriginRetry, order.Origin.Run), order)
}

func retryRequest(run, id string) string { return naming.Digest("retry", run, id) }

// HasRetry reports whether [Client.RetryWithID] would return a retry that was asked for earlier. Its errors are those of Retry.
func (c *Client) HasRetry(ctx context.Context, run, id string) (bool, error) {
	_, order, err := c.planRetry(ctx, run)
	if err != nil || order.Origin == nil {
		return err == nil, err
	}
	return c.store().IsSet(ctx, retryRequest(run, id))
}

// CanRetry reports whether [Client.Retry] would start a run that continues from this very one.
// It is false, with no error, for a run that has been retried. Its errors are those of Retry.
func (c *Client) CanRetry(ctx context.Context, run string) (bool, error) {
	_, order, err := c.planRetry(ctx, run)
	return err == nil && order.Origin != nil && order.Origin.Run == run, err
}

// planRetry returns no order if there is a retry that has not failed.
func (c *Client) planRetry(ctx context.Context, run string) (ref events.Ref, order events.RunStarted, err error) {
	log, err := c.log(ctx, run)
	if err == nil {
		order, err = loop.PlanRetry(log)
	}
	if err != nil {
		return ref, order, err
	}
	ref = loop.RetryOf(log[0].Ref)
	next, err := c.Run(ctx, ref.Run)
	switch {
	case errors.Is(err, ErrUnknownRun):
		return ref, order, nil
	case err != nil, next.Ended.IsZero(), next.Status == events.StatusCompleted:
		return ref, events.RunStarted{}, err
	default:
		return c.planRetry(ctx, ref.Run)
	}
}

// ErrNoStep means that a run has not taken a step, or sent no request in it.
var ErrNoStep = loop.ErrNoStep

// Recording is a run's events with all that is needed to check them without a server: its
// run.started holds the session's earlier messages, and its first step.start the agent's definition.
type Recording []events.Event

// Record returns what is stored of a run so far, which is nothing if it is queued.
// It returns [ErrUnknownRun] if there is no such run.
func (c *Client) Record(ctx context.Context, run string) (Recording, error) {
	var r Recording
	recorder := c.store().NewRecorder()
	for e, err := range c.Replay(ctx, run) {
		if err == nil {
			e, err = recorder.Complete(ctx, e)
		}
		if err != nil {
			return nil, err
		}
		r = append(r, e)
	}
	return r, nil
}

// ReadRecording reads what [Recording.WriteTo] or kctl replay --json wrote.
func ReadRecording(from io.Reader) (Recording, error) {
	data, err := io.ReadAll(from)
	if err != nil {
		return nil, err
	}
	decoded, err := text.Decode(data)
	if err != nil {
		return nil, fmt.Errorf("it %w", err)
	}
	// kctl escapes control characters, but a request's hash is of a call's arguments as
	// the model spelled them. Only the hash can tell whose escapes they are.
	if unescaped := text.UnescapeControls(decoded); unescaped != decoded {
		r, err := parseRecording(unescaped)
		if err == nil && r.Verify() == nil {
			return r, nil
		}
	}
	return parseRecording(decoded)
}

func parseRecording(lines string) (Recording, error) {
	var r Recording
	dec := json.NewDecoder(strings.NewReader(lines))
	for {
		var line json.RawMessage
		var e events.Event
		err := dec.Decode(&line)
		if errors.Is(err, io.EOF) && r != nil {
			return r, nil
		}
		if err == nil {
			line, _ = text.JSON(line) // It may have been laid out for reading.
			err = e.UnmarshalJSON(line)
		}
		if err != nil {
			return nil, fmt.Errorf("it is not a run as kctl replay --json saves one: event %d: %w", len(r)+1, err)
		}
		r = append(r, e)
	}
}

// WriteTo writes one CloudEvent a line.
func (r Recording) WriteTo(w io.Writer) (int64, error) {
	var lines bytes.Buffer
	for _, e := range r {
		line, err := e.MarshalJSON()
		if err != nil {
			return 0, err
		}
		lines.Write(append(line, '\n'))
	}
	return lines.WriteTo(w)
}

// Verify replays the run through the agent loop, with no I/O. It returns nil if every decision and
// model request follows from the events before it, and otherwise an error that names the first that does not.
func (r Recording) Verify() error { return loop.Verify(r) }

// Request is what a model was sent, before middleware and its provider's wire format.
type Request struct {
	// Model is "provider/id".
	Model           string           `json:"model"`
	Temperature     *float64         `json:"temperature,omitempty"`
	MaxOutputTokens int              `json:"max_output_tokens,omitempty"`
	Options         json.RawMessage  `json:"options,omitempty"`
	System          []string         `json:"system"`
	Tools           []RequestTool    `json:"tools"`
	OutputSchema    json.RawMessage  `json:"output_schema,omitempty"`
	Messages        []events.Message `json:"messages"`
}

// RequestTool is a tool as a model sees it.
type RequestTool struct {
	Name        string          `json:"name"`
	Description string          `json:"description"`
	Parameters  json.RawMessage `json:"parameters"`
}

// Request returns the last request of a step, or [ErrNoStep].
func (r Recording) Request(step int) (Request, error) {
	model, sent, err := loop.Request(r, step)
	if err != nil {
		return Request{}, err
	}
	req := Request{
		Model: model.Name(), Temperature: model.Temperature, MaxOutputTokens: model.MaxOutputTokens, Options: model.Options,
		System: append([]string{}, sent.System...), Tools: []RequestTool{}, OutputSchema: sent.OutputSchema, Messages: sent.Messages,
	}
	for _, tool := range sent.Tools {
		req.Tools = append(req.Tools, RequestTool{Name: tool.Name, Description: tool.Description, Parameters: tool.Parameters})
	}
	return req, nil
}
