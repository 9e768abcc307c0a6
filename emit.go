package keel

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"time"
	"unicode/utf8"

	"github.com/cloudevents/sdk-go/v2/event"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/naming"
)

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

// Emit publishes a CloudEvent, for triggers and for runs that wait. If a stream
// holds the subject, it returns once the event is stored.
func (c *Client) Emit(ctx context.Context, subject string, e Emission) (Emitted, error) {
	ce := event.New()
	ce.SetID(cmp.Or(e.ID, rand.Text()))
	ce.SetSource(cmp.Or(e.Source, "/keel/emit"))
	ce.SetType(cmp.Or(e.Type, subject))
	ce.SetTime(time.Now())
	switch ce.DataEncoded = e.Data; {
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
	if err = cmp.Or(ce.Validate(), err); err != nil {
		return Emitted{}, fmt.Errorf("not a valid CloudEvent: %w", err)
	}
	sent := Emitted{ID: ce.ID(), Subject: subject}
	sent.Stream, err = c.bus.Emit(ctx, subject, naming.Digest(subject, ce.Source(), ce.ID()), header, body)
	return sent, err
}
