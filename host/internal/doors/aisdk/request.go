package aisdk

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// request is what useChat posts. A page's own fields are ignored.
type request struct {
	Chat     string      `json:"id"`
	Messages []uiMessage `json:"messages"`
	// Message stands in for Messages if a page sends only the latest. The session is then the history.
	Message *uiMessage `json:"message"`
	Trigger string     `json:"trigger"`
	// MessageID is the message that is edited, regenerated or continued, if any.
	MessageID string `json:"messageId"`

	ClientTools  []events.ClientTool `json:"client_tools"`
	OutputSchema json.RawMessage     `json:"output_schema"`
}

const regenerate = "regenerate-message"

type uiMessage struct {
	ID    string `json:"id"`
	Role  string `json:"role"`
	Parts []part `json:"parts"`
}

// part is any part of a message. Its Type says which fields it has.
type part struct {
	Type string `json:"type"`
	Text string `json:"text"`

	URL       string `json:"url"`
	MediaType string `json:"mediaType"`
	Filename  string `json:"filename"`

	ToolCallID       string          `json:"toolCallId"`
	ToolName         string          `json:"toolName"`
	State            string          `json:"state"`
	ProviderExecuted bool            `json:"providerExecuted"`
	Input            json.RawMessage `json:"input"`
	Output           json.RawMessage `json:"output"`
	ErrorText        string          `json:"errorText"`
	Approval         struct {
		ID       string `json:"id"`
		Approved bool   `json:"approved"`
		Reason   string `json:"reason"`
	} `json:"approval"`
}

// The types of parts. That of a page's own tool is "tool-" and its name.
const (
	textPart    = "text"
	filePart    = "file"
	stepPart    = "step-start"
	dynamicPart = "dynamic-tool"
)

// The states of a tool's part.
const (
	inputAvailable    = "input-available"
	approvalRequested = "approval-requested"
	approvalResponded = "approval-responded"
	outputAvailable   = "output-available"
	outputError       = "output-error"
	outputDenied      = "output-denied"
)

// latest returns the message to act on. That is the last, unless an approval in an earlier one has been answered.
func (r request) latest() (uiMessage, error) {
	messages := r.Messages
	if messages == nil && r.Message != nil {
		messages = []uiMessage{*r.Message}
	}
	if len(messages) == 0 {
		return uiMessage{}, doors.Invalid(`the request has no "messages"; send what useChat does`)
	}
	for _, m := range messages {
		if !slices.Contains([]string{"system", "user", "assistant"}, m.Role) {
			return uiMessage{}, doors.Invalid("there is no role %q; a message's is system, user or assistant", text.Line(m.Role, 40))
		}
		if m.Role == "assistant" && m.ID == r.MessageID && m.ID != "" {
			return m, nil
		}
	}
	last := messages[len(messages)-1]
	if last.Role == "system" {
		return uiMessage{}, doors.Invalid("the last message must be the user's or the assistant's")
	}
	return last, nil
}

// replaces reports whether the request is an edit or a regenerate.
func (r request) replaces() bool { return r.Trigger == regenerate || r.MessageID != "" }

// prompt returns a request whose last message is the user's as a prompt. Its ID is "" if nothing tells the request from a repeat of it.
func (r request) prompt(key string) (keel.Prompt, error) {
	p := keel.Prompt{Session: r.Chat}
	p.ClientTools, p.OutputSchema = r.ClientTools, doors.UnlessNull(r.OutputSchema)
	last := r.Message
	if r.Messages != nil {
		last = &r.Messages[len(r.Messages)-1]
		if err := addHistory(&p, r.Messages[:len(r.Messages)-1]); err != nil {
			return p, err
		}
	}
	switch {
	case r.Chat == "":
		return p, doors.Invalid(`the request has no "id", which names the chat`)
	case r.Messages == nil && r.Trigger == regenerate:
		return p, doors.Invalid(`to regenerate, send "messages", which say where the chat branches`)
	}
	said, err := last.asUser()
	p.Text, p.Attachments, p.ID = said.Text, said.Attachments, cmp.Or(key, r.promptID(*last))
	return p, err
}

// promptID hashes the content too, since an edited message keeps its id.
func (r request) promptID(m uiMessage) string {
	fields := []string{m.ID}
	switch {
	case m.ID == "", r.Trigger == regenerate && (r.MessageID == "" || r.MessageID == m.ID):
		return "" // A second regenerate has the same body as the first, unless it names the answer that it replaces.
	case r.Trigger == regenerate:
		fields = append(fields, r.MessageID)
	}
	for _, p := range m.Parts {
		fields = append(fields, p.Text, p.URL)
	}
	return "ui-" + naming.Digest(fields...)
}

// addHistory gives a prompt the messages before it. The session uses them only where it lacks them.
func addHistory(p *keel.Prompt, earlier []uiMessage) error {
	var history []events.Message
	var instructions []string
	for _, m := range earlier {
		switch m.Role {
		case "system":
			instructions = append(instructions, textOf(m.Parts))
		case "assistant":
			history = append(history, m.asAssistant()...)
		default:
			said, err := m.asUser()
			if err != nil {
				return err
			}
			history = append(history, said)
		}
	}
	p.History, p.Instructions = doors.History(history), strings.Join(instructions, "\n\n")
	return nil
}

func textOf(parts []part) string {
	var texts []string
	for _, p := range parts {
		if p.Type == textPart {
			texts = append(texts, p.Text)
		}
	}
	return strings.Join(texts, "\n\n")
}

func (m uiMessage) asUser() (events.Message, error) {
	said := events.Message{Role: events.RoleUser, Text: textOf(m.Parts)}
	for _, p := range m.Parts {
		if p.Type != filePart {
			continue
		}
		file, err := doors.Attachment(p.Filename, p.URL)
		if err != nil {
			return said, err
		}
		file.MediaType = cmp.Or(p.MediaType, file.MediaType)
		said.Attachments = append(said.Attachments, file)
	}
	return said, nil
}

// asAssistant returns a message for each step, and one for each result.
func (m uiMessage) asAssistant() (messages []events.Message) {
	for _, step := range m.steps() {
		said := events.Message{Role: events.RoleAssistant, Text: textOf(step)}
		var results []events.Message
		for _, p := range step {
			if p.ToolCallID == "" {
				continue
			}
			// Some providers take only short ids of plain characters.
			id := "call_" + naming.Digest(p.ToolCallID)
			said.ToolCalls = append(said.ToolCalls, events.NewToolCall(id, cmp.Or(p.ToolName, strings.TrimPrefix(p.Type, "tool-")), string(p.Input)))
			if p.State == outputAvailable || p.State == outputError {
				results = append(results, events.Message{Role: events.RoleTool, CallID: id, Text: cmp.Or(p.ErrorText, p.output()), Failed: p.State == outputError})
			}
		}
		messages = append(append(messages, said), results...)
	}
	return messages
}

// steps returns the parts of each step. There is always at least one.
func (m uiMessage) steps() [][]part {
	steps := [][]part{nil}
	for _, p := range m.Parts {
		if p.Type == stepPart {
			steps = append(steps, nil)
		} else {
			steps[len(steps)-1] = append(steps[len(steps)-1], p)
		}
	}
	return steps
}

func (m uiMessage) lastStep() []part {
	steps := m.steps()
	return steps[len(steps)-1]
}

// answers returns the page's answers to the message's last step, which is the only one that can wait.
func (m uiMessage) answers() (answers []doors.Answer) {
	for _, p := range m.lastStep() {
		id := strings.TrimPrefix(p.ToolCallID, answerPrefix)
		switch {
		case p.State == approvalResponded:
			answers = append(answers, doors.Answer{ID: p.Approval.ID, Verdict: true, Approved: p.Approval.Approved, Reason: p.Approval.Reason})
		case p.ProviderExecuted:
		case p.State == outputAvailable:
			answers = append(answers, doors.Answer{ID: id, Output: p.output()})
		case p.State == outputError:
			answers = append(answers, doors.Answer{ID: id, Error: cmp.Or(p.ErrorText, "the tool failed")})
		}
	}
	return answers
}

// output returns a tool's output for the model: a string as it is, and any other value as JSON.
func (p part) output() string {
	var plain string
	if err := json.Unmarshal(p.Output, &plain); err != nil {
		return string(p.Output)
	}
	return plain
}
