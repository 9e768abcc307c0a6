package chat

import (
	"cmp"
	"fmt"
	"iter"
	"net/http"
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/doors/openai"
	"github.com/keel-agents/keel/host/internal/httpapi"
)

// completion is the answer to one request, as it is being made.
type completion struct {
	request    *openai.Request
	id, run    string
	created    int64
	consoleURL string

	// spoken is the attempt whose text was last streamed, and streamed says that anything was.
	spoken   int
	streamed bool
	// approvals is the ids of those that have been mentioned, and waiting says that the run is paused for one.
	approvals []string
	waiting   bool
	// over says that the completion has had its end, or its error.
	over bool
}

// ending is how a completion ends.
type ending struct {
	// text is a question to add. result, if set, is the answer in place of the model's text.
	text, result string
	calls        []toolCall
	reason       string
	usage        events.Usage
	failure      *openai.Error
}

// isAbandoned reports whether a client that has hung up wants the run stopped. One with a key can come
// back, as an SDK does by itself until it has a piece of the answer. And an approval may outlast any connection.
func (c *completion) isAbandoned() bool {
	return !c.over && !c.waiting && !c.request.HasKey() && (c.streamed || !c.request.FromSDK())
}

// end returns the ending that an update makes, or nil if the completion goes on.
func (c *completion) end(u doors.Update) (end *ending) {
	switch u.Kind {
	case doors.Paused:
		end = c.pause(u)
	case doors.Ended:
		end = endOfRun(u)
	}
	c.waiting, c.over = u.Kind == doors.Paused, end != nil
	return end
}

// pause ends a completion with the client's calls, or with a question. In a session, the next message answers
// that. Without one, only a call's id can lead back to the run, so the question is a call too.
func (c *completion) pause(u doors.Update) *ending {
	end := &ending{reason: "stop", usage: u.Usage}
	for _, w := range u.Waits {
		if w.Kind == doors.ClientTool || w.Kind == doors.Question && c.request.Session == "" {
			name, arguments := w.AsCall()
			call := toolCall{Index: len(end.calls), ID: w.ID, Type: "function"}
			call.Function.Name, call.Function.Arguments = name, string(arguments)
			end.calls, end.reason = append(end.calls, call), "tool_calls"
		}
	}
	question, asks := openai.FirstQuestion(u.Waits)
	switch {
	case asks && (end.calls == nil || c.request.Session == ""):
		end.text = question.Asking()
	case end.calls == nil:
		return nil
	}
	return end
}

func endOfRun(u doors.Update) *ending {
	end := &ending{reason: "stop", result: string(u.End.Result), usage: u.Usage}
	switch {
	case u.Cut() == events.FinishLength:
		end.reason = "length"
	case u.Cut() == events.FinishFiltered:
		end.reason = "content_filter"
	case u.End.Status != events.StatusCompleted:
		end.failure = new(openai.Failure(u.End))
	}
	return end
}

// whole answers once the completion has ended.
func (c *completion) whole(w http.ResponseWriter, updates iter.Seq2[doors.Update, error]) error {
	var said, thought doors.Transcript
	var end *ending
	for u, err := range updates {
		if err != nil {
			return err
		}
		said.Add(u)
		switch u.Kind {
		case doors.Reasoning:
			thought.Add(doors.Update{Kind: doors.Text, At: u.At, Text: u.Text})
		case doors.Void:
			thought.Add(u)
		}
		end = c.end(u)
		if end != nil {
			break
		}
	}
	if end.failure != nil {
		return openai.WriteFailure(w, *end.failure)
	}
	content := said.String()
	if content != "" && end.text != "" {
		content += "\n\n"
	}
	m := message{Role: "assistant", Reasoning: thought.String(), ToolCalls: end.calls}
	content = cmp.Or(end.result, content+end.text)
	if content != "" || end.calls == nil {
		m.Content = &content
	}
	answer := c.object("chat.completion", choice{Message: &m, FinishReason: &end.reason})
	answer.Usage = usageOf(end.usage)
	return httpapi.WriteJSON(w, http.StatusOK, answer)
}

// stream sends chunks until the completion ends, or a chunk with an error.
func (c *completion) stream(w http.ResponseWriter, r *http.Request, updates iter.Seq2[doors.Update, error], withUsage bool) {
	s := httpapi.OpenStream(w, r)
	defer s.Close()
	send := func(d delta, reason *string) {
		s.Send("", c.object(chunkObject, choice{Delta: &d, FinishReason: reason}))
	}
	send(delta{Role: "assistant"}, nil)
	// The model may put a structured answer in a code fence, or get it wrong at first, so that is sent only once it is valid.
	holdsText := c.request.Schema != nil
	for u, err := range updates {
		if err != nil {
			s.Send("", openai.ErrorBody{Error: openai.Broken(r.Context(), err)})
			return
		}
		if u.Kind == doors.Void && u.Text != "" && !holdsText {
			c.over = true
			s.Send("", openai.ErrorBody{Error: openai.Voided(c.run, "GET /v1/responses/"+c.run+" has its answer")})
			return
		}
		end := c.end(u)
		if end == nil {
			if d := c.deltaOf(u, holdsText); d.Content != "" || d.Reasoning != "" {
				c.streamed = true
				send(d, nil)
			}
			continue
		}
		if end.failure != nil {
			s.Send("", openai.ErrorBody{Error: *end.failure})
			return
		}
		last := delta{Content: c.say(-1, end.text), ToolCalls: end.calls}
		if holdsText && u.Kind == doors.Ended {
			last.Content = cmp.Or(end.result, u.End.Output)
		}
		if last.Content != "" || last.ToolCalls != nil {
			send(last, nil)
		}
		send(delta{}, &end.reason)
		if withUsage {
			total := c.object(chunkObject)
			total.Usage = usageOf(end.usage)
			s.Send("", total)
		}
		s.SendText("[DONE]")
		return
	}
}

// deltaOf shows the agent's own calls and approvals as reasoning. A client would try to run what is in tool_calls.
func (c *completion) deltaOf(u doors.Update, holdsText bool) (d delta) {
	switch {
	case u.Kind == doors.Text && !holdsText:
		d.Content = c.say(u.At, u.Text)
	case u.Kind == doors.Reasoning:
		d.Reasoning = u.Text
	case u.Kind == doors.Called && !u.Call.ByCaller():
		d.Reasoning = fmt.Sprintf("\n\nCalling %s.\n\n", u.Call.Name)
	case u.Kind == doors.Paused:
		for _, w := range u.Waits {
			if !slices.Contains(c.approvals, w.ID) {
				c.approvals = append(c.approvals, w.ID)
				d.Reasoning += fmt.Sprintf("The call of %s waits for approval: %s\n\n", w.Name, c.linkTo(w.Run))
			}
		}
	}
	return d
}

// say returns a piece of an attempt's text, with a blank line before it if another's came before.
func (c *completion) say(attempt int, piece string) string {
	if piece == "" {
		return ""
	}
	if c.spoken != 0 && c.spoken != attempt {
		piece = "\n\n" + piece
	}
	c.spoken = attempt
	return piece
}

func (c *completion) linkTo(run string) string {
	if c.consoleURL == "" {
		return "kctl approve " + run
	}
	return c.consoleURL + "/#/runs/" + run
}

const chunkObject = "chat.completion.chunk"

func (c *completion) object(kind string, choices ...choice) object {
	return object{ID: c.id, Object: kind, Created: c.created, Model: c.request.Agent, Choices: append([]choice{}, choices...)}
}

// object is a completion, or a chunk of one.
type object struct {
	ID      string   `json:"id"`
	Object  string   `json:"object"`
	Created int64    `json:"created"`
	Model   string   `json:"model"`
	Choices []choice `json:"choices"`
	Usage   *usage   `json:"usage,omitempty"`
}

type choice struct {
	Index        int       `json:"index"`
	Message      *message  `json:"message,omitempty"`
	Delta        *delta    `json:"delta,omitempty"`
	Logprobs     *struct{} `json:"logprobs"`
	FinishReason *string   `json:"finish_reason"`
}

type message struct {
	Role      string     `json:"role"`
	Content   *string    `json:"content"`
	Refusal   *string    `json:"refusal"`
	Reasoning string     `json:"reasoning_content,omitempty"`
	ToolCalls []toolCall `json:"tool_calls,omitempty"`
}

type delta struct {
	Role      string     `json:"role,omitempty"`
	Content   string     `json:"content,omitempty"`
	Reasoning string     `json:"reasoning_content,omitempty"`
	ToolCalls []toolCall `json:"tool_calls,omitempty"`
}

type toolCall struct {
	Index    int    `json:"index"`
	ID       string `json:"id"`
	Type     string `json:"type"`
	Function struct {
		Name      string `json:"name"`
		Arguments string `json:"arguments"`
	} `json:"function"`
}

type usage struct {
	Prompt     int `json:"prompt_tokens"`
	Completion int `json:"completion_tokens"`
	Total      int `json:"total_tokens"`
	Details    struct {
		Cached int `json:"cached_tokens"`
	} `json:"prompt_tokens_details"`
}

func usageOf(u events.Usage) *usage {
	shown := &usage{Prompt: u.Input, Completion: u.Output, Total: u.Input + u.Output}
	shown.Details.Cached = u.Cached
	return shown
}
