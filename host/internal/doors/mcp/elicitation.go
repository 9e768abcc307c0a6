package mcp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel/host/internal/doors"
)

// A form's key is one of these, a colon, and the id of its wait. So a response needs nothing else to be understood.
const (
	approvalForm = "approval"
	questionForm = "question"
	// schemaForm is a question that has a schema of its own.
	schemaForm = "schema"
)

const (
	approvalSchema = `{"type": "object", "required": ["approve"], "properties": {
		"approve": {"type": "boolean", "title": "Approve", "default": false}, "reason": {"type": "string", "title": "Reason"}}}`
	questionSchema = `{"type": "object", "required": ["answer"], "properties": {"answer": {"type": "string", "title": "Answer"}}}`
)

// takesForms is also true of a client that names no mode, as those before 2025-11-25 do.
func takesForms(c *sdk.ClientCapabilities) bool {
	return c != nil && c.Elicitation != nil && (c.Elicitation.Form != nil || c.Elicitation.URL == nil)
}

// formsFor returns a form for each approval and question that the caller may answer, or nil if there is none.
func (req *request) formsFor(waits []doors.Wait) sdk.InputRequestMap {
	forms := sdk.InputRequestMap{}
	for _, w := range waits {
		kind, words, schema := questionForm, w.Asking(), json.RawMessage(questionSchema)
		switch {
		case w.Kind == doors.ClientTool, !w.MayAnswer(req.client):
			continue
		case w.Kind == doors.Approval:
			kind, schema = approvalForm, json.RawMessage(approvalSchema)
			words = strings.TrimSpace(fmt.Sprintf("Approve the call of %s with %s?\n%s", w.Name, w.Arguments, w.Reason))
		case w.Schema != nil:
			kind, schema = schemaForm, w.Schema
		}
		forms[kind+":"+w.ID] = &sdk.ElicitParams{Mode: "form", Message: words, RequestedSchema: schema}
	}
	if len(forms) == 0 {
		return nil
	}
	return forms
}

// settleForms gives the waits the responses to their forms, and returns how many of those were answers.
// It ignores a form that was dismissed, whose call goes on waiting, and a key that it did not give out.
func (req *request) settleForms(ctx context.Context, responses sdk.InputResponseMap) (int, error) {
	var answers []doors.Answer
	for key, response := range responses {
		form, _ := response.(*sdk.ElicitResult)
		if form != nil && (form.Action == "accept" || form.Action == "decline") {
			answers = append(answers, answerOf(key, form))
		}
	}
	_, _, err := doors.Settle(ctx, req.client, answers)
	if errors.Is(err, doors.ErrNoWait) {
		return 0, nil
	}
	return len(answers), err
}

func answerOf(key string, form *sdk.ElicitResult) doors.Answer {
	kind, id, _ := strings.Cut(key, ":")
	answer, accepted := doors.Answer{ID: id}, form.Action == "accept"
	switch {
	case kind == approvalForm:
		answer.Verdict, answer.Approved = true, accepted && form.Content["approve"] == true
		answer.Reason, _ = form.Content["reason"].(string)
	case !accepted:
		answer.Error = "the user declined to answer"
	case kind == schemaForm:
		content, _ := json.Marshal(form.Content) // It came from JSON.
		answer.Output = string(content)
	default:
		answer.Output, _ = form.Content["answer"].(string)
	}
	return answer
}
