package mcp

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors"
)

// The values of resultType.
const (
	complete      = "complete"
	inputRequired = "input_required"
	taskCreated   = "task"
)

// result is the result of a tool, a request for input, or a task. The SDK's own type cannot be a task.
type result struct {
	sdk.ResultBase
	// Type is empty on the versions that have none.
	Type string `json:"resultType,omitempty"`

	Content    []sdk.Content `json:"content,omitempty"`
	Structured *runState     `json:"structuredContent,omitempty"`
	IsError    bool          `json:"isError,omitempty"`

	InputRequests sdk.InputRequestMap `json:"inputRequests,omitempty"`
	RequestState  string              `json:"requestState,omitempty"`

	*task
}

// runState is a result's structured content. Some hosts show the model only this, so it has the text too.
type runState struct {
	Run     string        `json:"run"`
	Session string        `json:"session,omitempty"`
	Status  events.Status `json:"status"`
	// Output and Result are the answer of a run that has completed, and Message is about any other.
	Output  string           `json:"output,omitempty"`
	Result  json.RawMessage  `json:"result,omitempty"`
	Message string           `json:"message,omitempty"`
	Waits   []doors.WaitData `json:"waits,omitempty"`
	Usage   *events.Usage    `json:"usage,omitempty"`
}

// resultOf says how a run stands. It has no text of a run that has not completed, which could pass for the answer.
func (req *request) resultOf(run doors.Snapshot) *result {
	state := &runState{Run: run.Run, Session: run.Session, Status: run.Status}
	res := &result{Structured: state}
	switch {
	case run.End == nil:
		state.Message = "The run has no answer yet. " + req.describeWaits(run.Waits) + howToWait(run.Run)
		for _, w := range run.Waits {
			state.Waits = append(state.Waits, w.Data())
		}
	case run.Status == events.StatusCompleted:
		state.Output, state.Result, state.Usage = run.End.Output, run.End.Result, &run.End.Usage
	default:
		state.Message, state.Usage, res.IsError = doors.Failure(*run.End), &run.End.Usage, true
	}
	res.Content = textContent(cmp.Or(state.Output, state.Message))
	return res
}

// describeWaits tells a model what a run waits for, and what it can do about that.
func (req *request) describeWaits(waits []doors.Wait) string {
	var words strings.Builder
	for _, w := range waits {
		switch w.Kind {
		case doors.Approval:
			// It names no command, which a model with a shell would run.
			fmt.Fprintf(&words, "\nIts call of %s with %s waits for a person's approval in Keel. Tell the user, and do not approve it yourself.\n", w.Name, w.Arguments)
		case doors.Question:
			fmt.Fprintf(&words, "\nIt asks: %s\n", w.Asking())
		case doors.ClientTool:
			fmt.Fprintf(&words, "\nIt needs the result of the tool %s with %s, which its caller runs.\n", w.Name, w.Arguments)
		}
		if w.Schema != nil {
			fmt.Fprintf(&words, "The answer must fit this JSON Schema: %s\n", w.Schema)
		}
		if req.takesAnswerTool(w) {
			fmt.Fprintf(&words, "Reply with %s and the id %q.\n", answerTool, w.ID)
		}
	}
	return words.String()
}

func (req *request) takesAnswerTool(w doors.Wait) bool {
	return w.Kind != doors.Approval && w.MayAnswer(req.client)
}

func howToWait(run string) string {
	return fmt.Sprintf("To wait for the answer, call %s with the run %q.", resultTool, run)
}

func textContent(words string) []sdk.Content { return []sdk.Content{&sdk.TextContent{Text: words}} }
