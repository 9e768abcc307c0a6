package agents

import (
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

// What a request is taken to cost, in tokens, until a provider has counted it.
const (
	bytesPerToken    = 3.5
	tokensPerMessage = 12
	tokensPerImage   = 1000
	// A document's bytes are mostly fonts and pictures.
	documentBytesPerToken = 50
)

// memory is what a run's log says of the size of its conversation.
type memory struct {
	// compacted is the run's latest compaction, and keptFrom the first message that
	// it kept, counted from the run's first. One of an earlier turn is below 0.
	compacted *events.ContextCompacted
	keptFrom  int
	// counted is what the provider made of the latest request since then, which had
	// countedAt of the run's messages.
	counted, countedAt int
}

func (s *state) compact(c events.ContextCompacted) {
	s.memory, s.step.overflowed = memory{compacted: &c, keptFrom: len(s.messages) - c.Kept}, false
}

// countedTokens is the provider's latest count and a guess at what came since, or 0.
func (s *state) countedTokens(past *events.View) int {
	switch m := s.memory; {
	case m.counted > 0:
		return m.counted + tokensOf(s.messages[m.countedAt:]...)
	case m.compacted == nil && past.Tokens > 0:
		return past.Tokens + tokensOf(s.messages...)
	default:
		return 0
	}
}

// talk is a conversation from the start of a turn, and where the model's view of it begins.
type talk struct {
	messages []events.Message
	from     int
}

func (s *state) talk(past *events.View) talk {
	t := talk{messages: slices.Concat(past.Messages, s.messages), from: past.Hidden}
	if s.memory.compacted != nil {
		t.from = len(past.Messages) + s.memory.keptFrom
	}
	t.from = min(max(t.from, 0), len(t.messages))
	return t
}

// inView returns the messages from one on. A view that begins in the middle of a
// turn has that turn's prompt first: the model needs its task, and a provider a user's message.
func (t talk) inView(from int) []events.Message {
	return slices.Concat(t.lead(from), t.messages[from:])
}

func (t talk) lead(from int) []events.Message {
	for i := from; i >= 0 && from < len(t.messages); i-- {
		if t.messages[i].IsPrompt() {
			return t.messages[i:min(i+1, from)]
		}
	}
	return nil
}

// cut is a place where a view may begin, and the size of that view.
type cut struct {
	from, messages, tokens int
}

// cuts returns the places that would shorten the view, earliest first. None parts
// a call from its result, and the last keeps what the model has yet to answer.
func (t talk) cuts() []cut {
	var cuts []cut
	shown := len(t.lead(t.from)) + len(t.messages) - t.from
	for i, tokens := len(t.messages)-1, 0; i > t.from; i-- {
		m := t.messages[i]
		if tokens += tokensOf(m); !m.IsPrompt() && m.Role != events.RoleAssistant {
			continue
		}
		lead := t.lead(i)
		if c := (cut{from: i, messages: len(lead) + len(t.messages) - i, tokens: tokens + tokensOf(lead...)}); c.messages < shown {
			cuts = append(cuts, c)
		}
	}
	slices.Reverse(cuts)
	return cuts
}

func tokensOf(messages ...events.Message) (tokens int) {
	for _, m := range messages {
		tokens += tokensIn(m.Size()) + tokensPerMessage*(1+len(m.ToolCalls))
		for _, a := range m.Attachments {
			switch {
			case isImage(a):
				tokens += tokensPerImage
			case a.MediaType == "application/pdf":
				tokens += len(a.Data) / documentBytesPerToken
			default:
				tokens += tokensIn(len(a.Data))
			}
		}
	}
	return tokens
}

// tokensBefore counts what a request has beside its messages.
func tokensBefore(req providers.Request) (tokens int) {
	for _, part := range req.System {
		tokens += tokensIn(len(part))
	}
	for _, tool := range req.Tools {
		tokens += tokensIn(len(tool.Name)+len(tool.Description)+len(tool.Parameters)) + tokensPerMessage
	}
	return tokens
}

func tokensIn(bytes int) int { return int(float64(bytes) / bytesPerToken) }

func bytesIn(tokens int) int { return int(float64(tokens) * bytesPerToken) }
