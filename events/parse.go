package events

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/cloudevents/sdk-go/v2/types"

	"github.com/keel-agents/keel/internal/text"
)

// ParsePrompt reads a prompt's body: plain text, a JSON prompt, or a structured
// CloudEvent with either as its data. JSON is a prompt if it has "text", "attachments",
// or an object as "state" or "sections"; other JSON is text. Beside an error it returns
// as much as it could read, so that the refusal reaches the right session.
func ParsePrompt(body []byte) (Prompt, error) {
	var p Prompt
	if err := p.parse(body, true); err != nil {
		return p, err
	}
	for i, a := range p.Attachments {
		if a.MediaType == "" {
			p.Attachments[i].MediaType = http.DetectContentType(a.Data)
		}
	}
	return p, p.check()
}

func (p *Prompt) parse(body []byte, mayBeEvent bool) error {
	decoded, err := text.Decode(body)
	if err != nil {
		return fmt.Errorf(`the prompt %w; send a file as {"text": "…", "attachments": [{"data": "<base64>"}]}`, err)
	}
	var fields map[string]json.RawMessage
	notObject := json.Unmarshal([]byte(decoded), &fields)
	switch {
	case mayBeEvent && fields["specversion"] != nil:
		return p.parseEvent([]byte(decoded))
	case fields["text"] != nil, fields["attachments"] != nil, isObject(fields["state"]), isObject(fields["sections"]), isMiscased(fields):
		return p.parseFields(fields)
	case notObject != nil && beginsAsObject.MatchString(decoded) && holdsState.MatchString(decoded):
		return fmt.Errorf(`the prompt seems to hold "state", which the model must not see, and is not one JSON object (%s); `+
			`correct it, or send it as the "text" of one`, whyNotObject(notObject))
	}
	p.Text = decoded
	return nil
}

// These find a JSON prompt that a slip has broken: a stray comma, a cut, or quotes
// that a shell or a second encoding has changed, added or removed.
var (
	beginsAsObject = regexp.MustCompile(`^[\s'"‘“]*\{`)
	holdsState     = regexp.MustCompile(`\bstate[\s\\'"’”]*(:|=>?)?\s*\{`)
)

func whyNotObject(err error) string {
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Sprintf("%v, at byte %d", syntax, syntax.Offset)
	}
	return "it is a string"
}

// isMiscased finds a prompt with state whose keys have capitals, as Go and C# write them by default.
func isMiscased(fields map[string]json.RawMessage) bool {
	var hasText, hasState bool
	for key, value := range fields {
		hasText = hasText || strings.EqualFold(key, "text")
		hasState = hasState || strings.EqualFold(key, "state") && isObject(value)
	}
	return hasText && hasState
}

func isObject(raw json.RawMessage) bool { return bytes.HasPrefix(raw, []byte("{")) }

func (p *Prompt) parseEvent(body []byte) error {
	ce, err := readCloudEvent(body)
	if err != nil {
		return fmt.Errorf("the prompt has a specversion but is not a valid CloudEvent: %w", err)
	}
	data := ce.Data()
	var quoted string
	if isJSON := ce.DataMediaType() == "" || strings.HasSuffix(ce.DataMediaType(), "json"); isJSON && json.Unmarshal(data, &quoted) == nil {
		data = []byte(quoted)
	}
	err = p.parse(data, false)
	p.ID = cmp.Or(p.ID, ce.ID())
	p.TraceParent, _ = ce.Extensions()["traceparent"].(string)
	// A trigger's reply may go straight to a prompt subject, and must not leave its chain that way.
	if depth, _ := types.ToInteger(ce.Extensions()["triggerdepth"]); depth > 0 {
		chain, _ := ce.Extensions()["triggerchain"].(string)
		p.Trigger = &Cause{EventID: ce.ID(), Depth: int(depth), Chain: chain}
	}
	return err
}

// parseFields reads each field by itself, so that one bad field spoils no other.
func (p *Prompt) parseFields(fields map[string]json.RawMessage) error {
	r := &fieldReader{fields: fields}
	field(r, "text", &p.Text, "a string")
	field(r, "id", (*name)(&p.ID), "a string")
	field(r, "session", (*name)(&p.Session), "a string")
	field(r, "model", &p.Model, "a string")
	field(r, "tools", &p.Tools, "a list of tool names")
	field(r, "skills", &p.Skills, "a list of skill ids")
	field(r, "skill", &p.Skill, "a skill's id")
	field(r, "attachments", (*attachments)(&p.Attachments), `a list of {"name", "media_type", "data"} with no other keys, and data in base64`)
	field(r, "output_schema", &p.OutputSchema, "a JSON Schema")
	field(r, "sections", &p.Sections, "an object of strings and nulls")
	field(r, "state", &p.State, "an object")
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		// An encoded Prompt may have "trigger", which counts only in a header.
		if key != "trigger" && !slices.Contains(r.known, key) {
			return errors.Join(r.err, fmt.Errorf("a prompt has no field %q; %s", text.Line(key, 80), text.Hint(key, r.known)))
		}
	}
	return r.err
}

// fieldReader collects the keys that were asked for, and the errors in their values.
type fieldReader struct {
	fields map[string]json.RawMessage
	known  []string
	err    error
}

func field[T any](r *fieldReader, key string, into *T, want string) {
	r.known = append(r.known, key)
	raw := r.fields[key]
	if raw == nil || string(raw) == "null" {
		return
	}
	if err := json.Unmarshal(raw, into); err != nil {
		r.err = errors.Join(r.err, fmt.Errorf("the prompt's %q must be %s", key, want))
	}
}

// attachments takes no unknown keys, so that a misspelled one is not lost in silence.
type attachments []Attachment

func (a *attachments) UnmarshalJSON(raw []byte) error {
	dec := json.NewDecoder(bytes.NewReader(raw))
	dec.DisallowUnknownFields()
	return dec.Decode((*[]Attachment)(a))
}

// name is a string that other systems often hold as a number.
type name string

func (n *name) UnmarshalJSON(raw []byte) error {
	if raw[0] == '"' {
		return json.Unmarshal(raw, (*string)(n))
	}
	return json.Unmarshal(raw, (*json.Number)(n))
}

func (p *Prompt) check() error {
	switch {
	case len(p.Text) > MaxPromptText:
		return fmt.Errorf("the prompt's text has %d bytes and the limit is 512 KiB; shorten it, or put it in a file that a tool can read", len(p.Text))
	case strings.ContainsRune(p.Text, 0):
		return errors.New("the prompt holds binary data; send a file in attachments")
	case strings.TrimSpace(p.Text) == "" && len(p.Attachments) == 0:
		return errors.New(`the prompt is empty: "text" is missing; send some text, or an attachment`)
	case p.State != nil && !isObject(p.State):
		return errors.New(`the prompt's "state" must be an object`)
	case len(p.State) > MaxPromptText || text.TooDeep(p.State) || text.TooDeep(p.OutputSchema):
		return fmt.Errorf(`the prompt's "state" may have 512 KiB, and it and "output_schema" may nest %d deep`, text.MaxDepth)
	}
	for i, a := range p.Attachments {
		if len(a.Data) == 0 {
			return fmt.Errorf(`attachment %d is empty; put its bytes in "data", as base64`, i+1)
		}
	}
	for _, pattern := range slices.Concat(p.Tools, p.Skills) {
		if _, err := path.Match(pattern, ""); err != nil {
			return fmt.Errorf(`%q in the prompt's "tools" or "skills" is not a name or a glob pattern`, text.Line(pattern, 80))
		}
	}
	return nil
}
