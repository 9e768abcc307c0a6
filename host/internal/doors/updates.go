package doors

import (
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
)

// Update is one thing that a door tells its client about a run. Its Kind says which fields are set.
type Update struct {
	Kind Kind
	// At is the number of the logged event that it comes from. For [Text] and [Reasoning] that is the event which
	// began the model's attempt, so it is the same whether they come from chunks or from the log.
	At   int
	Time time.Time

	// Ref, Input and Options are the run and what the caller may see of its prompt, in [Started].
	Ref     events.Ref
	Input   string
	Options events.PromptOptions

	// Text is the piece of [Text] or [Reasoning], or the text that a [Void] takes back.
	Text string
	// Offset is how many bytes of the attempt's text, or of its reasoning, come before the piece.
	Offset int
	// Logged says that the piece is from the log, since its chunks have expired or never were.
	Logged bool
	// Of is the At of what a [Void] takes back. Sent says that this reader was given any of it.
	Of   int
	Sent bool

	// Call is set in [Called] and [Returned].
	Call Call
	// Waits is set in [Paused].
	Waits []Wait
	// End and Finish are set in [Ended]. Finish is that of the model's last response, if it gave one.
	End    events.RunEnded
	Finish events.Finish
	// Usage, in [Paused] and [Ended], is what the run has spent since [From.After].
	Usage events.Usage
}

// Progress words an update that is no part of the answer, for a protocol that has notifications. Its kind is
// "reasoning", "tool" or "void", or "" if there is nothing to tell.
func (u Update) Progress() (kind, words string) {
	switch {
	case u.Kind == Reasoning:
		return "reasoning", u.Text
	case u.Kind == Called:
		return "tool", "Calling " + u.Call.Name
	case u.Kind == Void && u.Sent:
		return "void", "The model failed, and begins this step again."
	}
	return "", ""
}

// Cut returns [events.FinishLength] or [events.FinishFiltered] if all that is wrong with an [Ended] run is that
// its model stopped short, which most protocols count as an answer. Otherwise it returns "".
func (u Update) Cut() events.Finish {
	byProvider := u.End.Error != nil && u.End.Error.Source == events.SourceProvider
	if byProvider && (u.Finish == events.FinishLength || u.Finish == events.FinishFiltered) {
		return u.Finish
	}
	return ""
}

// Failure says in words why a run did not complete.
func Failure(end events.RunEnded) string {
	switch {
	case end.Error != nil:
		return "The run failed: " + end.Error.Error()
	case end.Status == events.StatusCancelled:
		return "The run was cancelled."
	default:
		return fmt.Sprintf("The run ended as %s before it had an answer.", end.Status)
	}
}

// Kind is what an [Update] says.
type Kind int

// The kinds of [Update].
const (
	// Started is the first of a run.
	Started Kind = iota + 1
	// Step begins a model call and its tool calls.
	Step
	// Text and Reasoning continue those of the model's attempt.
	Text
	Reasoning
	// Void takes back the text and reasoning of the latest attempt, which failed or did not fit its schema. Another follows.
	Void
	// Called comes once for each call that the model made, before all else about it.
	Called
	// Returned has a call's outcome.
	Returned
	// Paused says that no call is at work, and that some wait for a person or for the caller.
	Paused
	// Ended is the last of a run.
	Ended
)

// Call is a tool call, as far as the caller may see it.
type Call struct {
	// ID names both the run and the call, so a later request needs nothing else to answer it.
	ID  string
	Run string
	// Name and Arguments are as the model wrote them.
	Name      string
	Arguments json.RawMessage
	// Client says that the caller runs it. In [Called], that is not yet known of one that first needs approval.
	Client bool
	// Status and Output are set once it has returned. A user is shown no output but what people and clients answered.
	Status events.ToolStatus
	Output string
	// logID is its id in the log.
	logID string
}

// ByCaller reports whether the caller gives the call's result: it is a client tool, or a question.
func (c Call) ByCaller() bool { return c.Client || c.Name == AskUser }

// From is where [Follow] begins. The zero value is the run's start.
type From struct {
	// After is the last event that the client has been told of.
	After int
	// Settled is the event before which all pauses are over.
	Settled int
}

// runIDLength is that of every run's id.
var runIDLength = len(events.RefOf("", "", "").Run)

func callID(run, id string) string { return run + "_" + id }

// RunOf returns the run in the ID of a [Call]. It reports false for an id that no door gave out.
func RunOf(id string) (run string, ok bool) {
	if !strings.HasPrefix(id, "r_") || len(id) <= runIDLength+1 || id[runIDLength] != '_' {
		return "", false
	}
	return id[:runIDLength], true
}
