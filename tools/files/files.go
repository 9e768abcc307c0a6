// Package files has the built-in tools that work on files. They cannot leave the
// agent's workspace, by a path or by a link.
package files

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/protect"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
)

const downloadTimeout = 10 * time.Minute

// Tools returns the file tools, download_file and view_image. Each call keeps to the rule as it is then.
func Tools(rule func() protect.Policy) []tools.Tool {
	// Of the tools that write, only mkdir may be made again. Any other could undo
	// a change that came after its first try.
	repeatable, sensitive := tools.Idempotent(), tools.Sensitive()
	return []tools.Tool{
		define(rule, "cwd", "Gives the absolute path of the workspace. Other tools' paths start there.",
			(*workspace).cwd, repeatable),
		define(rule, "ls", "Lists a folder of the workspace. A folder's name ends in a slash.",
			(*workspace).ls, repeatable),
		define(rule, "exists", "Says whether a path exists, and what it is.",
			(*workspace).exists, repeatable),
		define(rule, "read_file", "Reads a text file of the workspace. A long file comes in pages.",
			(*workspace).readFile, repeatable),
		define(rule, "glob", "Finds files and folders by name. Skips what git ignores.",
			(*workspace).glob, repeatable),
		define(rule, "find_text", "Finds the lines that hold a text or match a pattern, as path:line:text. Skips binary files and what git ignores.",
			(*workspace).findText, repeatable),
		define(rule, "view_image", "Shows you a PNG, JPEG, GIF or WebP image of the workspace.",
			(*workspace).viewImage, repeatable, needs(events.NeedsVision)),
		guard(rule, (*workspace).skillsWritten, define(rule, "write_file", "Creates a file and its folders, or replaces a whole file. To change part of one, use edit.",
			(*workspace).writeFile, sensitive)),
		guard(rule, (*workspace).skillsEdited, define(rule, "edit", "Replaces text in a file. old_text must match exactly once, unless replace_all is set. The file keeps its line endings.",
			(*workspace).edit, sensitive)),
		guard(rule, (*workspace).skillsBatchEdited, define(rule, "batch_edit", "Makes several edits, in order, in one or more files. If any fails, none is made.",
			(*workspace).batchEdit, sensitive)),
		guard(rule, (*workspace).skillsMade, define(rule, "mkdir", "Creates a folder, and any that are missing above it.",
			(*workspace).mkdir, sensitive, repeatable)),
		guard(rule, (*workspace).skillsRemoved, define(rule, "rm", "Removes a file, a link or a folder.",
			(*workspace).rm, sensitive)),
		guard(rule, (*workspace).skillsRenamed, define(rule, "rename", "Renames or moves a file or folder.",
			(*workspace).rename, sensitive)),
		guard(rule, (*workspace).skillsCopied, define(rule, "copy", "Copies a file, or a folder with all that it holds.",
			(*workspace).copy, sensitive)),
		guard(rule, (*workspace).skillsDownloaded, define(rule, "download_file", "Downloads an http or https URL to a file of the workspace.",
			(*workspace).download, sensitive, tools.Timeout(downloadTimeout))),
	}
}

// define makes a tool that opens its call's workspace, and runs in it.
func define[In, Out any](
	rule func() protect.Policy, name, description string,
	run func(*workspace, context.Context, In) (Out, error), opts ...tools.Option,
) tools.Tool {
	return tools.Func(name, description, func(ctx context.Context, call tools.Call, args In) (out Out, err error) {
		w, err := openWorkspace(call, rule())
		if err != nil {
			return out, err
		}
		defer w.root.Close()
		if err := w.repairIfIdle(); err != nil {
			return out, err
		}
		return run(w, ctx, args)
	}, append(opts, tools.OnHost())...)
}

func needs(need events.Need) tools.Option {
	return func(s *events.ToolSpec) { s.Needs = need }
}

const (
	maxSkillsNamed = 4
	maxNameShown   = 200
)

func errPrivate(path string) error { return fmt.Errorf("%s is private to Keel", path) }

// mayChange is asked as a change is made, since a link may lead elsewhere than when approval was asked for.
func (w *workspace) mayChange(name string, kind protect.Level) error {
	switch {
	case kind == protect.Secret:
		return fmt.Errorf("%s is, holds or leads to something that is private to Keel", name)
	case kind == protect.Skill && !w.approved:
		return fmt.Errorf("%w: %s belongs to the skills, which change only in a call that a person has approved", tools.ErrNotBegun, name)
	}
	return nil
}

// guarded is a tool that may change a skill.
type guarded[In any] struct {
	tools.Tool
	rule func() protect.Policy
	// skills returns the names of what a call would change among the skills.
	skills func(*workspace, In) []string
}

func guard[In any](rule func() protect.Policy, skills func(*workspace, In) []string, tool tools.Tool) tools.Tool {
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
	if err != nil || w.checker.LevelOfEntry(w.abs(name)) != protect.Skill {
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
	if kind, _ := w.checker.LevelOfMove(w.abs(from), w.abs(to)); kind != protect.Skill {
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
	if kind, _ := w.checker.LevelOfCopy(w.abs(from), w.abs(to)); kind != protect.Skill {
		return nil
	}
	return []string{to}
}
