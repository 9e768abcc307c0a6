package skills

import (
	"fmt"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
)

// Bring returns a skill's instructions for a system prompt, after those of the skills
// that it depends on, each once. One that exceeds maxBytes says how to read the rest.
func (ix *Index) Bring(id string, maxBytes int) ([]events.SkillLoaded, error) {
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
