package keel

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/cloudevents/sdk-go/v2/event"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// ErrUnknownTrigger means that no skill of that id has a trigger on events or on a schedule.
var ErrUnknownTrigger = errors.New("no such trigger")

// Trigger is the status of a skill's trigger, or of an agent's wait_on pattern.
type Trigger struct {
	// ID is the skill's, or wait_on: and the pattern.
	ID string `json:"id"`
	// Type is event, schedule or wait_on.
	Type    string `json:"type"`
	Subject string `json:"subject,omitempty"`
	Stream  string `json:"stream,omitempty"`
	Cron    string `json:"cron,omitempty"`
	Agent   string `json:"agent,omitempty"`
	Paused  bool   `json:"paused"`
	// Running means that some process has it now.
	Running bool `json:"running"`
	// Problem is why it cannot run, such as a stream that it cannot attach to.
	Problem string `json:"problem,omitempty"`
	// Lag is how many events it has yet to look at.
	Lag uint64 `json:"lag"`
	// Waiting is how many events wait in its Batches. NextBatch is when the first of those is due, unless more events come.
	Waiting   int       `json:"waiting,omitempty"`
	Batches   int       `json:"batches,omitempty"`
	NextBatch time.Time `json:"next_batch,omitzero"`
	// Fired counts the runs that it has started, so a batch counts once.
	Fired    uint64 `json:"fired"`
	Filtered uint64 `json:"filtered"`
	// Errors counts the events that it could not evaluate, and passed over.
	Errors      uint64    `json:"errors"`
	LastError   string    `json:"last_error,omitempty"`
	LastErrorAt time.Time `json:"last_error_at,omitzero"`
	NextTick    time.Time `json:"next_tick,omitzero"`
}

// Triggers returns the triggers, sorted by id. It needs only the server.
func (c *Client) Triggers(ctx context.Context) ([]Trigger, error) {
	records, err := c.triggerRecords(ctx)
	if err != nil {
		return nil, err
	}
	var all []Trigger
	for _, r := range records {
		t := Trigger{
			ID: r.ID, Type: r.Type, Subject: r.Subject, Stream: r.Position.Stream, Cron: r.Cron, Agent: r.Agent,
			Paused: r.Paused, Problem: r.Problem, Fired: r.Fired, Filtered: r.Filtered, Errors: r.Errors,
			LastError: r.LastError, LastErrorAt: r.LastErrorAt.UTC(), NextTick: r.NextTick.UTC(),
			Waiting: r.Waiting, Batches: r.Batches, NextBatch: r.NextBatch.UTC(),
		}
		if !r.RetireAt.IsZero() {
			t.Problem, t.NextBatch = "no process has its skill; put that back within a week of its removal, or its batches are deleted", time.Time{}
		}
		t.Running, err = c.bus.Leases.Held(ctx, kv.TriggerName(r.ID))
		if err != nil {
			return nil, err
		}
		if t.Stream != "" {
			t.Lag, err = c.bus.Streams.Lag(ctx, r.Position.Stream, kv.TriggerName(r.ID))
			if err != nil {
				t.Problem = cmp.Or(t.Problem, err.Error())
			}
		}
		all = append(all, t)
	}
	return all, nil
}

// Watches reports whether some trigger, or some agent's wait_on, names a subject.
// That includes one that was saved a moment ago.
func (c *Client) Watches(ctx context.Context, subject string) (bool, error) {
	watched, err := c.watches(ctx, subject)
	if watched || err != nil {
		return watched, err
	}
	c.bus.RefreshTriggers(ctx)
	return c.watches(ctx, subject)
}

func (c *Client) watches(ctx context.Context, subject string) (bool, error) {
	records, err := c.triggerRecords(ctx)
	return slices.ContainsFunc(records, func(r kv.Trigger) bool {
		return r.RetireAt.IsZero() && r.Subject != "" && naming.Within(subject, r.Subject)
	}), err
}

// triggerRecords leaves out the triggers that no process has any more, unless events wait in their batches.
func (c *Client) triggerRecords(ctx context.Context) ([]kv.Trigger, error) {
	records, err := c.store().Triggers(ctx)
	if errors.Is(err, ErrNoStreams) {
		_, err = c.store().Advertisements(ctx) // If these are there, a runtime has started, but never with the triggers role.
	}
	return slices.DeleteFunc(records, func(r kv.Trigger) bool { return !r.RetireAt.IsZero() && r.Waiting == 0 }), err
}

// PauseTrigger stops a trigger from starting runs, after restarts too. Its events wait in their
// stream. It returns [ErrUnknownTrigger] if there is none of that id.
func (c *Client) PauseTrigger(ctx context.Context, id string) error {
	return c.setPaused(ctx, id, true)
}

// ResumeTrigger has a trigger go on from where it was paused.
// It returns [ErrUnknownTrigger] if there is none of that id.
func (c *Client) ResumeTrigger(ctx context.Context, id string) error {
	return c.setPaused(ctx, id, false)
}

func (c *Client) setPaused(ctx context.Context, id string, paused bool) error {
	records, err := c.triggerRecords(ctx)
	if err != nil {
		return err
	}
	var ids []string
	for _, r := range records {
		ids = append(ids, r.ID)
	}
	if !slices.Contains(ids, id) {
		return fmt.Errorf("%w: %s; %s", ErrUnknownTrigger, id, text.Hint(id, ids))
	}
	_, err = c.store().UpdateTrigger(ctx, id, func(t *kv.Trigger) error { t.Paused = paused; return nil })
	return err
}

// ErrUnconfirmed means that an event was published to a stream that cannot say whether it
// stored it: one with no_ack, and with interest or work-queue retention.
var ErrUnconfirmed = bus.ErrUnconfirmed

// Emission is an event to publish.
type Emission struct {
	// ID is random by default. Events with one source and id start one run.
	ID string
	// Source is /keel/emit by default, and Type the subject.
	Source string
	Type   string
	// Data is JSON, other text, or any bytes.
	Data []byte
	// Header goes with the message. A trigger's filter sees it, and the model does not.
	Header map[string][]string
}

// Emitted says what became of an event.
type Emitted struct {
	ID      string `json:"id"`
	Subject string `json:"subject"`
	// Stream has stored the event. If none holds the subject, only live subscribers saw it.
	Stream string `json:"stream,omitempty"`
}

// Emit publishes a CloudEvent, for triggers and for runs that wait. If a stream holds the subject,
// it returns once the event is stored. If none does, that is not an error, and Stream is empty in the result.
//
// It fails if the subject has a wildcard or is reserved for NATS or Keel, and may return [ErrUnconfirmed].
func (c *Client) Emit(ctx context.Context, subject string, e Emission) (Emitted, error) {
	ce := event.New()
	ce.SetID(cmp.Or(e.ID, rand.Text()))
	ce.SetSource(cmp.Or(e.Source, "/keel/emit"))
	ce.SetType(cmp.Or(e.Type, subject))
	ce.SetTime(time.Now())
	ce.DataEncoded = e.Data
	switch {
	case len(e.Data) == 0:
		ce.DataEncoded = nil
	case !utf8.Valid(e.Data):
		ce.SetDataContentType("application/octet-stream")
		ce.DataBase64 = true
	case json.Valid(e.Data):
		ce.SetDataContentType(event.ApplicationJSON)
	default:
		ce.SetDataContentType(event.TextPlain)
	}
	return c.EmitEvent(ctx, subject, ce, e.Header)
}

// EmitEvent is [Client.Emit] for a CloudEvent that is already made. The header may be nil.
func (c *Client) EmitEvent(ctx context.Context, subject string, ce event.Event, header map[string][]string) (Emitted, error) {
	if err := bus.CheckSubject(subject); err != nil {
		return Emitted{}, err
	}
	body, err := ce.MarshalJSON()
	if err := cmp.Or(ce.Validate(), err); err != nil {
		return Emitted{}, fmt.Errorf("not a valid CloudEvent: %w", err)
	}
	sent := Emitted{ID: ce.ID(), Subject: subject}
	sent.Stream, err = c.bus.Emit(ctx, subject, naming.Digest(subject, ce.Source(), ce.ID()), header, body)
	return sent, err
}
