package agents

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
)

// admit says why the agent cannot take the run's prompt.
func (s *state) admit(agent *pinned) error {
	if source := s.outputSchema(agent); source != nil {
		if _, err := expr.CompileSchema(source); err != nil {
			return fmt.Errorf("the output_schema is %w", err)
		}
	}
	if s.budget(agent).Dollars > 0 {
		if err := unpriced(agent.Models[:1]); err != nil {
			return err
		}
	}
	if model := agent.Models[0]; isBlind(model) && slices.ContainsFunc(s.started.Attachments, isImage) {
		return errors.New("the model " + model.Name() + " takes no images; use another, or set vision: true for it under models")
	}
	return nil
}

func (s *state) outputSchema(agent *pinned) json.RawMessage {
	if s.started.OutputSchema != nil {
		return s.started.OutputSchema
	}
	if s.skills.matched != nil && s.skills.matched.OutputSchema != nil {
		return s.skills.matched.OutputSchema
	}
	return agent.OutputSchema
}

// conclude says how the run ends if its last response is the answer. The fault
// is set if asking again might mend that answer.
func (s *state) conclude(agent *pinned) (ended events.RunEnded, fault error) {
	failed := func(message string) events.RunEnded {
		return events.RunEnded{Status: events.StatusError, Error: &events.Error{Source: events.SourceProvider, Message: message}}
	}
	response, source := s.step.response, s.outputSchema(agent)
	switch {
	case response.Finish == events.FinishLength:
		return failed("the answer was cut off at the model's output limit; raise max_output_tokens, or ask for less"), nil
	case response.Finish == events.FinishFiltered:
		return failed("the provider filtered or refused the answer"), nil
	case source == nil:
		return events.RunEnded{Status: events.StatusCompleted}, nil
	}
	result := unfence(response.Text)
	validator, fault := expr.CompileSchema(source)
	if fault == nil {
		fault = validator.Validate(result)
	}
	if fault != nil {
		return failed("the answer is not valid against output_schema: " + fault.Error()), fault
	}
	return events.RunEnded{Status: events.StatusCompleted, Result: result}, nil
}

// unfence takes JSON out of the Markdown code block that models like to put it in.
func unfence(answer string) json.RawMessage {
	_, block, fenced := strings.Cut(answer, "```")
	if end := strings.LastIndex(block, "```"); fenced && end >= 0 && !json.Valid([]byte(answer)) {
		answer = strings.TrimPrefix(strings.TrimPrefix(block[:end], "json"), "JSON")
	}
	return json.RawMessage(strings.TrimSpace(answer))
}
