package openai

import (
	"cmp"
	"context"
	"regexp"
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/internal/naming"
)

// A chat UI asks the chat's own model for titles, tags and the like, with the chat's own headers. And it always
// sends the whole conversation, so a lone message is an edit of the first. The headers Keel-Task and Keel-History
// say those two things. This file does without them for Open WebUI and LibreChat, by their default prompts.

// taskPrompts matches the message of such a request. Open WebUI also puts
// "### Task:" before a user's message that has documents, but with no chat_history.
var taskPrompts = regexp.MustCompile(`(?s)^(` +
	`### Task:.*<chat_history>.*</chat_history>` + // Open WebUI's titles, tags, follow-ups, queries and completions.
	`|Your task is to reflect the speaker's likely facial expression` + // Its emoji.
	`|You have been provided with a set of responses from various models` + // Its merged answers.
	`|Provide a concise, 5-word-or-less title for the conversation` + // LibreChat's titles.
	`|Analyze this conversation and provide:\s+1\. The detected language` + // Its structured ones.
	`)`)

// taskInstructions matches the system message with which Open WebUI has a model choose among Open WebUI's own tools.
var taskInstructions = regexp.MustCompile(`^Available Tools: .*\s+Your task is to choose and return the correct tool`)

// recognizeUI sets task for a known UI's own request. It also records that the session's client is
// that UI, and sets whole for a lone message from it.
func (r *Request) recognizeUI(ctx context.Context, c *auth.Client) error {
	if len(r.messages) != 1 || r.messages[0].Role != events.RoleUser {
		return nil
	}
	isTask := taskPrompts.MatchString(r.messages[0].Text) || slices.ContainsFunc(r.instructions, taskInstructions.MatchString)
	if isTask {
		r.task = cmp.Or(r.task, "ui")
	}
	if r.whole || r.Session == "" || !r.AnswersInText {
		return nil
	}
	// Another client may go on in the same session with only what is new.
	record := naming.Digest("ui", r.Agent, r.Session, r.userAgent)
	if isTask {
		return c.SaveRequest(ctx, record, "whole")
	}
	saved, err := c.SavedRequest(ctx, record)
	r.whole = saved != ""
	return err
}
