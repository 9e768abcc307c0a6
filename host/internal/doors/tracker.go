package doors

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
)

// tracker turns a run's events into updates. It reads only what every role sees of them, so all
// callers get the same updates at the same positions.
type tracker struct {
	// number and time are those of the latest logged event.
	number int
	time   time.Time
	// changed is the number of the latest event that could begin or end a pause.
	changed int
	attempt attempt
	// calls is those of the latest response.
	calls  []*trackedCall
	finish events.Finish
	// usage is that of the responses and sub-agents so far. Only run.ended has the exact total.
	usage    events.Usage
	stopping bool
	// pending is the updates of the event that is being applied.
	pending []Update
}

// attempt is the model's latest attempt at an answer, and what has been passed on of it.
type attempt struct {
	at int
	// open says that it has neither a response nor a failure yet.
	open            bool
	text, reasoning []byte
}

// trackedCall is a call, and how far it has come.
type trackedCall struct {
	Call
	announced bool
	state     callState
	// wait is set while it is waiting.
	wait Wait
	// questions counts those that it has asked.
	questions int
	// child is the run of the sub-agent that it calls, and childWaits what that is known to wait for.
	child      string
	childWaits []Wait
}

type callState int

const (
	// working calls will move on by themselves soon, so no pause begins before they have.
	working callState = iota
	// parked calls wait for a time, an event, a long job or a sub-agent.
	parked
	// waiting calls wait for a person or the caller.
	waiting
	returned
)

// apply returns the updates that follow from an event, but for [Paused]. They are valid until the next call.
func (t *tracker) apply(e events.Event) []Update {
	t.pending = t.pending[:0]
	if e.Data == nil {
		return nil // The caller may not see it.
	}
	t.number, t.time = e.Sequence.Number, e.Time
	switch d := e.Data.(type) {
	case events.RunStarted:
		t.add(Update{Kind: Started, Ref: e.Ref, Input: d.Input, Options: d.PromptOptions})
	case events.StepStart:
		if d.Repair != "" {
			t.void()
		}
		t.attempt, t.calls, t.finish = attempt{at: t.number, open: true}, nil, ""
		t.add(Update{Kind: Step})
	case events.TimerSet:
		t.failAttempt()
	case events.LLMRetry:
		t.failAttempt()
		t.attempt = attempt{at: t.number, open: true}
	case events.LLMChunk:
		t.extend(Reasoning, &t.attempt.reasoning, d.Reasoning, false)
		t.extend(Text, &t.attempt.text, d.Text, false)
	case events.LLMResponse:
		t.respond(e.Run, d)
	case events.HookResult:
		t.complete(d.Text)
	case events.CancelRequested:
		t.stopping, t.changed = true, t.number
	case events.RunEnded:
		if !d.Cut || strings.HasPrefix(d.Output, string(t.attempt.text)) {
			t.complete(d.Output)
		}
		t.stopping, t.changed, t.usage = true, t.number, d.Usage
		t.add(Update{Kind: Ended, End: d, Finish: t.finish})
	default:
		t.applyToCall(d)
	}
	return t.pending
}

func (t *tracker) add(u Update) {
	if u.At == 0 {
		u.At = t.number
	}
	u.Time = t.time
	t.pending = append(t.pending, u)
}

func (t *tracker) extend(kind Kind, sofar *[]byte, piece string, logged bool) {
	if piece != "" {
		t.add(Update{Kind: kind, At: t.attempt.at, Text: piece, Offset: len(*sofar), Logged: logged})
		*sofar = append(*sofar, piece...)
	}
}

func (t *tracker) failAttempt() {
	if t.attempt.open {
		t.void()
	}
}

func (t *tracker) void() {
	a := t.attempt
	t.add(Update{Kind: Void, Of: a.at, Text: string(a.text), Sent: len(a.text)+len(a.reasoning) > 0})
	t.attempt = attempt{}
}

func (t *tracker) respond(run string, response events.LLMResponse) {
	t.attempt.open, t.finish, t.usage = false, response.Finish, t.usage.Plus(response.Usage)
	if rest, continues := strings.CutPrefix(response.Reasoning, string(t.attempt.reasoning)); continues {
		t.extend(Reasoning, &t.attempt.reasoning, rest, true)
	}
	if response.Text == "" && strings.TrimSpace(string(t.attempt.text)) != "" {
		t.void()
	}
	t.complete(response.Text)
	for _, call := range response.ToolCalls {
		shown := Call{ID: callID(run, call.CallID), Run: run, Name: call.Name, Arguments: call.Arguments, logID: call.CallID}
		t.calls = append(t.calls, &trackedCall{Call: shown})
	}
}

// complete adds what the chunks lacked of the attempt's whole text. If they said something else,
// as when middleware retries or rewrites an answer, it first takes them back.
func (t *tracker) complete(whole string) {
	streamed := string(t.attempt.text)
	if whole == "" || strings.TrimSpace(whole) == strings.TrimSpace(streamed) {
		return
	}
	rest, continues := strings.CutPrefix(whole, streamed)
	if !continues {
		t.void()
	}
	if t.attempt.at == 0 {
		t.attempt.at = t.number
	}
	t.extend(Text, &t.attempt.text, rest, true)
}

// parkingTools wait with no worker. Their tool.call says so, but not to a user.
var parkingTools = []string{"sleep", "wait_for_event"}

func (t *tracker) applyToCall(data events.Data) {
	switch d := data.(type) {
	case events.ApprovalRequested:
		c := t.call(d.CallID)
		t.announce(c)
		c.state, c.wait = waiting, Wait{Call: c.Call, Kind: Approval, Self: d.Self, Reason: d.Reason, Expires: d.Expires}
		c.wait.Arguments = d.Arguments // An approver must see what would run.
	case events.ApprovalResolved:
		t.call(d.CallID).state = working
	case events.ToolCall:
		c := t.call(d.CallID)
		c.Client, c.child, c.state = d.Client, d.ChildRun, working
		if c.child != "" || slices.Contains(parkingTools, c.Name) {
			c.state = parked
		}
		t.announce(c)
	case events.AnswerRequested:
		t.call(d.CallID).awaitAnswer(d)
	case events.AnswerGiven:
		c := t.call(d.CallID)
		c.state = working
		if c.ByCaller() {
			c.Output = d.Output // A user sees this, and not the result that repeats it.
		}
	case events.ToolResult:
		c := t.call(d.CallID)
		t.announce(c)
		c.state, c.Status, c.Output = returned, d.Status, cmp.Or(d.Output, c.Output)
		t.add(Update{Kind: Returned, Call: c.Call})
	}
}

// call returns the call that the event being applied is about. In a damaged log, no response may have made it.
func (t *tracker) call(logID string) *trackedCall {
	t.changed = t.number
	for _, c := range t.calls {
		if c.logID == logID {
			return c
		}
	}
	return &trackedCall{Call: Call{ID: logID, Arguments: json.RawMessage("{}")}}
}

func (t *tracker) announce(c *trackedCall) {
	if !c.announced {
		c.announced = true
		t.add(Update{Kind: Called, Call: c.Call})
	}
}

func (c *trackedCall) awaitAnswer(d events.AnswerRequested) {
	c.state, c.wait = waiting, Wait{Call: c.Call, Expires: d.Expires}
	switch d.Kind {
	case events.KindClient:
		c.Client = true
		c.wait.Kind, c.wait.Client, c.wait.Arguments = ClientTool, true, d.Arguments
	case events.KindQuestion:
		c.questions++
		c.wait.Kind, c.wait.Question, c.wait.Options, c.wait.Schema = Question, d.Text, d.Options, d.Schema
		if c.questions > 1 {
			c.wait.ID += fmt.Sprint("-", c.questions) // Or a repeat of the first answer would answer this one too.
		}
	default:
		c.state = parked
	}
}

// waits returns what the run is paused for, or nil if it is not paused.
func (t *tracker) waits() []Wait {
	waits := slices.DeleteFunc(t.allWaits(), func(w Wait) bool { return w.Kind == outside })
	if len(waits) == 0 {
		return nil
	}
	return waits
}

// allWaits also has those for something [outside]. It is nil while any call is at work.
func (t *tracker) allWaits() (waits []Wait) {
	for _, c := range t.calls {
		switch {
		case t.stopping, c.state == working:
			return nil
		case c.state == waiting:
			waits = append(waits, c.wait)
		case c.state == parked && c.child == "":
			waits = append(waits, Wait{Call: c.Call, Kind: outside})
		case c.state == parked:
			waits = append(waits, c.childWaits...)
		}
	}
	return waits
}

// children returns the calls whose sub-agents are under way.
func (t *tracker) children() (calls []*trackedCall) {
	for _, c := range t.calls {
		if c.child != "" && c.state == parked {
			calls = append(calls, c)
		}
	}
	return calls
}
