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
	"time"

	"github.com/cloudevents/sdk-go/v2/event"
	"github.com/cloudevents/sdk-go/v2/types"

	"github.com/keel-agents/keel/internal/text"
)

// MaxPromptText bounds a prompt's text, in bytes.
const MaxPromptText = 512 << 10

// DefaultAgent is the agent of a runtime that has no config.
const DefaultAgent = "default"

// Prompt asks an agent for one run.
type Prompt struct {
	// Text may be empty if there are attachments.
	Text string `json:"text"`
	// ID makes the prompt safe to send again: a session runs each id once.
	ID string `json:"id,omitempty"`
	// Session names the conversation. With none, the prompt gets its own.
	Session string `json:"session,omitempty"`
	// Model replaces the agent's model with another that the config names.
	Model string `json:"model,omitempty"`
	// PromptOptions is all optional.
	PromptOptions
	// TraceParent is the W3C trace that the prompt belongs to. It travels as a
	// header or a CloudEvents attribute.
	TraceParent string `json:"-"`
}

// PromptOptions is what a prompt may set beside its text, and run.started repeats.
type PromptOptions struct {
	// Caller is who the prompt is from. Its session and id are then among that caller's own.
	Caller Caller `json:"caller,omitzero"`
	// Labels are for finding the run later. The model does not see them.
	Labels map[string]string `json:"labels,omitempty"`
	// Tools narrows the agent's tools to those that match one of these glob
	// patterns. Nil leaves them all; an empty list leaves none.
	Tools []string `json:"tools,omitzero"`
	// ClientTools adds tools that whoever sent the prompt runs. Tools does not narrow them, and sub-agents do not get them.
	ClientTools []ClientTool `json:"client_tools,omitempty"`
	// Attended says that a person follows the run. It and its sub-agents then have ask_user, unless their permissions deny it.
	Attended bool `json:"attended,omitempty"`
	// Compact has the run compact the session now, and end without an answer. Its text only names the run: no model sees it.
	Compact bool `json:"compact,omitempty"`
	// Skills narrows the agent's skills in the same way, and Skill names one to lead the run.
	Skills []string `json:"skills,omitzero"`
	Skill  string   `json:"skill,omitempty"`
	// Trigger is set in a prompt that a skill's trigger made.
	Trigger *Cause `json:"trigger,omitempty"`
	// Attachments is files for the model to read or see.
	Attachments []Attachment `json:"attachments,omitempty"`
	// History is the conversation before this prompt, from a sender that keeps its own copy. The session keeps
	// its turns as far as the user's messages agree, branches there, and takes the rest from History. Nil
	// goes on from the last turn, and an empty list from the start. In run.started it is only that rest.
	History []Message `json:"history,omitzero"`
	// Follows, in place of History, is an ended run of the session, after whose turn the session branches.
	Follows string `json:"follows,omitempty"`
	// Instructions is what the sender asks of the model in this run only. It comes before the
	// conversation as a user's message, so it has no more authority than the prompt.
	Instructions string `json:"instructions,omitempty"`
	// OutputSchema is a JSON Schema for the answer. It replaces the agent's.
	OutputSchema json.RawMessage `json:"output_schema,omitempty"`
	// Sections sets named parts of the session's system prompt. A nil value removes one.
	Sections map[string]*string `json:"sections,omitempty"`
	// State is a JSON merge patch on the session's state, which tools see and
	// the model does not.
	State json.RawMessage `json:"state,omitempty"`
}

// Cause is the event, or the tick of a schedule, that a trigger made a prompt of.
type Cause struct {
	// EventID is the event's id, and the CausationID of the reply.
	EventID string `json:"event_id"`
	// Subject is where the event was published. A tick has none.
	Subject string `json:"subject,omitempty"`
	// Reply is the subject that gets the run's run.ended.
	Reply string `json:"reply,omitempty"`
	// Notify is the endpoint, under notify in keel.yaml, that gets the run's run.ended.
	Notify string `json:"notify,omitempty"`
	// Depth is 1 for an outside event, and one more than its run's for one of Keel's own.
	Depth int `json:"depth"`
	// Chain is the same in all the runs that follow from one outside event, tick or prompt.
	Chain string `json:"chain,omitempty"`
	// Time is when the event was stored. The run's wait_for_event matches the events after it.
	Time time.Time `json:"time,omitzero"`
	// Batch is set if the prompt was made of a batch of events. EventID, Subject and Time are then the last one's.
	Batch *Batch `json:"batch,omitempty"`
}

// MaxTriggerDepth is how many runs may trigger each other in a chain.
const MaxTriggerDepth = 8

// RefOf returns the run that a prompt with this id and no caller starts. Anyone can work it
// out, and a repeated prompt leads to the same run. For a caller's, see [Prompt.Ref].
func RefOf(agent, session, promptID string) Ref { return Owner{}.RefOf(agent, session, promptID) }

// Ref returns the run that the prompt starts when it is sent to an agent. It must have an ID.
func (p Prompt) Ref(agent string) Ref { return p.Caller.Owner().RefOf(agent, p.Session, p.ID) }

// ParsePrompt reads a prompt's body: plain text, a JSON prompt, or a structured
// CloudEvent with either as its data. JSON is a prompt if it has "text", "attachments",
// an object as "state" or "sections", or a [Caller] as "caller"; other JSON is text. Beside an
// error it returns as much as it could read, so that the refusal reaches the right session.
func ParsePrompt(body []byte) (Prompt, error) {
	var p Prompt
	if err := p.parse(body, true); err != nil {
		return p, err
	}
	detectTypes(p.Attachments)
	for _, m := range p.History {
		detectTypes(m.Attachments)
	}
	return p, p.Check()
}

func detectTypes(attachments []Attachment) {
	for i, a := range attachments {
		if a.MediaType == "" {
			attachments[i].MediaType = http.DetectContentType(a.Data)
		}
	}
}

// parse fills in the prompt from a body. An event inside an event is only text.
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
	case fields["text"] != nil, fields["attachments"] != nil, isObject(fields["state"]), isObject(fields["sections"]),
		statesCaller(fields["caller"]), isMiscased(fields):
		return p.parseFields(fields)
	case notObject != nil && beginsAsObject.MatchString(decoded) && holdsState.MatchString(decoded):
		return fmt.Errorf(`the prompt seems to hold "state", which the model must not see, and is not one JSON object (%s); `+
			`correct it, or send it as the "text" of one`, whyNotObject(notObject))
	case notObject != nil && beginsAsObject.MatchString(decoded) && holdsCaller.MatchString(decoded):
		return fmt.Errorf(`the prompt seems to hold "caller", without which it would run as the operator's, and is not one JSON object (%s); `+
			`correct it, or send it as the "text" of one`, whyNotObject(notObject))
	}
	p.Text = decoded
	return nil
}

// These find a JSON prompt that a typo has broken: a stray comma, a cut, or quotes
// that a shell or a second encoding has changed, added or removed.
var (
	beginsAsObject = regexp.MustCompile(`^[\s'"‘“]*\{`)
	holdsState     = regexp.MustCompile(`\bstate[\s\\'"’”]*(:|=>?)?\s*\{`)
	holdsCaller    = regexp.MustCompile(`\bcaller[\s\\'"’”]*(:|=>?)?\s*\{`)
)

func whyNotObject(err error) string {
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return fmt.Sprintf("%v, at byte %d", syntax, syntax.Offset)
	}
	return "it is a string"
}

// isMiscased finds a prompt with state or a caller whose keys have capitals, as Go and C# write them by default.
func isMiscased(fields map[string]json.RawMessage) bool {
	var hasText, hasObject bool
	for key, value := range fields {
		hasText = hasText || strings.EqualFold(key, "text")
		hasObject = hasObject || (strings.EqualFold(key, "state") || strings.EqualFold(key, "caller")) && isObject(value)
	}
	return hasText && hasObject
}

func isObject(raw json.RawMessage) bool { return bytes.HasPrefix(raw, []byte("{")) }

func (p *Prompt) parseEvent(body []byte) error {
	ce, err := readCloudEvent(body)
	if err != nil {
		return fmt.Errorf("the prompt has a specversion but is not a valid CloudEvent: %w", err)
	}
	data := ce.Data()
	var quoted string
	notString := json.Unmarshal(data, &quoted)
	isJSON := ce.DataMediaType() == "" || strings.HasSuffix(ce.DataMediaType(), "json")
	if isJSON && notString == nil {
		data = []byte(quoted)
	}
	err = p.parse(data, false)
	p.ID = cmp.Or(p.ID, ce.ID())
	p.TraceParent, _ = ce.Extensions()["traceparent"].(string)
	// A trigger's reply may go straight to a prompt subject, and must not leave its owner or its chain that way.
	if strings.HasPrefix(ce.Source(), runSource) {
		tenant, _ := ce.Extensions()["tenant"].(string)
		user, _ := ce.Extensions()["user"].(string)
		p.Caller = cmp.Or(Caller{Tenant: tenant, User: user}, p.Caller)
	}
	if depth, _ := types.ToInteger(ce.Extensions()["triggerdepth"]); depth > 0 {
		chain, _ := ce.Extensions()["triggerchain"].(string)
		p.Trigger = &Cause{EventID: ce.ID(), Depth: int(depth), Chain: chain}
	}
	return err
}

// readCloudEvent decodes a structured CloudEvent from any sender, with any JSON as its data.
func readCloudEvent(body []byte) (ce event.Event, err error) {
	// The SDK panics on some malformed events, such as one whose data_base64 is a digit.
	// The prompt is stored by now, so it would crash each worker that it was delivered to.
	defer func() {
		if recover() != nil {
			err = errors.New("an attribute has the wrong type")
		}
	}()
	sdkErr := ce.UnmarshalJSON(body)
	if sdkErr == nil {
		return ce, nil
	}
	// It also refuses data with a number that no float64 holds, such as 1e400, which a
	// prompt or a model may write. So it gets the attributes alone.
	var fields map[string]json.RawMessage
	_ = json.Unmarshal(body, &fields) // The caller found it to be an object.
	data := fields["data"]
	if data == nil {
		return ce, sdkErr
	}
	delete(fields, "data")
	attributes, _ := json.Marshal(fields) // They were JSON a moment ago.
	ce = event.Event{}
	err = ce.UnmarshalJSON(attributes)
	ce.DataEncoded = data
	return ce, err
}

// parseFields reads each field by itself, so that one bad field spoils no other.
func (p *Prompt) parseFields(fields map[string]json.RawMessage) error {
	r := &fieldReader{fields: fields}
	field(r, "text", &p.Text, "a string")
	field(r, "id", (*name)(&p.ID), "a string")
	field(r, "session", (*name)(&p.Session), "a string")
	field(r, "caller", (*statedCaller)(&p.Caller), callerForm)
	if string(fields["caller"]) == "null" { // A lookup that found nobody must not make the run the operator's.
		r.err = errors.Join(r.err, errors.New(`the prompt's "caller" must be left out, or be `+callerForm))
	}
	field(r, "labels", &p.Labels, "an object of strings")
	field(r, "model", &p.Model, "a string")
	field(r, "tools", &p.Tools, "a list of tool names")
	field(r, "client_tools", (*strictList[ClientTool])(&p.ClientTools), `a list of {"name", "description", "parameters"} with no other keys`)
	field(r, "attended", &p.Attended, "true or false")
	field(r, "compact", &p.Compact, "true or false")
	field(r, "skills", &p.Skills, "a list of skill ids")
	field(r, "skill", &p.Skill, "a skill's id")
	field(r, "attachments", (*strictList[Attachment])(&p.Attachments), `a list of {"name", "media_type", "data"} with no other keys, and data in base64`)
	field(r, "history", (*strictList[Message])(&p.History), `a list of messages, such as {"role": "user", "text": "…"}`)
	field(r, "follows", &p.Follows, "a run's id")
	field(r, "instructions", &p.Instructions, "a string")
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

// strictList takes no unknown keys in its items, so that a misspelled one is not lost in silence.
type strictList[T any] []T

func (l *strictList[T]) UnmarshalJSON(raw []byte) error {
	dec := json.NewDecoder(bytes.NewReader(raw))
	dec.DisallowUnknownFields()
	return dec.Decode((*[]T)(l))
}

// name is a string that other systems often hold as a number.
type name string

func (n *name) UnmarshalJSON(raw []byte) error {
	if raw[0] == '"' {
		return json.Unmarshal(raw, (*string)(n))
	}
	return json.Unmarshal(raw, (*json.Number)(n))
}

// Check returns an error for a prompt that no run could use, or that could not be stored and read back.
func (p Prompt) Check() error {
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
	return cmp.Or(p.Caller.Check(), CheckLabels(p.Labels), checkClientTools(p.ClientTools), p.checkHistory())
}

// SubagentPrefix begins the name of the tool that calls a sub-agent. The agent's name follows it.
const SubagentPrefix = "agent__"

// ChildOf returns the run that a call to a sub-agent starts, in a session of its own and with
// its parent's owner. The same call always gives the same run.
func ChildOf(parent Ref, call ToolCall) Ref {
	return parent.RefOf(strings.TrimPrefix(call.Name, SubagentPrefix), "", ChildPromptID(parent.Run, call))
}

// ChildPromptID returns the prompt id of a sub-agent's run, which has no prompt of its own.
func ChildPromptID(run string, call ToolCall) string { return run + ":" + call.CallID }
