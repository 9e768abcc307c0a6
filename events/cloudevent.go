package events

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/cloudevents/sdk-go/v2/event"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel/internal/text"
)

// MarshalJSON encodes the event as a CloudEvent in structured JSON. It does so
// by hand because every step pays for it; the tests read it with the SDK.
func (e Event) MarshalJSON() ([]byte, error) {
	raw, err := Encode(e.Data)
	if err != nil {
		return nil, err
	}
	sequence := e.Sequence.String()
	out := append(make([]byte, 0, 512+len(raw.JSON)), `{"specversion":"1.0"`...)
	for _, attribute := range [...]struct{ name, value string }{
		{"id", e.Run + "-" + sequence}, {"source", "/keel/runs/" + e.Run}, {"type", string(raw.Kind)},
		{"datacontenttype", event.ApplicationJSON}, {"time", e.Time.UTC().Format(time.RFC3339Nano)},
		{"agent", e.Agent}, {"session", e.Session}, {"run", e.Run}, {"sequence", sequence},
		{"parentrun", e.ParentRun}, {"traceparent", e.TraceParent}, {"dataref", e.DataRef}, {"causationid", e.CausationID},
		{"triggerchain", e.TriggerChain},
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

// UnmarshalJSON decodes a CloudEvent that Keel wrote, also without the SDK. If its
// data was stored apart, Data is an empty [Raw] and DataRef is set.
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
	if e.Time, err = time.Parse(time.RFC3339Nano, stamp); err != nil && stamp != "" {
		return fmt.Errorf("not a CloudEvent: %w", err)
	}
	if e.Sequence, err = parseSequence(sequence); err != nil {
		return err
	}
	if e.Data = (Raw{Kind: raw.Kind}); e.DataRef == "" {
		e.Data, err = raw.Decode()
	}
	return err
}
