package auth

import (
	"cmp"
	"strings"

	"github.com/keel-agents/keel/events"
)

// userError says roughly why a run or a step failed. It repeats nothing of the message, which
// may quote state, a provider's reply or the config.
func userError(err *events.Error) *events.Error {
	if err == nil {
		return nil
	}
	for _, cause := range knownCauses {
		if cause.source == err.Source && strings.Contains(err.Message, cause.phrase) {
			return &events.Error{Source: err.Source, Message: cause.message}
		}
	}
	return &events.Error{Source: err.Source, Message: cmp.Or(generalCauses[err.Source], "the run failed") + "; the operator can see why"}
}

// knownCauses is the failures that a user can do something about, each known by a phrase of its
// message. The first that matches counts.
var knownCauses = []struct {
	source          events.Source
	phrase, message string
}{
	{events.SourcePrompt, "the prompt was refused: ", "a check refused the prompt"},
	{events.SourcePrompt, "unknown agent", "there is no such agent; /v1/agents lists those that there are"},
	{events.SourcePrompt, "unknown skill", "the agent has no such skill"},
	{events.SourcePrompt, "may not use the skill", "the agent has no such skill"},
	{events.SourcePrompt, "the config does not name the model", "there is no such model"},
	{events.SourcePrompt, "the session is busy", "the session is busy; send the prompt with a new id once its run has ended"},
	{events.SourcePrompt, "prompts ahead of this one", "the session has too many prompts waiting; send this one later, with a new id"},
	{events.SourcePrompt, "the session's state would have", "the session's state would be too large"},
	{events.SourcePrompt, "the output_schema is", "the output_schema is not a valid JSON Schema"},
	{events.SourcePrompt, "is the name of another tool", "one of the prompt's own tools has the name of another tool; rename it"},
	{events.SourcePrompt, "in client_tools", "one of the prompt's own tools has an invalid name, or parameters that are not the JSON Schema of an object"},
	{events.SourcePrompt, "the session has no run ", "the session has no such run to follow"},
	{events.SourcePrompt, "takes no images", "the model takes no images"},
	{events.SourceProvider, "the answer was cut off", "the answer was cut off at the model's output limit; ask for less"},
	{events.SourceProvider, "the provider filtered or refused", "the model's provider filtered or refused the answer"},
	{events.SourceProvider, "the answer is not valid against", "the answer is not valid against the output_schema"},
}

var generalCauses = map[events.Source]string{
	events.SourcePrompt:   "the prompt was refused",
	events.SourceProvider: "the model gave no answer",
	events.SourceMemory:   "the conversation is too long for the model",
	events.SourceHook:     "the answer was withheld",
}
