package llm

import (
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// NoAnswer follows the reasoning of a silent message, since no service takes
// reasoning that leads to nothing.
const NoAnswer = "(no answer)"

// Silent reports whether an assistant message has neither text nor calls.
func Silent(m events.Message) bool { return Blank(m.Text) && len(m.ToolCalls) == 0 }

// The forms that suit every vendor.
var (
	portableID   = regexp.MustCompile(`^[\w-]{1,40}$`)
	portableName = regexp.MustCompile(`^[a-zA-Z_][\w-]{0,63}$`)
	unportable   = regexp.MustCompile(`[^\w-]`)
)

// History returns a copy of messages that any service accepts, whichever made
// them. Ids are unique, names and arguments are valid, the only silent messages
// left hold origin's own reasoning, and the only attachments left are of the
// media types that the service takes. Later messages do not change earlier ones,
// which keeps the prefix cached.
func History(messages []events.Message, origin Origin, takes func(mediaType string) bool) ([]events.Message, error) {
	history := make([]events.Message, 0, len(messages))
	usedIDs := map[string]bool{}
	var unanswered []events.ToolCall
	for i, m := range messages {
		switch m.Role {
		case events.RoleUser:
			var err error
			m, err = portablePrompt(m, takes, i == len(messages)-1)
			if err != nil {
				return nil, err
			}
		case events.RoleAssistant:
			if Silent(m) {
				if _, own := LoadState[json.RawMessage](origin, m); !own {
					continue
				}
			}
			m.ToolCalls = slices.Clone(m.ToolCalls)
			for j, call := range m.ToolCalls {
				m.ToolCalls[j] = portableCall(call, usedIDs)
			}
			unanswered = m.ToolCalls
		case events.RoleTool:
			if len(unanswered) == 0 {
				return nil, Rejected("message %d is the result of no tool call", i)
			}
			m.CallID, m.Name, unanswered = unanswered[0].CallID, unanswered[0].Name, unanswered[1:]
			if Blank(m.Text) {
				m.Text = "(no output)"
			}
		default:
			return nil, Rejected("message %d has the role %q, not user, assistant or tool", i, m.Role)
		}
		history = append(history, m)
	}
	return history, nil
}

func portableCall(call events.ToolCall, usedIDs map[string]bool) events.ToolCall {
	id, name := call.CallID, call.Name
	for !portableID.MatchString(id) || usedIDs[id] {
		id = "call_" + naming.Digest(id, fmt.Sprint(len(usedIDs)))
	}
	usedIDs[id] = true
	if !portableName.MatchString(name) {
		name = text.Prefix("_"+unportable.ReplaceAllString(name, "_"), 64)
	}
	return events.NewToolCall(id, name, string(call.Arguments))
}

// portablePrompt moves text attachments into the text. A file that the service
// cannot take fails a new prompt; in an old one it leaves a note, so that the
// session can go on.
func portablePrompt(m events.Message, takes func(string) bool, isNew bool) (events.Message, error) {
	var paragraphs []string
	if !Blank(m.Text) {
		paragraphs = append(paragraphs, m.Text)
	}
	var files []events.Attachment
	for _, a := range m.Attachments {
		a.MediaType, a.Name = mediaType(a), cmp.Or(a.Name, "attachment")
		if takes(a.MediaType) {
			files = append(files, a)
			continue
		}
		content, err := text.Decode(a.Data)
		switch {
		case err == nil && !IsImageOrPDF(a.MediaType):
			paragraphs = append(paragraphs, fmt.Sprintf("<attachment name=%q>\n%s\n</attachment>", a.Name, content))
		case isNew:
			return m, Rejected("the attachment %q is %s, which this provider does not take", a.Name, a.MediaType)
		default:
			paragraphs = append(paragraphs, fmt.Sprintf("[The attachment %q is %s, which you cannot read.]", a.Name, a.MediaType))
		}
	}
	m.Text, m.Attachments = strings.Join(paragraphs, "\n\n"), files
	if m.Text == "" && len(files) == 0 {
		m.Text = "(empty)"
	}
	return m, nil
}
