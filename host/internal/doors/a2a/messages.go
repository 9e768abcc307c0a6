package a2a

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/a2aproject/a2a-go/v2/a2a"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors"
)

// accept starts the run of a message, or gives its answers to the task that it names. It returns the run to follow.
func (h *handler) accept(req *a2a.SendMessageRequest) (doors.Snapshot, error) {
	switch m := req.Message; {
	case m == nil || m.ID == "" || len(m.Parts) == 0 || slices.Contains(m.Parts, nil):
		return doors.Snapshot{}, doors.Invalid("the request needs a message with a messageId and parts")
	case req.Config != nil && req.Config.PushConfig != nil:
		return doors.Snapshot{}, errNoPush()
	case m.TaskID != "":
		return h.answer(m)
	}
	p, err := promptOf(req)
	if err != nil {
		return doors.Snapshot{}, err
	}
	ref, err := doors.Start(h.ctx, h.client, h.agent, p)
	return doors.Snapshot{Ref: ref, Input: p.Text, Status: events.StatusQueued}, err
}

// promptOptions is what a request may have in its metadata, for which the protocol has no fields.
type promptOptions struct {
	OutputSchema json.RawMessage     `json:"keel/output_schema"`
	ClientTools  []events.ClientTool `json:"keel/client_tools"`
}

func promptOf(req *a2a.SendMessageRequest) (p keel.Prompt, err error) {
	options, err := decode[promptOptions](req.Metadata)
	if err != nil {
		return p, doors.Invalid("the metadata keel/client_tools must be a list of {name, description, parameters}")
	}
	p.ID, p.Session, p.OutputSchema, p.ClientTools = req.Message.ID, req.Message.ContextID, doors.UnlessNull(options.OutputSchema), options.ClientTools
	p.Text = textOf(req.Message)
	for _, part := range req.Message.Parts {
		switch content := part.Content.(type) {
		case a2a.Raw:
			mediaType := cmp.Or(part.MediaType, http.DetectContentType(content))
			p.Attachments = append(p.Attachments, events.Attachment{Name: part.Filename, MediaType: mediaType, Data: content})
		case a2a.URL:
			attachment, err := doors.Attachment(part.Filename, string(content))
			if err != nil {
				return p, err
			}
			p.Attachments = append(p.Attachments, attachment)
		}
	}
	return p, nil
}

// textOf joins a message's text, and its data as JSON.
func textOf(m *a2a.Message) string {
	var texts []string
	for _, part := range m.Parts {
		switch content := part.Content.(type) {
		case a2a.Text:
			texts = append(texts, string(content))
		case a2a.Data:
			data, _ := json.Marshal(content.Value) // It came from JSON.
			texts = append(texts, string(data))
		}
	}
	return strings.Join(texts, "\n\n")
}

// answerPart is a data part that answers the wait with its id.
type answerPart struct {
	ID       string `json:"id"`
	Approved *bool  `json:"approved"`
	Reason   string `json:"reason"`
	// Output is text, or any other JSON.
	Output json.RawMessage `json:"output"`
	Error  string          `json:"error"`
}

// answer takes a message to a task. An approval must be a data part that names its call: text is
// what a model on the other side writes, and never approves.
func (h *handler) answer(m *a2a.Message) (doors.Snapshot, error) {
	run, err := h.look(string(m.TaskID))
	if err != nil {
		return run, err
	}
	if m.ContextID != "" && m.ContextID != run.Session {
		return run, doors.Invalid("the task has another contextId")
	}
	answers, err := answersIn(m)
	if err != nil {
		return run, err
	}
	if answers != nil {
		_, _, err = doors.Settle(h.ctx, h.client, answers)
	} else {
		err = h.answerQuestion(run, m)
	}
	if err != nil {
		return run, err
	}
	return h.look(run.Run)
}

func answersIn(m *a2a.Message) (answers []doors.Answer, _ error) {
	for _, part := range m.Parts {
		if part.Raw() != nil || part.URL() != "" {
			return nil, a2a.NewError(a2a.ErrUnsupportedContentType, "an answer cannot have files; send them in a new task")
		}
		data, _ := part.Data().(map[string]any)
		id, _ := data["id"].(string)
		if _, namesWait := doors.RunOf(id); !namesWait {
			continue
		}
		given, err := decode[answerPart](data)
		if err != nil || given.Approved == nil && given.Output == nil && given.Error == "" {
			return nil, doors.Invalid(`an answer is {"id", "approved": true or false}, {"id", "output"} or {"id", "error"}`)
		}
		answer := doors.Answer{ID: id, Reason: given.Reason, Error: given.Error, Output: string(given.Output)}
		if words, isText := data["output"].(string); isText {
			answer.Output = words
		}
		if given.Approved != nil {
			answer.Verdict, answer.Approved = true, *given.Approved
		}
		answers = append(answers, answer)
	}
	return answers, nil
}

// answerQuestion gives a message's text to the task's one open question. The answer is logged under the
// message's id, so that a repeat cannot answer the next question too.
func (h *handler) answerQuestion(run doors.Snapshot, m *a2a.Message) error {
	for e, err := range h.client.Replay(h.ctx, run.Run) {
		if err != nil {
			return err
		}
		if given, ok := e.Data.(events.AnswerGiven); ok && given.Request == bus.ControlID(run.Run, m.ID) {
			return nil
		}
	}
	questions := slices.DeleteFunc(slices.Clone(run.Waits), func(w doors.Wait) bool { return w.Kind != doors.Question })
	switch {
	case run.End != nil:
		return a2a.NewError(a2a.ErrUnsupportedOperation, "the task has ended; send the message with only its contextId")
	case run.Waits == nil:
		return a2a.NewError(a2a.ErrUnsupportedOperation, "the task waits for no input; to queue a message, send it with only its contextId")
	case len(questions) != 1:
		return doors.Invalid(`text answers only a lone question; send a data part for each wait, such as {"id": %q, "approved": true} or with "output"`, run.Waits[0].ID)
	}
	asker := questions[0].Run // It may be a sub-agent's, or the run that the task's prompt joined.
	for call, err := range h.client.Unanswered(h.ctx, keel.ApprovalFilter{Run: asker}) {
		if err == nil && call.Run == asker && call.Kind == events.KindQuestion {
			err = h.client.Answer(h.ctx, asker, keel.Reply{ID: m.ID, CallID: call.CallID, Output: textOf(m)})
		}
		if err != nil && !errors.Is(err, keel.ErrNotWaiting) { // A copy of the message, or another person, may be sooner.
			return err
		}
	}
	return nil
}

// decode reads a value that the SDK has decoded already, as a T.
func decode[T any](value map[string]any) (decoded T, err error) {
	data, err := json.Marshal(value)
	if err == nil {
		err = json.Unmarshal(data, &decoded)
	}
	return decoded, err
}
