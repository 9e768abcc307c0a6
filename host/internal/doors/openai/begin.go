package openai

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/internal/text"
)

// Begin does what a request asks: it answers waiting calls, or starts a run. It returns the run
// to follow, and from where. A repeat of the request returns the same.
func (r *Request) Begin(ctx context.Context, c *auth.Client) (run string, from doors.From, err error) {
	if err := r.recognizeUI(ctx, c); err != nil {
		return "", from, err
	}
	if r.task != "" {
		r.Session, r.Follows, r.Tools, r.answers = "", "", nil, nil
	}
	hasPrompt := len(r.messages) > 0 && r.messages[len(r.messages)-1].Role == events.RoleUser
	answersRun := slices.ContainsFunc(r.answers, func(a doors.Answer) bool {
		_, ours := doors.RunOf(a.ID)
		return ours
	})
	switch {
	case answersRun && !hasPrompt:
		return doors.Settle(ctx, c, r.answers)
	case answersRun && r.Session != "":
		// The message does not depend on those results, whose run may have expired long ago.
		if _, _, err := doors.Settle(ctx, c, r.answers); ignore(err, keel.ErrUnknownRun) != nil {
			return "", from, err
		}
		if r.Follows != "" || !r.resends() {
			r.messages = r.messages[r.firstOfPrompt():] // The session has the calls and their results.
		}
	case !hasPrompt && r.endsWithResultOfItsOwnCall():
		// Another model began the conversation, so no run waits for these results.
		r.messages = append(r.messages, events.Message{Role: events.RoleUser, Text: "Go on from the results of those calls."})
	case !hasPrompt && len(r.answers) > 0:
		return "", from, doors.ErrNoWait
	case !hasPrompt:
		return "", from, doors.Invalid("the conversation must end with a user's message, or with the results of calls")
	}
	return r.send(ctx, c)
}

func (r *Request) endsWithResultOfItsOwnCall() bool {
	if len(r.messages) == 0 {
		return false
	}
	id := r.messages[len(r.messages)-1].CallID
	return slices.ContainsFunc(r.messages, func(m events.Message) bool {
		return slices.ContainsFunc(m.ToolCalls, func(call events.ToolCall) bool { return call.CallID == id })
	})
}

// resends reports whether the messages repeat the conversation, and are not only what is new in it.
func (r *Request) resends() bool {
	return r.whole || slices.ContainsFunc(r.messages[:r.firstOfPrompt()], events.Message.IsPrompt)
}

// firstOfPrompt returns the index of the first of the user's messages that the conversation ends with.
func (r *Request) firstOfPrompt() int {
	first := len(r.messages)
	for first > 0 && r.messages[first-1].Role == events.RoleUser {
		first--
	}
	return first
}

// send passes on the user's last message: as a prompt, or as the answer to a question.
func (r *Request) send(ctx context.Context, c *auth.Client) (string, doors.From, error) {
	if r.Agent == "" {
		return "", doors.From{}, doors.Invalid("model is missing; it is an agent's name, and /v1/models lists those")
	}
	if err := c.RequireOnAgent(auth.Converse, r.Agent); err != nil {
		return "", doors.From{}, err
	}
	p := r.prompt(c)
	id, err := r.identify(ctx, c, p)
	if err != nil {
		return "", doors.From{}, err
	}
	if _, isQuestion := doors.RunOf(id); isQuestion && id != r.key {
		return doors.Settle(ctx, c, []doors.Answer{{ID: id, Output: p.Text}})
	}
	p.ID = id
	regenerates, err := r.regeneratesFirst(ctx, c, p)
	if err != nil {
		return "", doors.From{}, err
	}
	if regenerates {
		p.History = []events.Message{}
	}
	ref, err := doors.Start(ctx, c, r.Agent, p)
	return ref.Run, doors.From{}, err
}

func (r *Request) prompt(c *auth.Client) keel.Prompt {
	p := keel.Prompt{Session: r.Session, TraceParent: r.trace}
	p.Follows, p.Instructions = r.Follows, strings.Join(r.instructions, "\n\n")
	p.ClientTools, p.OutputSchema, p.Labels = r.Tools, r.Schema, r.Labels
	if r.Follows != "" && r.Owner != c.Caller().Owner() {
		p.Caller = r.Owner.Caller() // Only an operator may, and it may go on with anyone's run.
	}
	if r.task != "" {
		p.Tools, p.Skills, p.Labels = []string{}, []string{}, map[string]string{"task": text.Line(r.task, 100)}
	}
	first := r.firstOfPrompt()
	if r.resends() || r.Session == "" {
		first = len(r.messages) - 1
	}
	// Of only what is new to a session, several messages are one prompt. As a history they would branch it.
	var texts []string
	for _, m := range r.messages[first:] {
		texts, p.Attachments = append(texts, m.Text), append(p.Attachments, m.Attachments...)
	}
	p.Text = strings.Join(texts, "\n\n")
	if r.resends() || r.Session == "" || r.Follows != "" {
		p.History = doors.History(r.messages[:first])
	}
	return p
}

// regeneratesFirst reports whether a lone message repeats the only one that its session has had.
// Any other is new, since a client may send only what is new.
func (r *Request) regeneratesFirst(ctx context.Context, c *auth.Client, p keel.Prompt) (bool, error) {
	if !r.AnswersInText || p.Session == "" || p.History != nil {
		return false, nil
	}
	info, err := c.SessionInfo(ctx, r.Agent, c.Caller().Owner(), p.Session)
	if err != nil || info.TurnCount != 1 || info.ActiveRun != "" {
		return false, ignore(err, keel.ErrUnknownSession)
	}
	session, err := c.Session(ctx, r.Agent, c.Caller().Owner(), p.Session)
	return len(session.Turns) == 1 && session.Turns[0].Input == p.Text, ignore(err, keel.ErrUnknownSession)
}

func ignore(err, harmless error) error {
	if errors.Is(err, harmless) {
		return nil
	}
	return err
}
