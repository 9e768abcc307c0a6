package loop

import (
	"encoding/json"
	"slices"
	"time"

	"github.com/keel-agents/keel/events"
)

// step is a run's latest step: a model call, which may take several attempts, and the tool
// calls in its response.
type step struct {
	number int
	began  time.Time
	open   bool
	// attempt and model are the latest model call's, calling says that it has no
	// outcome yet, and callStart is where it began.
	attempt   int
	model     string
	calling   bool
	callStart mark
	failures  []failure
	// reserved is the timer that the latest attempt waited for, until a summary has used its reservation.
	reserved events.TimerSet
	// uncompacted is the run's view as the step found it, for undoing compactions that did not help.
	uncompacted view
	// overflowed, in a log from before repairs, says that the provider found the request too
	// long, and no compaction has followed.
	overflowed bool
	// partial is the text of an answer that was cut off.
	partial   string
	response  *events.LLMResponse
	responded time.Time
	// hooked is what hooks made of the response. If one answered the prompt, the step is only that, and has the number 0.
	hooked *events.HookResult
	calls  []call
	usage  events.Usage
	err    *events.Error
}

// mark is an event's number and time.
type mark struct {
	number int
	at     time.Time
}

func markOf(e events.Event) mark { return mark{e.Sequence.Number, e.Time} }

// failure is a failed attempt, and when it was logged.
type failure struct {
	events.Failure
	at time.Time
}

func (st *step) respond(response events.LLMResponse, at time.Time) {
	st.response, st.responded, st.calling = &response, at, false
	for _, c := range response.ToolCalls {
		st.calls = append(st.calls, call{ToolCall: c})
	}
}

// call returns the call with an id, or nil.
func (st *step) call(id string) *call {
	for i := range st.calls {
		if st.calls[i].CallID == id {
			return &st.calls[i]
		}
	}
	return nil
}

// update changes a call, if the step has it. In a damaged log it may not.
func (st *step) update(id string, change func(*call)) {
	if c := st.call(id); c != nil {
		change(c)
	}
}

// failuresOf counts a model's logged failures, and says when they began: now if there are none.
// Those that led to a repair do not count.
func (st *step) failuresOf(model string, now time.Time) (count int, since time.Time) {
	since = now
	for _, f := range slices.Backward(st.failures) {
		if f.Model == model && !isRepaired(f.Failure) {
			count, since = count+1, f.at
		}
	}
	return count, since
}

// usageWith is the step's usage, plus that of a failure that is not yet in the log, if any.
func (st *step) usageWith(failed *events.Failure) events.Usage {
	if failed == nil {
		return st.usage
	}
	return st.usage.Plus(failed.Usage)
}

// call is a tool call as the model made it, and its events so far. They come in this order,
// and any but the result may be left out.
type call struct {
	events.ToolCall
	rewritten *events.ToolRewritten
	approval  *events.ApprovalRequested
	verdict   *events.ApprovalResolved
	// dispatched is its tool.call, which lets it run, and has its final arguments.
	dispatched *events.ToolCall
	// claim is from its tool.start, which only a tool that is not idempotent has.
	claim *events.Claim
	// request and given are the answer that it waits for, and that answer. Only a job may have one without a request.
	request *events.AnswerRequested
	given   *events.AnswerGiven
	result  *events.ToolResult
	// begun says that it has a tool.start, even one that claims nothing.
	begun bool

	// isJob says that a long job has been given a token to post its result with.
	isJob bool
	// resume and resumeWith are what its tool left when it asked a question and returned, and the answer.
	resume     string
	resumeWith events.AnswerGiven
	// event is the number of its approval.requested, tool.call or answer.requested, whichever came last. It names the call's timer.
	event int
	// dispatchEvent is the number of its latest tool.call.
	dispatchEvent int
	// since is the time of the oldest event that can end it, if it is a wait.
	since time.Time
	times CallTimes
}

func (c *call) begin(start events.ToolStart) {
	c.begun, c.isJob = true, start.TokenHash != ""
	if !start.Idempotent {
		c.claim = &start.Claim
	}
}

func (c call) isOpen() bool { return c.result == nil }

func (c call) isRunning() bool { return c.dispatched != nil && c.result == nil }

// isWorking reports whether an open call needs a worker now, and does not only wait.
func (c call) isWorking() bool {
	return c.isOpen() && !c.awaitsApproval() && !c.awaitsAnswer() && (c.dispatched == nil || !c.dispatched.Waits())
}

func (c call) awaitsApproval() bool { return c.approval != nil && c.verdict == nil && c.result == nil }

func (c call) expiredBy(now time.Time) bool {
	return !c.approval.Expires.IsZero() && now.After(c.approval.Expires)
}

// deadline is when a sleep or a wait ends, or an approval or an answer expires. It is zero if the call has none.
func (c call) deadline() time.Time {
	switch {
	case c.awaitsApproval():
		return c.approval.Expires
	case c.awaitsAnswer():
		return c.request.Expires
	case c.dispatched != nil && c.result == nil:
		return c.dispatched.Until
	default:
		return time.Time{}
	}
}

// proposed is a call's arguments as the model, and then middleware, left them.
func (c call) proposed() json.RawMessage {
	if c.rewritten != nil {
		return c.rewritten.Arguments
	}
	return c.Arguments
}

func (c call) newResult(status events.ToolStatus, output string) events.ToolResult {
	return events.ToolResult{CallID: c.CallID, Name: c.Name, Status: status, Output: output}
}

// interrupted is the result of a call that nobody saw end. If the tool had begun, the model
// is told that the outcome is unknown, so that it does not simply pay or send again.
func (c call) interrupted(why string) events.ToolResult {
	withClient := c.request != nil && c.request.Kind == events.KindClient
	if c.claim == nil && !withClient {
		return c.newResult(events.ToolError, "The call did not finish: "+why)
	}
	return c.newResult(events.ToolUnknown, "The outcome is unknown. The call began, and may or may not have taken effect; "+
		"check before you make it again. What happened: "+why)
}

// denied is the result of a call whose approval was refused or has expired.
func (c call) denied() events.ToolResult {
	output := "The call was not approved, and did not run."
	if c.verdict.Reason != "" {
		output += " The reason: " + c.verdict.Reason
	}
	return c.newResult(events.ToolDenied, output)
}
