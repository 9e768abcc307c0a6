package keeltest

import (
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
)

// Log is the events of one run.
type Log []events.Event

// Collect reads a run to its end, and checks that it is well formed.
func Collect(t testing.TB, run iter.Seq2[events.Event, error]) Log {
	t.Helper()
	var log Log
	for e, err := range run {
		require.NoError(t, err, "after %v", log.Types())
		log = append(log, e)
	}
	require.NoError(t, log.Check(), "in %v", log.Types())
	return log
}

// Await reads a run up to its first event with data of type T.
func Await[T events.Data](t testing.TB, run iter.Seq2[events.Event, error]) (data T) {
	t.Helper()
	for e, err := range run {
		require.NoError(t, err, "waiting for %s", data.Type())
		if data, ok := e.Data.(T); ok {
			return data
		}
	}
	require.FailNow(t, "the run ended with no "+string(data.Type()))
	return data
}

// All returns the data of a log's events of type T.
func All[T events.Data](log Log) []T {
	var all []T
	for _, e := range log {
		if data, ok := e.Data.(T); ok {
			all = append(all, data)
		}
	}
	return all
}

// Ended returns how a run that was collected ended.
func (l Log) Ended() events.RunEnded { return All[events.RunEnded](l)[0] }

// Types returns the types of the logged events, which chunks are not.
func (l Log) Types() []string {
	var types []string
	for _, e := range l {
		if e.Type() != events.TypeLLMChunk {
			types = append(types, string(e.Type()))
		}
	}
	return types
}

// Check says how a whole run breaks the promises that every log keeps.
func (l Log) Check() error {
	if len(l) == 0 || l[len(l)-1].Type() != events.TypeRunEnded {
		return errors.New("the last event is not run.ended")
	}
	c := logChecker{calls: map[string][]events.Type{}, unapproved: map[string]bool{}, resumes: map[string]bool{}}
	for i, e := range l {
		if i > 0 && e.Sequence.String() <= l[i-1].Sequence.String() {
			return fmt.Errorf("event %s is out of order", e.Sequence)
		}
		if fault := c.next(e); fault != "" {
			return fmt.Errorf("event %s, %s: %s", e.Sequence, e.Type(), fault)
		}
	}
	return nil
}

type logChecker struct {
	// givenUp says that the cancel was Keel's own, which ends the run with an error.
	givenUp bool

	number, step, openCalls int
	inStep, responded       bool
	cancelled, ended        bool
	calls                   map[string][]events.Type
	unapproved              map[string]bool
	// resumes has the calls that are dispatched again once they have their answer.
	resumes map[string]bool
}

func (c *logChecker) next(e events.Event) string {
	if e.Type() == events.TypeLLMChunk {
		return unless(e.Sequence.Number == c.number && c.inStep && !c.responded, "a chunk outside a model call")
	}
	c.number++
	if e.Sequence.Number != c.number || c.ended || (c.number == 1) != (e.Type() == events.TypeRunStarted) {
		return "out of order"
	}
	switch d := e.Data.(type) {
	case events.StepStart:
		ok := !c.inStep && !c.cancelled && e.Step == c.step+1
		c.step, c.inStep, c.responded = e.Step, true, false
		return unless(ok, "a step that may not begin")
	case events.LLMRetry, events.ContextCompacted:
		return unless(c.inStep && !c.responded && !c.cancelled, "a model call that is not needed")
	case events.LLMResponse:
		return c.response(d)
	case events.ApprovalRequested:
		c.unapproved[d.CallID] = true
		return c.call(d.CallID, d.Type(), !c.cancelled && !slices.Contains(c.calls[d.CallID], events.TypeToolCall))
	case events.ApprovalResolved:
		c.unapproved[d.CallID] = !d.Approved
		return c.call(d.CallID, d.Type(), !c.cancelled && slices.Contains(c.calls[d.CallID], events.TypeApprovalRequested))
	case events.ToolCall:
		return c.call(d.CallID, d.Type(), !c.cancelled && !c.unapproved[d.CallID])
	case events.AnswerRequested:
		c.forget(d.CallID, d.Type(), events.TypeAnswerGiven) // A tool may ask several questions.
		c.resumes[d.CallID] = d.Resume != ""
		return c.call(d.CallID, d.Type(), !c.cancelled && slices.Contains(c.calls[d.CallID], events.TypeToolCall))
	case events.AnswerGiven:
		fault := c.call(d.CallID, d.Type(), !c.cancelled && c.hasBegun(d.CallID))
		if c.resumes[d.CallID] {
			c.forget(d.CallID, events.TypeToolCall, events.TypeToolStart)
		}
		return fault
	case events.ToolStart:
		if d.TokenHash != "" {
			c.forget(d.CallID, d.Type()) // An idempotent job has one for each try.
		}
		return c.call(d.CallID, d.Type(), !c.cancelled && slices.Contains(c.calls[d.CallID], events.TypeToolCall))
	case events.ToolResult:
		c.openCalls--
		return c.call(d.CallID, d.Type(), d.Status != events.ToolUnknown || c.hasBegun(d.CallID))
	case events.CancelRequested:
		defer func() { c.cancelled, c.givenUp = true, d.Damaged }()
		return unless(!c.cancelled, "a second cancel")
	case events.StepEnd:
		defer func() { c.inStep = false }()
		return unless(c.inStep && c.openCalls == 0, "a step that is not open, or has a call with no result")
	case events.RunEnded:
		c.ended = true
		return unless(!c.inStep && ((c.cancelled && !c.givenUp) == (d.Status == events.StatusCancelled) || d.Joined != "") && (!c.givenUp || d.Error != nil) &&
			(d.Error != nil) == (d.Status == events.StatusError),
			"an open step, or the wrong status")
	}
	return ""
}

func (c *logChecker) response(r events.LLMResponse) string {
	ok := c.inStep && !c.responded
	for _, call := range r.ToolCalls {
		ok = ok && call.CallID != "" && c.calls[call.CallID] == nil
		c.calls[call.CallID] = []events.Type{r.Type()}
	}
	c.responded, c.openCalls = true, len(r.ToolCalls)
	return unless(ok, "a second response, or a call id that is not unique")
}

func (c *logChecker) call(id string, kind events.Type, allowed bool) string {
	seen := c.calls[id]
	c.calls[id] = append(seen, kind)
	return unless(allowed && seen != nil && !slices.Contains(seen, kind) && !slices.Contains(seen, events.TypeToolResult),
		fmt.Sprintf("not allowed for the call %s after %v", id, seen))
}

func (c *logChecker) hasBegun(id string) bool {
	return slices.Contains(c.calls[id], events.TypeToolStart) || slices.Contains(c.calls[id], events.TypeAnswerRequested)
}

// forget lets a call have some types of event once more.
func (c *logChecker) forget(id string, kinds ...events.Type) {
	c.calls[id] = slices.DeleteFunc(c.calls[id], func(kind events.Type) bool { return slices.Contains(kinds, kind) })
}

func unless(ok bool, fault string) string {
	if ok {
		return ""
	}
	return fault
}

// CheckHistory says why a provider would refuse a conversation.
func CheckHistory(messages []events.Message) error {
	var due []events.ToolCall
	for i, m := range messages {
		switch {
		case i == 0 && m.Role != events.RoleUser:
			return errors.New("it does not begin with the user")
		case len(due) > 0 && m.CallID != due[0].CallID:
			return fmt.Errorf("the call %s has no result", due[0].CallID)
		case len(due) > 0:
			due = due[1:]
		case m.Role == events.RoleTool:
			return fmt.Errorf("the result of %s has no call", m.CallID)
		case m.Role == events.RoleAssistant && m.Text == "" && len(m.ToolCalls) == 0:
			return fmt.Errorf("message %d is empty", i)
		default:
			due = m.ToolCalls
		}
		if slices.ContainsFunc(m.ToolCalls, func(c events.ToolCall) bool { return !json.Valid(c.Arguments) }) {
			return fmt.Errorf("message %d has arguments that are not JSON", i)
		}
	}
	if len(due) > 0 {
		return fmt.Errorf("the call %s has no result", due[0].CallID)
	}
	return nil
}

// MostAtOnce returns how many of the spans overlap at their thickest.
func MostAtOnce[T any](items []T, span func(T) (from, to time.Time)) int {
	var starts, ends []time.Time
	for _, item := range items {
		from, to := span(item)
		starts, ends = append(starts, from), append(ends, to)
	}
	slices.SortFunc(starts, time.Time.Compare)
	slices.SortFunc(ends, time.Time.Compare)
	most := 0
	for i, start := range starts {
		ended, _ := slices.BinarySearchFunc(ends, start, time.Time.Compare)
		most = max(most, i+1-ended)
	}
	return most
}
