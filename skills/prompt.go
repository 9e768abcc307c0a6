package skills

import (
	"fmt"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

const (
	maxSummaryBytes = 8000
	// maxDescription, in characters, is the Agent Skills specification's.
	maxDescription = 1024

	summaryHead = "Skills are instructions for particular tasks. When one fits the task, call " + LoadToolName +
		" with its id before you start, unless its instructions are already here, and follow them. " +
		LoadToolName + " also lists and reads a skill's files, and " + ListToolName + " searches the skills.\n"
	summaryTail = "\n\nThese are %d of %d skills. Search them all with " + ListToolName + " before you decide that none fits."
)

// Summary is what a system prompt says of the skills: at most 8 kB, the same bytes
// for the same skills, and empty if there are none.
func (ix *Index) Summary() string { return ix.summary() }

// summarize shortens descriptions before it leaves out skills.
func summarize(entries []*entry) string {
	if len(entries) == 0 {
		return ""
	}
	room := maxSummaryBytes - len(summaryHead) - len(summaryTail) - 20
	var lines string
	var shown int
	for _, width := range []int{maxDescription, 400, 200, 100} {
		lines, shown = joinFitting(entries, room, func(e *entry) string { return e.line(width) })
		if shown == len(entries) {
			return summaryHead + lines
		}
	}
	return summaryHead + lines + fmt.Sprintf(summaryTail, shown, len(entries))
}

func (e *entry) line(width int) string { return "\n- " + e.ID + ": " + text.Line(e.Description, width) }

// joinFitting joins as many of the first items as fit in room bytes, and counts them.
func joinFitting[T any](items []T, room int, show func(T) string) (string, int) {
	var out strings.Builder
	for i, item := range items {
		shown := show(item)
		if out.Len()+len(shown) > room {
			return out.String(), i
		}
		out.WriteString(shown)
	}
	return out.String(), len(items)
}

// Instructions returns a skill's instructions for a system prompt, after those of the skills that it depends
// on, each once. A text over maxBytes is cut, and says how to read the rest. It fails if the skill or a
// dependency is missing or unreadable, or if the dependencies form a cycle.
func (ix *Index) Instructions(id string, maxBytes int) ([]events.SkillLoaded, error) {
	entries, err := ix.withDependencies(id)
	if err != nil {
		return nil, err
	}
	loaded := make([]events.SkillLoaded, len(entries))
	for i, e := range entries {
		instructions, err := e.instructions()
		if err != nil {
			return nil, err
		}
		heading := "# Skill: " + e.ID + "\n\n"
		text := heading + page(instructions, loadArguments{ID: e.ID, Path: skillFile}, maxBytes-len(heading))
		loaded[i] = events.SkillLoaded{ID: e.ID, Bytes: len(text), Text: text}
	}
	return loaded, nil
}

// withDependencies puts each skill after all that it depends on.
func (ix *Index) withDependencies(id string) ([]*entry, error) {
	var ordered []*entry
	done := map[string]bool{}
	var visit func(id string, chain []string) error
	visit = func(id string, chain []string) error {
		e := ix.entry(id)
		switch {
		case done[id]:
			return nil
		case e == nil && len(chain) == 0:
			return ix.unknown(id)
		case e == nil:
			return fmt.Errorf("the skill %q depends on %q, which is missing or not allowed%s", chain[len(chain)-1], id, suggest(id, ix.ids))
		case slices.Contains(chain, id):
			return fmt.Errorf("skills depend on each other in a cycle: %s -> %s", strings.Join(chain, " -> "), id)
		}
		chain = append(chain, id)
		for _, dependency := range e.Dependencies {
			if err := visit(dependency, chain); err != nil {
				return err
			}
		}
		done[id], ordered = true, append(ordered, e)
		return nil
	}
	err := visit(id, nil)
	return ordered, err
}
