package llm

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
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

var staleState = regexp.MustCompile(`(?i)encrypted.content|thought.signature|signature.*thinking|thinking.*signature|item .*reasoning.* without its required`)

// RetryWithoutState calls generate. If the service rejects the model's opaque
// state, as it does after a change of account, it calls generate once more without
// that state. The session could never go on otherwise.
func (s *Service) RetryWithoutState(ctx context.Context, req providers.Request, generate providers.Func) (events.LLMResponse, error) {
	res, err := generate(ctx, req)
	failure, ok := errors.AsType[*providers.Error](err)
	hasOwnState := func(m events.Message) bool {
		_, own := LoadState[json.RawMessage](s.Origin(req.Model), m)
		return own
	}
	if !ok || failure.Status != http.StatusBadRequest || !staleState.MatchString(failure.Message) ||
		!slices.ContainsFunc(req.Messages, hasOwnState) {
		return res, err
	}
	req.Messages = slices.Clone(req.Messages)
	for i := range req.Messages {
		req.Messages[i].Opaque = nil
	}
	return generate(ctx, req)
}
