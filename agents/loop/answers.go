package loop

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/text"
)

// A call can wait for an answer as it can for approval: answer.requested parks it, and answer.given,
// or its timer, brings the run back. Four kinds of call do so.
//
//	ask_user       the loop requests the answer, and makes it the result
//	a client tool  the same; see clienttools.go
//	a long job     the tool's worker requests it once the job has begun; see jobs.go
//	another tool   its worker requests it for a question that the tool asks, and the tool then goes on

// AskUser is the name of the tool that asks a person a question.
const AskUser = "ask_user"

// AskUserSpec returns that tool. It is not among [ToolSpecs], since most agents do not have it.
func AskUserSpec() events.ToolSpec {
	return events.ToolSpec{
		Name: AskUser, InLoop: true, Idempotent: true,
		Description: "Asks the user a question, and waits for the answer. Use it only for what you cannot find out or decide yourself.",
		Parameters: json.RawMessage(`{"type":"object","properties":{"question":{"type":"string","minLength":1,"maxLength":4000},` +
			`"options":{"type":"array","maxItems":20,"items":{"type":"string","minLength":1,"maxLength":500},` +
			`"description":"answers to choose from; the user may give another"}},"required":["question"],"additionalProperties":false}`),
	}
}

// IsAskUser tells the loop's own ask_user from a configured tool of that name.
func IsAskUser(tool events.ToolSpec) bool { return tool.InLoop && tool.Name == AskUser }

// MayAsk reports whether a run has ask_user. Without it no tool may ask a question either, since nobody may be there to answer.
func MayAsk(s *State, agent *PinnedAgent) bool {
	return slices.ContainsFunc(offeredTools(s, agent), IsAskUser)
}

// advanceAnswer returns the next move of a dispatched call that needs an answer or has got one, and otherwise nil.
func advanceAnswer(agent *PinnedAgent, tool events.ToolSpec, c call) Decision {
	switch {
	case c.hasFinalAnswer():
		return appendResult(agent, c.answered())
	case c.given != nil && !c.request.Held:
		return Append{*c.dispatched} // It is delivered to the tool once more, with the answer.
	case c.request != nil:
		return nil
	case tool.Client:
		return Append{c.resultRequest(events.KindClient, tool.Timeout)}
	case IsAskUser(tool):
		request := events.AnswerRequested{CallID: c.CallID, Name: c.Name, Kind: events.KindQuestion}
		_ = json.Unmarshal(c.dispatched.Arguments, &request.Question) // They are valid against the schema.
		return Append{request}
	}
	return nil
}

// defaultResultTimeout is how long a long job or a client tool has to give its result.
const defaultResultTimeout = 24 * time.Hour

// resultRequest has a call wait for a result that someone else works out.
func (c call) resultRequest(kind events.AnswerKind, timeout time.Duration) events.AnswerRequested {
	return events.AnswerRequested{
		CallID: c.CallID, Name: c.Name, Kind: kind, Arguments: c.dispatched.Arguments,
		Expires: c.times.Dispatched.Add(cmp.Or(timeout, defaultResultTimeout)),
	}
}

func (c call) awaitsAnswer() bool { return c.request != nil && c.given == nil && c.result == nil }

// takesAnswer includes a job that has not been acknowledged yet, since its result may come first.
func (c call) takesAnswer() bool {
	return c.awaitsAnswer() || c.isJob && c.given == nil && c.result == nil
}

// toolAsked reports whether the call's latest request is a question from its own tool, which needs the answer to go on.
func (c call) toolAsked() bool { return c.request != nil && (c.request.Held || c.request.Resume != "") }

// hasFinalAnswer reports whether the call has an answer that is to be its result.
func (c call) hasFinalAnswer() bool { return c.given != nil && !c.toolAsked() }

// hasLeftTool reports whether the tool's worker has nothing more to do for the call's latest tool.call.
func (c call) hasLeftTool() bool { return c.hasFinalAnswer() || c.request != nil && !c.request.Held }

// dispatchAgain readies a call whose tool asked a question for its next tool.call.
func (c *call) dispatchAgain() {
	if c.request != nil && c.given != nil {
		c.resume, c.resumeWith = c.request.Resume, *c.given
		c.request, c.given, c.claim = nil, nil, nil
	}
}

// answered is the result of a call that has its final answer.
func (c call) answered() events.ToolResult {
	switch {
	case c.given.Error == "":
		return c.newResult(events.ToolOK, c.given.Output)
	case c.given.Kind == events.KindQuestion:
		return c.newResult(events.ToolError, "The user did not answer: "+c.given.Error)
	default:
		return c.newResult(events.ToolError, c.given.Error)
	}
}

// unanswered is the result of a call whose answer did not come in time.
func (c call) unanswered() events.ToolResult {
	return c.interrupted("no result came within " + c.request.Expires.Sub(c.times.Dispatched).String())
}

// PendingAnswers returns the ids of the calls that can be answered now.
func PendingAnswers(s *State) []string {
	var open []string
	for _, c := range s.step.calls {
		if c.takesAnswer() && s.Cancel == nil {
			open = append(open, c.CallID)
		}
	}
	return open
}

// DecideAnswer says what follows from an answer, as [DecideApproval] does for an approval. One that
// is to be a result is cut to limit bytes. It counts until the call's timer has been handled, however
// late that is: a real result is better than an unknown one.
func DecideAnswer(s *State, given events.AnswerGiven, limit int) Decision {
	if refused := checkAddressed(s, given.CallID, given.Request, PendingAnswers(s)); refused != nil {
		return refused
	}
	c := s.step.call(given.CallID)
	request := cmp.Or(c.request, &events.AnswerRequested{Kind: events.KindJob})
	given.Kind = request.Kind
	if request.Kind == events.KindQuestion && given.Error == "" {
		var err error
		given.Output, err = fitAnswer(request.Question, given.Output)
		if err != nil {
			return Refuse{Reason: Unfit, Detail: err.Error()}
		}
	}
	if !c.toolAsked() {
		given.Output = text.Cut(given.Output, limit)
	}
	given.Error = text.Cut(given.Error, limit)
	return Append{given}
}

// fitAnswer returns an answer in the form that its question asks for, or says why it has no such form.
func fitAnswer(question events.Question, answer string) (string, error) {
	if strings.TrimSpace(answer) == "" {
		return "", errors.New("it is empty; to decline, give an error")
	}
	if question.Schema == nil {
		return answer, nil
	}
	schema, err := expr.CompileSchema(question.Schema)
	if err != nil {
		return "", err
	}
	object := json.RawMessage(strings.TrimSpace(answer))
	if !json.Valid(object) || object[0] != '{' {
		object = asOnlyProperty(question.Schema, strings.TrimSpace(answer))
	}
	if object == nil {
		return "", fmt.Errorf("it must be a JSON object that is valid against %s", text.Line(string(question.Schema), 1000))
	}
	object = schema.Coerce(object)
	return string(object), schema.Validate(object)
}

// asOnlyProperty returns an object in which a plain answer is the value of a schema's one property, or nil if that has more.
func asOnlyProperty(schema json.RawMessage, answer string) json.RawMessage {
	var form struct {
		Properties map[string]struct{ Type string }
	}
	_ = json.Unmarshal(schema, &form) // A property of another shape only has no type.
	if len(form.Properties) != 1 {
		return nil
	}
	name := slices.Collect(maps.Keys(form.Properties))[0]
	value := expr.String(answer)
	if form.Properties[name].Type == "boolean" {
		switch strings.ToLower(answer) {
		case "y", "yes":
			value = json.RawMessage("true")
		case "n", "no":
			value = json.RawMessage("false")
		}
	}
	return slices.Concat([]byte("{"), expr.String(name), []byte(":"), value, []byte("}"))
}

// Question returns the request by which a tool asks a question. With resume, the tool has returned, and
// is called again with that and the answer. Without, it waits for the answer: see [DecideHeld].
func (d CallTool) Question(question events.Question, resume string) events.AnswerRequested {
	return events.AnswerRequested{
		CallID: d.call.CallID, Name: d.call.Name, Kind: events.KindQuestion, Question: question, Resume: resume, Held: resume == "",
	}
}

// Resumed returns what the tool left when it last asked a question and returned, and the answer. Both are empty if it has not.
func (d CallTool) Resumed() (resume string, answer events.AnswerGiven) {
	return d.call.resume, d.call.resumeWith
}

// HeldInput is what a worker knows of a question that its running tool has asked.
type HeldInput struct {
	Request events.AnswerRequested
	// After is the number of the log's last event when the tool asked. It is 0 for a try's first question,
	// so that an idempotent tool which was started again finds the one that it asked before.
	After int
	// NeedsSlot says that the agent has max_running.
	NeedsSlot bool
}

// DecideHeld says what that worker does next: [Append] the request, [Park] until the log has grown,
// [Resume] the tool, or [Ack] if no answer will come.
func DecideHeld(s *State, in HeldInput) Decision {
	c := s.step.call(in.Request.CallID)
	switch {
	case c == nil || !c.isRunning() || s.Cancel != nil:
		return Ack{}
	case c.request == nil || c.event <= in.After || !bytes.Equal(canonical(*c.request), canonical(in.Request)):
		return Append{in.Request}
	case c.given == nil, in.NeedsSlot && !s.slot.held:
		return Park{}
	default:
		return Resume{*c.given}
	}
}

// Resume gives a running tool the answer that it waits for. Only [DecideHeld] returns it.
type Resume struct{ Answer events.AnswerGiven }

func (Resume) isDecision() {}

// requestFromTool returns a request as the worker of a call's tool could have decided it, for [Verify].
func (r Recording) requestFromTool(s *State, request events.AnswerRequested) Decision {
	c := s.step.call(request.CallID)
	if c == nil || c.dispatched == nil {
		return Ack{}
	}
	tool := ToolOf(s, r.agent, c.Name)
	running := CallTool{*c}
	switch {
	case tool.InLoop, tool.Client, c.claim == nil && !tool.Idempotent:
		return Ack{}
	case tool.Async:
		request = running.JobBegun(tool.Timeout)
	default:
		request = running.Question(request.Question, request.Resume)
	}
	return DecideCall(s, CallInput{CallID: c.CallID, Request: &request})
}
