package openai

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// Begin does what a request asks: it answers waiting calls, or starts a run. It returns the run
// to follow, and from where. A repeat of the request returns the same.
func (r *Request) Begin(ctx context.Context, c *auth.Client) (run string, from doors.From, err error) {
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
		if _, _, err := doors.Settle(ctx, c, r.answers); err != nil {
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
		return "", from, Invalid("the conversation must end with a user's message, or with the results of calls")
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
		return "", doors.From{}, Invalid("model is missing; it is an agent's name, and /v1/models lists those")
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
	p := keel.Prompt{Session: r.Session}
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

// identify returns the id of the prompt, or of the question that it answers. It is the same for a repeat of the request.
func (r *Request) identify(ctx context.Context, c *auth.Client, p keel.Prompt) (string, error) {
	name := r.digest
	if r.key != "" {
		name = naming.Digest(r.Agent, r.Session, r.key)
	}
	id, err := r.recall(ctx, c, name, p)
	if id != "" || err != nil {
		return id, err
	}
	id, err = r.question(ctx, c, p)
	switch {
	case err != nil:
		return "", err
	case id == "" && r.key != "":
		return r.key, nil
	case id == "":
		id = rand.Text()
	}
	if r.key == "" && !r.FromSDK() {
		return id, nil // No repeat of it could be told from a new request.
	}
	// Before the prompt is stored, or a kill between the two would let the repeat start a second run.
	return id, c.SaveRequest(ctx, name, id)
}

// repeatWindow is how long after a run's end an SDK's retry is taken for a repeat of the request that started it.
// The SDKs wait 10 minutes for an answer. A later retry is of a new request, whose first try never arrived.
const repeatWindow = 15 * time.Minute

// recall returns the id that the request had when it was first received, or "".
func (r *Request) recall(ctx context.Context, c *auth.Client, name string, p keel.Prompt) (string, error) {
	if !r.MayBeRepeat() || r.key != "" && (!r.AnswersInText || r.Session == "") {
		return "", nil // A key is the prompt's id, unless the message may be an answer.
	}
	id, err := c.SavedRequest(ctx, name)
	if id == "" || r.key != "" {
		return id, err
	}
	run, isQuestion := doors.RunOf(id)
	if !isQuestion {
		run = cmp.Or(p.Caller, c.Caller()).Owner().RefOf(r.Agent, p.Session, id).Run
	}
	earlier, err := c.Run(ctx, run)
	if err == nil && !earlier.Ended.IsZero() && time.Since(earlier.Ended) > repeatWindow {
		return "", nil
	}
	return id, ignore(err, keel.ErrUnknownRun)
}

// question returns the id of the question that a message answers, or "". If the user has
// gone back to before the question, it cancels the run that asked, which would block the session.
func (r *Request) question(ctx context.Context, c *auth.Client, p keel.Prompt) (string, error) {
	if !r.AnswersInText {
		return "", nil
	}
	active, err := doors.Active(ctx, c, r.Agent, p.Session)
	if active == "" {
		return "", err
	}
	run, err := doors.Look(ctx, c, active)
	asked, found := FirstQuestion(run.Waits)
	if !found {
		return "", ignore(err, keel.ErrUnknownRun)
	}
	if r.key != "" {
		_, err := c.Ended(ctx, run.RefOf(r.Agent, p.Session, r.key).Run)
		if !errors.Is(err, keel.ErrUnknownRun) {
			return "", err // It repeats a prompt.
		}
	}
	answers := p.Text != run.Input
	if r.resends() {
		answers = len(p.History) > 0 && strings.Contains(p.History[len(p.History)-1].Text, strings.TrimSpace(asked.Question))
	}
	if answers {
		return asked.ID, nil
	}
	return "", ignore(c.Cancel(ctx, active, keel.Verdict{Reason: "its user went back to before its question"}), keel.ErrEnded)
}

// FirstQuestion returns the first of the waits that is a question.
func FirstQuestion(waits []doors.Wait) (doors.Wait, bool) {
	for _, w := range waits {
		if w.Kind == doors.Question {
			return w, true
		}
	}
	return doors.Wait{}, false
}

// WithoutVoid leaves out the attempts that are known to be void, of which [doors.Snapshot] has a list. Neither API
// can take text back, so a stream ends with an error at a void attempt, and its replay must not do so again.
func WithoutVoid(updates iter.Seq2[doors.Update, error], void []int) iter.Seq2[doors.Update, error] {
	return func(yield func(doors.Update, error) bool) {
		for u, err := range updates {
			if (u.Kind == doors.Text || u.Kind == doors.Reasoning) && slices.Contains(void, u.At) {
				continue
			}
			if u.Kind == doors.Void && slices.Contains(void, u.Of) {
				u.Text, u.Sent = "", false
			}
			if !yield(u, err) {
				return
			}
		}
	}
}

// Follow is [doors.Follow] for the run that [Request.Begin] returned.
func (r *Request) Follow(ctx context.Context, c *auth.Client, run string, from doors.From) iter.Seq2[doors.Update, error] {
	if !r.MayBeRepeat() {
		return doors.Follow(ctx, c, run, from)
	}
	now, _ := doors.Look(ctx, c, run) // Following it meets the same error.
	return WithoutVoid(doors.Follow(ctx, c, run, from), now.Void)
}

// AsFunction returns the call that a client makes to answer a wait, which is not an approval.
func AsFunction(w doors.Wait) (name, arguments string) {
	if w.Kind == doors.ClientTool {
		return w.Name, string(w.Arguments)
	}
	question, _ := json.Marshal(events.Question{Text: w.Question, Options: w.Options, Schema: w.Schema}) // It came from JSON.
	return "ask_user", string(question)
}

// AnswerID identifies one request's part of a run, which is what [Request.Begin] returned.
func AnswerID(run string, from doors.From) string {
	if from == (doors.From{}) {
		return run
	}
	return fmt.Sprintf("%s_%d_%d", run, from.After, from.Settled)
}
