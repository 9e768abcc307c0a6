package events

import (
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/cloudevents/sdk-go/v2/event"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel/internal/text"
)

// runSource begins the source of a run's events.
const runSource = "/keel/runs/"

// CloudEvent returns the event as the CloudEvents SDK has it, ready for any of the SDK's
// transports. Its data is JSON, and the fields with no attribute of their own are
// extensions, as in [Event.MarshalJSON]. It fails only where [Encode] does.
func (e Event) CloudEvent() (event.Event, error) {
	raw, err := Encode(e.Data)
	if err != nil {
		return event.Event{}, err
	}
	// The data goes around the SDK's parser, which refuses numbers that no float64 holds.
	e.Data = Raw{Kind: raw.Kind}
	var ce event.Event
	attributes, err := e.MarshalJSON()
	if err == nil {
		err = ce.UnmarshalJSON(attributes)
	}
	if len(raw.JSON) > 0 {
		ce.DataEncoded = raw.JSON
	}
	return ce, err
}

// FromCloudEvent is the inverse of [Event.CloudEvent], also for an event that has crossed a
// transport which turns its extensions into strings. Time comes back in UTC, and extensions
// that Keel does not write are dropped. It fails for a CloudEvent that is not valid, that is
// not from a run, or whose data does not fit its type.
func FromCloudEvent(ce event.Event) (Event, error) {
	if err := ce.Validate(); err != nil {
		return Event{}, fmt.Errorf("not a valid CloudEvent: %w", err)
	}
	if len(ce.Data()) > 0 && !json.Valid(ce.Data()) {
		return Event{}, errors.New("not an event of a run: its data is not JSON")
	}
	ce.DataBase64 = false // The SDK sets it for any data that it is given as bytes.
	body, err := ce.MarshalJSON()
	if err != nil {
		return Event{}, err
	}
	var e Event
	if err := e.UnmarshalJSON(body); err != nil {
		return Event{}, fmt.Errorf("not an event of a run: %w", err)
	}
	return e, nil
}

// MarshalJSON encodes the event as a CloudEvent 1.0 in structured JSON. Its source is
// /keel/runs/<run>, and its id is <run>-<sequence>. Ref, Sequence, Step and the other
// fields are extensions, named in lower case and left out when they are empty.
//
// It does not use the SDK, for speed: every event and chunk goes through here.
func (e Event) MarshalJSON() ([]byte, error) {
	raw, err := Encode(e.Data)
	if err != nil {
		return nil, err
	}
	sequence := e.Sequence.String()
	out := append(make([]byte, 0, 512+len(raw.JSON)), `{"specversion":"1.0"`...)
	for _, attribute := range [...]struct{ name, value string }{
		{"id", e.Run + "-" + sequence}, {"source", runSource + e.Run}, {"type", string(raw.Kind)},
		{"datacontenttype", event.ApplicationJSON}, {"time", e.Time.UTC().Format(time.RFC3339Nano)},
		{"agent", e.Agent}, {"session", e.Session}, {"run", e.Run}, {"sequence", sequence},
		{"parentrun", e.ParentRun}, {"traceparent", e.TraceParent}, {"dataref", e.DataRef}, {"causationid", e.CausationID},
		{"triggerchain", e.TriggerChain}, {"tenant", e.Tenant}, {"user", e.User},
	} {
		if attribute.value != "" {
			out = appendString(appendName(out, attribute.name), attribute.value)
		}
	}
	if e.Step > 0 {
		out = strconv.AppendInt(appendName(out, "step"), int64(e.Step), 10)
	}
	if e.TriggerDepth > 0 {
		out = strconv.AppendInt(appendName(out, "triggerdepth"), int64(e.TriggerDepth), 10)
	}
	if len(raw.JSON) > 0 {
		out = append(appendName(out, "data"), raw.JSON...)
	}
	return append(out, '}'), nil
}

func appendName(out []byte, name string) []byte {
	return append(append(append(out, `,"`...), name...), `":`...)
}

func appendString(out []byte, s string) []byte {
	if strings.ContainsFunc(s, func(c rune) bool { return c < ' ' || c > '~' || c == '"' || c == '\\' }) {
		quoted, _ := text.JSON(s) // A string always encodes.
		return append(out, quoted...)
	}
	return append(append(append(out, '"'), s...), '"')
}

// UnmarshalJSON decodes what [Event.MarshalJSON] wrote, in this or any other version.
// If the data is in the object store, Data is an empty [Raw] and DataRef is set. It fails
// if the type or the sequence is missing, or the time or the data is malformed.
func (e *Event) UnmarshalJSON(body []byte) (err error) {
	var raw Raw
	var sequence, stamp string
	*e = Event{}
	gjson.ParseBytes(body).ForEach(func(name, value gjson.Result) bool {
		own := func() string { return strings.Clone(value.Str) } // Or it would keep the whole body alive.
		switch name.Str {
		case "type":
			raw.Kind = Type(own())
		case "time":
			stamp = value.Str
		case "sequence":
			sequence = value.Str
		case "agent":
			e.Agent = own()
		case "session":
			e.Session = own()
		case "run":
			e.Run = own()
		case "tenant":
			e.Tenant = own()
		case "user":
			e.User = own()
		case "parentrun":
			e.ParentRun = own()
		case "traceparent":
			e.TraceParent = own()
		case "dataref":
			e.DataRef = own()
		case "causationid":
			e.CausationID = own()
		case "triggerchain":
			e.TriggerChain = own()
		case "step":
			e.Step = int(value.Int())
		case "triggerdepth":
			e.TriggerDepth = int(value.Int())
		case "data":
			raw.JSON = []byte(value.Raw)
		}
		return true
	})
	if raw.Kind == "" {
		return errors.New("not a CloudEvent: it has no type")
	}
	e.Time, err = time.Parse(time.RFC3339Nano, stamp)
	if err != nil && stamp != "" {
		return fmt.Errorf("not a CloudEvent: %w", err)
	}
	e.Sequence, err = parseSequence(sequence)
	if err != nil {
		return err
	}
	if e.DataRef != "" {
		e.Data = Raw{Kind: raw.Kind}
		return nil
	}
	e.Data, err = raw.Decode()
	return err
}
