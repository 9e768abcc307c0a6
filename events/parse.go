package events

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"path"
	"slices"
	"strings"

	"github.com/cloudevents/sdk-go/v2/types"

	"github.com/keel-agents/keel/internal/text"
)

// ParsePrompt reads a prompt's body: plain text, a JSON object with "text", or a
// structured CloudEvent with either as its data. Beside an error it returns as
// much as it could read, so that the refusal reaches the right session.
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
	_ = json.Unmarshal([]byte(decoded), &fields) // Anything but an object is plain text.
	switch {
	case mayBeEvent && fields["specversion"] != nil:
		return p.parseEvent([]byte(decoded))
	case fields["text"] != nil:
		return p.parseFields(fields)
	}
	p.Text = decoded
	return nil
}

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
		p.Trigger = &Cause{EventID: ce.ID(), Depth: int(depth)}
	}
	return err
}

// parseFields reads each field by itself, so that one bad field spoils no other.
func (p *Prompt) parseFields(fields map[string]json.RawMessage) error {
	return errors.Join(
		field(fields, "text", &p.Text, "a string"),
		field(fields, "id", (*name)(&p.ID), "a string"),
		field(fields, "session", (*name)(&p.Session), "a string"),
		field(fields, "model", &p.Model, "a string"),
		field(fields, "tools", &p.Tools, "a list of tool names"),
		field(fields, "skills", &p.Skills, "a list of skill ids"),
		field(fields, "skill", &p.Skill, "a skill's id"),
		field(fields, "attachments", &p.Attachments, `a list of {"name", "media_type", "data"} with data in base64`),
		field(fields, "output_schema", &p.OutputSchema, "a JSON Schema"),
		field(fields, "sections", &p.Sections, "an object of strings and nulls"),
		field(fields, "state", &p.State, "an object"),
	)
}

func field[T any](fields map[string]json.RawMessage, key string, into *T, want string) error {
	raw := fields[key]
	if raw == nil || string(raw) == "null" || json.Unmarshal(raw, into) == nil {
		return nil
	}
	return fmt.Errorf("the prompt's %q must be %s", key, want)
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
		return errors.New("the prompt is empty; send some text")
	case p.State != nil && !bytes.HasPrefix(p.State, []byte("{")):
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
