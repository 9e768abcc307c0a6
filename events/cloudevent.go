package events

import (
	"fmt"

	"github.com/cloudevents/sdk-go/v2/event"
	"github.com/cloudevents/sdk-go/v2/types"
)

// MarshalJSON encodes the event as a CloudEvent in structured JSON.
func (e Event) MarshalJSON() ([]byte, error) {
	raw, err := Encode(e.Data)
	if err != nil {
		return nil, err
	}
	sequence := e.Sequence.String()

	ce := event.New()
	ce.SetID(e.Run + "-" + sequence)
	ce.SetSource("/keel/runs/" + e.Run)
	ce.SetType(string(raw.Kind))
	ce.SetTime(e.Time)
	ce.SetDataContentType(event.ApplicationJSON)
	ce.DataEncoded = raw.JSON
	for name, value := range map[string]int{"step": e.Step, "triggerdepth": e.TriggerDepth} {
		if value > 0 {
			ce.SetExtension(name, value)
		}
	}
	for name, value := range map[string]string{
		"agent": e.Agent, "session": e.Session, "run": e.Run, "sequence": sequence,
		"parentrun": e.ParentRun, "traceparent": e.TraceParent, "dataref": e.DataRef, "causationid": e.CausationID,
	} {
		if value != "" {
			ce.SetExtension(name, value)
		}
	}
	return ce.MarshalJSON()
}

// UnmarshalJSON decodes a CloudEvent that Keel wrote. If its data was stored
// apart, Data is an empty [Raw] and DataRef is set.
func (e *Event) UnmarshalJSON(body []byte) error {
	var ce event.Event
	if err := ce.UnmarshalJSON(body); err != nil {
		return fmt.Errorf("not a CloudEvent: %w", err)
	}
	sequence, err := parseSequence(extension(ce, "sequence"))
	if err != nil {
		return err
	}
	step, _ := types.ToInteger(ce.Extensions()["step"]) // Absent before the first step.
	depth, _ := types.ToInteger(ce.Extensions()["triggerdepth"])
	raw := Raw{Kind: Type(ce.Type()), JSON: ce.Data()}
	*e = Event{
		Ref:          Ref{Agent: extension(ce, "agent"), Session: extension(ce, "session"), Run: extension(ce, "run")},
		Sequence:     sequence,
		Step:         int(step),
		Time:         ce.Time(),
		ParentRun:    extension(ce, "parentrun"),
		TraceParent:  extension(ce, "traceparent"),
		TriggerDepth: int(depth),
		CausationID:  extension(ce, "causationid"),
		DataRef:      extension(ce, "dataref"),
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
