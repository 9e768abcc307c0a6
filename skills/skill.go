package skills

import (
	"encoding/json"
	"fmt"
)

// Skill is a skill's front matter, and where to find the rest.
type Skill struct {
	// ID is what permissions, prompts and the model call the skill.
	ID string `json:"id"`
	// Description is all that the model sees of the skill until it is loaded.
	Description string   `json:"description"`
	Tags        []string `json:"tags"`
	Category    string   `json:"category,omitempty"`
	// Tools narrows the agent's tools while the skill is matched. Nil leaves them all.
	Tools []string `json:"tools,omitzero"`
	// Dependencies is the ids of the skills that are loaded with this one.
	Dependencies []string  `json:"dependencies,omitempty"`
	Examples     []Example `json:"examples,omitempty"`
	// Permissions is what the skill declares that it needs. It grants nothing: load_skill tells the model
	// which of it the agent has.
	Permissions json.RawMessage `json:"permissions,omitempty"`
	// OutputSchema is a JSON Schema for the answer of a run that this skill was matched or triggered for.
	OutputSchema json.RawMessage `json:"output_schema,omitempty"`
	Trigger      Trigger         `json:"trigger,omitzero"`
	// DisableModelInvocation hides the skill from the model, which can neither list, search nor load it. Its
	// trigger, or a prompt that names it, still makes it lead a run.
	DisableModelInvocation bool `json:"disable_model_invocation,omitempty"`

	// Path is the SKILL.md. It is empty for a skill that Go code registered, which has a Body.
	Path string `json:"path,omitempty"`
	Body string `json:"body,omitempty"`
}

// Example is a prompt and a good answer to it.
type Example struct {
	Input  string `json:"input"`
	Output string `json:"output"`
}

// Problem is a mistake in a skill, or a file that cannot be read.
type Problem struct {
	Path string
	// Line is 0 if no one line is at fault.
	Line int
	// ID is the skill's id, or the best guess at it.
	ID  string
	Err error
}

func (p Problem) Error() string {
	switch {
	case p.Path == "":
		return fmt.Sprintf("skill %q: %v", p.ID, p.Err)
	case p.Line == 0:
		return fmt.Sprintf("%s: %v", p.Path, p.Err)
	}
	return fmt.Sprintf("%s:%d: %v", p.Path, p.Line, p.Err)
}

func (p Problem) Unwrap() error { return p.Err }

// lineError is a mistake on a line of a SKILL.md.
type lineError struct {
	line int
	error
}

func (e lineError) Unwrap() error { return e.error }

func errorAt(line int, format string, args ...any) error {
	return lineError{line, fmt.Errorf(format, args...)}
}
