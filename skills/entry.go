package skills

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
)

// entry is one good version of a skill.
type entry struct {
	Skill
	// folder holds the skill's files, and has no link in its path. A skill from Go has none.
	folder string
	// front tells this version of the file from later ones.
	front            string
	dependenciesLine int
	// lastBody stands in once the file is broken or gone.
	lastBody atomic.Pointer[string]
	terms    func() terms
}

func newEntry(s Skill) *entry {
	return &entry{Skill: s, terms: sync.OnceValue(func() terms { return termsOf(s) })}
}

// body reads what follows the front matter.
func (e *entry) body() (string, error) {
	if e.Path == "" {
		return e.Body, nil
	}
	doc, err := readDocument(e.Path, maxFileBytes)
	if err == nil && !doc.whole {
		err = errTooLarge
	}
	if err == nil && doc.front == e.front {
		e.lastBody.Store(&doc.body)
		return doc.body, nil
	}
	if last := e.lastBody.Load(); last != nil {
		return *last, nil
	}
	if err != nil {
		return "", fmt.Errorf("read the skill %q: %w", e.ID, withoutPath(err))
	}
	return doc.body, nil
}

// instructions is the body and the examples, as a model reads them.
func (e *entry) instructions() (string, error) {
	body, err := e.body()
	if err != nil {
		return "", err
	}
	var out strings.Builder
	out.WriteString(strings.TrimSpace(body))
	if out.Len() == 0 {
		out.WriteString(e.Description)
	}
	if len(e.Examples) > 0 {
		out.WriteString("\n\n## Examples")
	}
	for _, example := range e.Examples {
		fmt.Fprintf(&out, "\n\nInput: %s\nOutput: %s", example.Input, example.Output)
	}
	return out.String(), nil
}
