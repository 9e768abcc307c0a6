package events

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/cloudevents/sdk-go/v2/event"
	"github.com/cloudevents/sdk-go/v2/types"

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

// UnmarshalJSON decodes a CloudEvent that Keel wrote. If its data was stored
// apart, Data is an empty [Raw] and DataRef is set.
func (e *Event) UnmarshalJSON(body []byte) error {
	ce, err := readCloudEvent(body)
	if err != nil {
		return fmt.Errorf("not a CloudEvent: %w", err)
	}
	extensions := ce.Extensions() // It makes a copy each time.
	named := func(name string) string {
		value, _ := extensions[name].(string)
		return value
	}
	sequence, err := parseSequence(named("sequence"))
	if err != nil {
		return err
	}
	step, _ := types.ToInteger(extensions["step"]) // Absent before the first step.
	depth, _ := types.ToInteger(extensions["triggerdepth"])
	raw := Raw{Kind: Type(ce.Type()), JSON: ce.Data()}
	*e = Event{
		Ref:          Ref{Agent: named("agent"), Session: named("session"), Run: named("run")},
		Sequence:     sequence,
		Step:         int(step),
		Time:         ce.Time(),
		ParentRun:    named("parentrun"),
		TraceParent:  named("traceparent"),
		TriggerDepth: int(depth),
		CausationID:  named("causationid"),
		DataRef:      named("dataref"),
		Data:         raw,
	}
	if e.DataRef == "" {
		e.Data, err = raw.Decode()
	}
	return err
}

func extension(ce event.Event, name string) string {
	value, _ := ce.Extensions()[name].(string)
	return value
}
