package triggers

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/chain"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// event is a message as filters, templates and the model see it. Any message makes
// one, so it is read here and not by the CloudEvents SDK, which refuses a whole
// event for one odd attribute.
type event struct {
	bus.Msg
	stream string
	// attributes is empty unless it is a CloudEvent.
	attributes map[string]json.RawMessage
	data       json.RawMessage
	// binary means that data is a string of base64.
	binary bool
	scope  *expr.Scope
}

func readEvent(stream string, msg bus.Msg) *event {
	e := &event{Msg: msg, stream: stream}
	isCloudEvent := e.readBinary()
	if !isCloudEvent {
		isCloudEvent = e.readStructured()
	}
	if !isCloudEvent {
		e.setData(msg.Data, e.header("content-type"))
	}
	e.scope = expr.NewScope(e.variable)
	return e
}

// tickEvent is a tick of a schedule, as a CloudEvent with no subject.
func tickEvent(skill string, at time.Time, zone *time.Location) *event {
	local := at.In(zone).Format(time.RFC3339)
	return readEvent("", bus.Msg{Data: encode(map[string]string{"time": local}), Header: map[string][]string{
		"ce-specversion": {"1.0"}, "ce-type": {"schedule.tick"}, "ce-source": {"/keel/skills/" + skill},
		"ce-id": {at.UTC().Format(time.RFC3339)}, "ce-time": {local},
	}})
}

// readBinary reads a CloudEvent whose attributes are headers.
func (e *event) readBinary() bool {
	if e.header("ce-specversion") == "" && e.header("ce-id") == "" || strings.HasPrefix(e.header("content-type"), "application/cloudevents") {
		return false
	}
	e.attributes = map[string]json.RawMessage{}
	for key, values := range e.Header {
		if name, ok := strings.CutPrefix(strings.ToLower(key), "ce-"); ok && len(values) > 0 {
			value, err := url.PathUnescape(values[0])
			if err != nil {
				value = values[0]
			}
			e.attributes[name] = encode(value)
		}
	}
	e.setData(e.Data, cmp.Or(e.attribute("datacontenttype"), e.header("content-type")))
	return true
}

// readStructured reads a CloudEvent in JSON. Many publishers send one without a content type.
func (e *event) readStructured() bool {
	if !bytes.Contains(e.Data, []byte(`"specversion"`)) || !utf8.Valid(e.Data) {
		return false
	}
	var fields map[string]json.RawMessage
	err := json.Unmarshal(e.Data, &fields)
	if err != nil || fields["specversion"] == nil || fields["id"] == nil {
		return false
	}
	e.attributes, e.data = fields, fields["data"]
	if e.data == nil {
		raw, err := base64.StdEncoding.DecodeString(e.attribute("data_base64"))
		if err != nil {
			raw = fields["data_base64"]
		}
		e.setData(raw, e.attribute("datacontenttype"))
	}
	delete(fields, "data")
	delete(fields, "data_base64")
	return true
}

// setData takes JSON as it is, other text as a string, and other bytes as a string of base64.
func (e *event) setData(body []byte, contentType string) {
	switch unmarked := bytes.TrimPrefix(body, []byte("\uFEFF")); {
	case len(body) == 0:
		e.data = json.RawMessage("null")
	case !utf8.Valid(body) || bytes.IndexByte(body, 0) >= 0:
		e.data, e.binary = encode(body), true
	case !strings.HasPrefix(contentType, "text/plain") && json.Valid(unmarked):
		e.data = unmarked
	default:
		e.data = encode(string(unmarked))
	}
}

func (e *event) header(name string) string {
	for key, values := range e.Header {
		if strings.EqualFold(key, name) && len(values) > 0 {
			return values[0]
		}
	}
	return ""
}

// attribute returns a string as it is, null as "", and any other value as JSON.
func (e *event) attribute(name string) string {
	raw := e.attributes[name]
	if raw == nil {
		return ""
	}
	var value string
	if err := json.Unmarshal(raw, &value); err != nil {
		return string(raw)
	}
	return value
}

func (e *event) variable(name string) json.RawMessage {
	switch {
	case name == "data":
		return e.data
	case name == "subject":
		return encode(e.Subject)
	case name == "event" && e.attributes != nil:
		return encode(e.attributes)
	case name == "headers":
		first := map[string]string{}
		for key := range e.Header {
			if strings.HasPrefix(strings.ToLower(key), "keel-result-") {
				continue // The event is a long job's call, and a template would put its credential in the log.
			}
			first[key], first[strings.ToLower(key)] = e.Header.Get(key), e.Header.Get(key)
		}
		return encode(first)
	}
	return nil
}

// passes evaluates a filter, which may be nil.
func (e *event) passes(filter *expr.Expr) (bool, error) {
	if filter == nil {
		return true, nil
	}
	ok, err := filter.Bool(e.scope)
	if err != nil {
		return false, fmt.Errorf("filter: %w", err)
	}
	return ok, nil
}

// id is the CloudEvent's, or else the message's stream and sequence.
func (e *event) id() string {
	return cmp.Or(e.attribute("id"), fmt.Sprintf("%s:%d", e.stream, e.Seq))
}

// identity is the same for two events if they are one.
func (e *event) identity() string {
	if id := e.attribute("id"); id != "" {
		return naming.Digest(e.attribute("source"), id)
	}
	// The time tells it from the same sequence in a stream that was created again.
	return fmt.Sprintf("%s:%d", e.id(), e.Time.UnixNano())
}

// link returns the chain and the depth of the run that the event came from. An event from outside
// is at depth 0 of a chain of its own, and all the events of a prompt's run share one.
func (e *event) link() chain.Link {
	depth, _ := strconv.Atoi(e.attribute("triggerdepth")) // An event from outside has none.
	id := e.attribute("triggerchain")
	if sender := chain.Parse(e.header(chain.Header)); sender.Depth > depth {
		id, depth = sender.ID, sender.Depth
	}
	if run, ok := strings.CutPrefix(e.attribute("source"), "/keel/runs/"); ok {
		id = cmp.Or(id, run)
	}
	return chain.NewLink(cmp.Or(id, naming.Digest(e.identity())), depth)
}

func (e *event) traceParent() string {
	const longest = 55
	return text.Prefix(cmp.Or(e.attribute("traceparent"), e.header("traceparent")), longest)
}

// JSON shows the event to a model. It is one line, which no data can break out of.
// Headers are left out, because they may hold credentials.
func (e *event) JSON() string {
	shown := struct {
		Subject string                     `json:"subject,omitempty"`
		Event   map[string]json.RawMessage `json:"event,omitempty"`
		Data    json.RawMessage            `json:"data,omitempty"`
		Base64  json.RawMessage            `json:"data_base64,omitempty"`
	}{Subject: e.Subject, Event: e.attributes, Data: e.data}
	if e.binary {
		shown.Data, shown.Base64 = nil, e.data
	}
	return string(encode(shown))
}

// encode writes JSON without the escapes for HTML, which a model would have to read.
func encode[T any](value T) json.RawMessage {
	encoded, _ := text.JSON(value) // All that is passed is strings, or was read as JSON.
	return encoded
}
