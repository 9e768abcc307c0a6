package llm

import (
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strconv"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// NoAnswer follows the reasoning of a silent message, since no service takes
// reasoning that leads to nothing.
const NoAnswer = "(no answer)"

// Silent reports whether an assistant message has neither text nor calls.
func Silent(m events.Message) bool { return Blank(m.Text) && len(m.ToolCalls) == 0 }

// portableID is the form of a call's id that suits every vendor but Mistral.
var portableID = regexp.MustCompile(`^[\w-]{1,40}$`)

// What a history gets where a service demands a message that it lacks.
const (
	noResult     = "(no result: the call was interrupted)"
	goOn         = "(continue)"
	resultsNoted = "(results received)"
)

// History returns a copy of messages that any service accepts, whichever made them.
//
// It begins and ends on the user's side, and no two assistant messages are neighbours. Each
// call has a unique id, a valid name and arguments, and one result directly after its turn.
// The only silent messages left hold origin's own reasoning, and the only attachments are
// within media. Later messages do not change earlier ones, which keeps the prefix cached,
// unless they bring more images than the service takes.
func History(messages []events.Message, origin Origin, media Media) ([]events.Message, error) {
	var history []events.Message
	usedIDs := map[string]bool{}
	for i := 0; i < len(messages); i++ {
		m := messages[i]
		switch m.Role {
		case events.RoleUser:
			prompt, err := portablePrompt(m, media, m.IsPrompt() && i == len(messages)-1)
			if err != nil {
				return nil, err
			}
			history = append(history, prompt)
		case events.RoleAssistant:
			if Silent(m) {
				if _, own := LoadState[json.RawMessage](origin, m); !own {
					continue
				}
			}
			results := leadingResults(messages[i+1:])
			history = append(endWithUser(history), portableTurn(m, results, usedIDs)...)
			i += len(results)
		case events.RoleTool:
			history = append(history, strayResult(m))
		default:
			return nil, Rejected("message %d has the role %q, not user, assistant or tool", i, m.Role)
		}
	}
	media.fitImages(history)
	return endWithUser(history), nil
}

// endWithUser adds a user message unless it is the assistant's turn.
func endWithUser(history []events.Message) []events.Message {
	if len(history) > 0 && history[len(history)-1].Role != events.RoleAssistant {
		return history
	}
	return append(history, events.Message{Role: events.RoleUser, Text: goOn})
}

func leadingResults(messages []events.Message) []events.Message {
	if end := slices.IndexFunc(messages, func(m events.Message) bool { return m.Role != events.RoleTool }); end >= 0 {
		return messages[:end]
	}
	return messages
}

// portableTurn returns an assistant message, and then a result for each of its calls.
func portableTurn(m events.Message, results []events.Message, usedIDs map[string]bool) []events.Message {
	made, left := m.ToolCalls, slices.Clone(results)
	m.ToolCalls = slices.Clone(made)
	turn := []events.Message{m}
	for i, call := range made {
		// Ids may be missing or repeated, and then the order decides.
		at := slices.IndexFunc(left, func(r events.Message) bool { return r.CallID == call.CallID })
		if at < 0 {
			at = slices.IndexFunc(left, func(r events.Message) bool {
				return len(results) == len(made) || !slices.ContainsFunc(made, func(c events.ToolCall) bool { return c.CallID == r.CallID })
			})
		}
		result := events.Message{Role: events.RoleTool, Text: noResult}
		if at >= 0 {
			result = left[at]
			left = slices.Delete(left, at, at+1)
		}
		if Blank(result.Text) {
			result.Text = "(no output)"
		}
		m.ToolCalls[i] = portableCall(call, usedIDs)
		result.CallID, result.Name = m.ToolCalls[i].CallID, m.ToolCalls[i].Name
		turn = append(turn, result)
	}
	for _, result := range left {
		turn = append(turn, strayResult(result))
	}
	return turn
}

// strayResult keeps, as text, a result whose call is not in the turn before it.
func strayResult(m events.Message) events.Message {
	return events.Message{Role: events.RoleUser, Internal: true, Text: fmt.Sprintf("<tool_result name=%q>\n%s\n</tool_result>", m.Name, m.Text)}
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
// cannot take fails a new prompt; in any other message it leaves a note, so that
// the session can go on.
func portablePrompt(m events.Message, media Media, isNew bool) (events.Message, error) {
	texts := []string{m.Text}
	var files []events.Attachment
	for _, a := range m.Attachments {
		a.MediaType, a.Name = mediaType(a), cmp.Or(a.Name, "attachment")
		if media.takes(a.MediaType) {
			files = append(files, a)
			continue
		}
		content, err := text.Decode(a.Data)
		switch {
		case err == nil && a.MediaType != PDF:
			texts = append(texts, fmt.Sprintf("<attachment name=%q>\n%s\n</attachment>", a.Name, content))
		case isNew && a.MediaType == PDF:
			return m, Rejected("the attachment %q is %s, which this model is not known to take (if it does, give it pdf: true under models)", a.Name, PDF)
		case isNew:
			return m, Rejected("the attachment %q is %s, which this provider does not take (send it as text, PNG or JPEG)", a.Name, a.MediaType)
		default:
			texts = append(texts, fmt.Sprintf("[The attachment %q is %s, which you cannot read.]", a.Name, a.MediaType))
		}
	}
	m.Text, m.Attachments = paragraphs(texts...), files
	if m.Text == "" && len(files) == 0 {
		m.Text = "(empty)"
	}
	return m, nil
}

// Alternate returns a [History] whose roles alternate, as many chat templates demand. It puts an
// assistant message before a user's that follows a tool's result or an unanswered prompt. It
// joins two user messages instead if the second is Keel's own or steers the turn, or if join is set.
func Alternate(history []events.Message, join bool) []events.Message {
	var alternating []events.Message
	for i, m := range history {
		switch {
		case i == 0 || m.Role != events.RoleUser || history[i-1].Role == events.RoleAssistant:
		case history[i-1].Role == events.RoleTool:
			alternating = append(alternating, events.Message{Role: events.RoleAssistant, Text: resultsNoted})
		case m.Internal || m.Steering || join:
			last := &alternating[len(alternating)-1]
			last.Text, last.Attachments = paragraphs(last.Text, m.Text), slices.Concat(last.Attachments, m.Attachments)
			continue
		default:
			alternating = append(alternating, events.Message{Role: events.RoleAssistant, Text: NoAnswer})
		}
		alternating = append(alternating, m)
	}
	return alternating
}

// Origin identifies one model of one service. Signed or encrypted reasoning goes
// back only to the origin that made it.
type Origin string

// Origin returns the identity of a model of the service.
func (s *Service) Origin(model string) Origin {
	return Origin(s.protocol + ":" + naming.Digest(s.base.Scheme, s.base.Host, s.base.Path, model))
}

// savedState is the data of an [events.Opaque].
type savedState[T any] struct {
	// Of is the fingerprint of the answer. If a hook or a fork edits the answer, the
	// state is not sent, since it would bring the old text back.
	Of    string `json:"of"`
	State T      `json:"state"`
}

func fingerprint(m events.Message) string {
	return naming.Digest(m.Text, strconv.Itoa(len(m.ToolCalls)))
}

// SaveState wraps the state that must go back with a response, for storing with it.
func SaveState[T any](origin Origin, res events.LLMResponse, state T) *events.Opaque {
	return &events.Opaque{Origin: string(origin), Data: JSON(savedState[T]{fingerprint(res.Message()), state})}
}

// LoadState returns a message's state, unless it has none, another origin made it,
// or the message's text or number of calls has changed since.
func LoadState[T any](origin Origin, m events.Message) (state T, ok bool) {
	if m.Opaque == nil || m.Opaque.Origin != string(origin) {
		return state, false
	}
	var data savedState[T]
	err := json.Unmarshal(m.Opaque.Data, &data)
	if err != nil || data.Of != fingerprint(m) {
		return state, false
	}
	return data.State, true
}
