package files

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/internal/walls"
	"github.com/keel-agents/keel/tools"
)

const (
	maxSkillsNamed = 4
	maxNameShown   = 200
)

func errPrivate(path string) error { return fmt.Errorf("%s is private to Keel", path) }

// mayChange is asked as a change is made, since a link may lead elsewhere than when approval was asked for.
func (w *workspace) mayChange(name string, kind walls.Kind) error {
	switch {
	case kind == walls.Secret:
		return fmt.Errorf("%s is, holds or leads to something that is private to Keel", name)
	case kind == walls.Skill && !w.approved:
		return fmt.Errorf("%w: %s belongs to the skills, which change only in a call that a person has approved", tools.ErrNotBegun, name)
	}
	return nil
}

// guarded is a tool that may change a skill.
type guarded[In any] struct {
	tools.Tool
	rule func() walls.Rule
	// skills returns the names of what a call would change among the skills.
	skills func(*workspace, In) []string
}

func guard[In any](rule func() walls.Rule, skills func(*workspace, In) []string, tool tools.Tool) tools.Tool {
	return guarded[In]{Tool: tool, rule: rule, skills: skills}
}

// ApprovalReason has none for a call that is bound to fail.
func (g guarded[In]) ApprovalReason(_ context.Context, call tools.Call) string {
	var args In
	if err := json.Unmarshal(call.Arguments, &args); err != nil {
		return ""
	}
	w, err := openWorkspace(call, g.rule())
	if err != nil {
		return ""
	}
	defer w.root.Close()
	names := slices.Compact(slices.Sorted(slices.Values(g.skills(w, args))))
	if len(names) == 0 {
		return ""
	}
	var shown []string
	for _, name := range names[:min(len(names), maxSkillsNamed)] {
		shown = append(shown, text.Line(name, maxNameShown))
	}
	if more := len(names) - len(shown); more > 0 {
		shown = append(shown, fmt.Sprintf("%d more", more))
	}
	return fmt.Sprintf("it changes skills (%s), which instruct agents and can start any of them", strings.Join(shown, ", "))
}

func (w *workspace) skillAt(path string) []string {
	name, err := w.resolve(path)
	if err != nil || w.walls.OfEntry(w.abs(name)) != walls.Skill {
		return nil
	}
	return []string{name}
}

func (w *workspace) skillsWritten(args writeArgs) []string       { return w.skillAt(args.Path) }
func (w *workspace) skillsEdited(args editArgs) []string         { return w.skillAt(args.Path) }
func (w *workspace) skillsMade(args pathArgs) []string           { return w.skillAt(args.Path) }
func (w *workspace) skillsDownloaded(args downloadArgs) []string { return w.skillAt(args.Path) }
func (w *workspace) skillsDrawn(args generateArgs) []string      { return w.skillAt(args.Path) }

func (w *workspace) skillsBatchEdited(args batchArgs) (names []string) {
	for _, edit := range args.Edits {
		names = append(names, w.skillAt(edit.Path)...)
	}
	return names
}

func (w *workspace) skillsRemoved(args rmArgs) []string {
	return w.skillsRenamed(transferArgs{Path: args.Path, Destination: args.Path})
}

func (w *workspace) skillsRenamed(args transferArgs) []string {
	from, fromErr := w.resolveEntry(args.Path)
	to, toErr := w.resolveEntry(args.Destination)
	if fromErr != nil || toErr != nil {
		return nil
	}
	if kind, _ := w.walls.OfMove(w.abs(from), w.abs(to)); kind != walls.Skill {
		return nil
	}
	return []string{from, to}
}

func (w *workspace) skillsCopied(args transferArgs) []string {
	from, fromErr := w.resolve(args.Path)
	to, toErr := w.resolveEntry(args.Destination)
	if fromErr != nil || toErr != nil {
		return nil
	}
	if kind, _ := w.walls.OfCopy(w.abs(from), w.abs(to)); kind != walls.Skill {
		return nil
	}
	return []string{to}
}
