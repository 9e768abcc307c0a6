package files

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/protect"
)

const downloadTimeout = 10 * time.Minute

// Tools returns the file tools, including download_file and view_image. policy must not be nil, and is called
// at the start of each call. The tools that write are sensitive, and those that would change a skill are also
// [tools.Guarded].
func Tools(policy func() protect.Policy) []tools.Tool {
	// Of the tools that write, only mkdir may be retried after a crash. Any other could undo
	// a change that came after its first attempt.
	idempotent, sensitive := tools.Idempotent(), tools.Sensitive()
	return []tools.Tool{
		define(policy, "cwd", "Gives the absolute path of the workspace. Other tools' paths start there.",
			(*workspace).cwd, idempotent),
		define(policy, "ls", "Lists a folder of the workspace. A folder's name ends in a slash.",
			(*workspace).ls, idempotent),
		define(policy, "exists", "Says whether a path exists, and what it is.",
			(*workspace).exists, idempotent),
		define(policy, "read_file", "Reads a text file of the workspace. A long file comes in pages.",
			(*workspace).readFile, idempotent),
		define(policy, "glob", "Finds files and folders by name. Skips what git ignores.",
			(*workspace).glob, idempotent),
		define(policy, "find_text", "Finds the lines that hold a text or match a pattern, as path:line:text. Skips binary files and what git ignores.",
			(*workspace).findText, idempotent),
		define(policy, "view_image", "Shows you a PNG, JPEG, GIF or WebP image, from a path of the workspace or from a url.",
			(*workspace).viewImage, idempotent, needs(events.NeedsVision), tools.Timeout(downloadTimeout), downloadsBy("url")),
		guard(policy, (*workspace).skillsWritten, define(policy, "write_file", "Creates a file and its folders, or replaces a whole file. To change part of one, use edit. A file keeps its encoding and line endings.",
			(*workspace).writeFile, sensitive)),
		guard(policy, (*workspace).skillsEdited, define(policy, "edit", "Replaces text in a file. old_text must match exactly once, unless replace_all is set. The file keeps its line endings.",
			(*workspace).edit, sensitive)),
		guard(policy, (*workspace).skillsBatchEdited, define(policy, "batch_edit", "Makes several edits, in order, in one or more files. If any fails, none is made.",
			(*workspace).batchEdit, sensitive)),
		guard(policy, (*workspace).skillsCreated, define(policy, "mkdir", "Creates a folder, and any that are missing above it.",
			(*workspace).mkdir, sensitive, idempotent)),
		guard(policy, (*workspace).skillsRemoved, define(policy, "rm", "Removes a file, a link or a folder.",
			(*workspace).rm, sensitive)),
		guard(policy, (*workspace).skillsRenamed, define(policy, "rename", "Renames or moves a file or folder.",
			(*workspace).rename, sensitive)),
		guard(policy, (*workspace).skillsCopied, define(policy, "copy", "Copies a file, or a folder with all that it holds.",
			(*workspace).copy, sensitive)),
		guard(policy, (*workspace).skillsDownloaded, define(policy, "download_file", "Downloads an http or https URL to a file of the workspace.",
			(*workspace).download, sensitive, tools.Timeout(downloadTimeout))),
	}
}

// define makes a tool that opens its call's workspace, and runs in it.
func define[In, Out any](
	policy func() protect.Policy, name, description string,
	run func(*workspace, context.Context, In) (Out, error), opts ...tools.Option,
) tools.Tool {
	return tools.Func(name, description, func(ctx context.Context, call tools.Call, args In) (out Out, err error) {
		w, err := openWorkspace(call, policy())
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

// downloadsBy puts the calls that have an argument under the agent's permission and approvals for download_file.
func downloadsBy(argument string) tools.Option {
	return func(s *events.ToolSpec) { s.ActsAs = map[string]string{argument: "download_file"} }
}

const (
	maxSkillsNamed = 4
	maxNameShown   = 200
)

func errPrivate(path string) error { return fmt.Errorf("%s is private to Keel", path) }

// checkChange refuses a change to a secret, and one to a skill without approval. It is called as the change
// is made, since a link may lead elsewhere now than when approval was requested.
func (w *workspace) checkChange(name string, level protect.Level) error {
	switch {
	case level == protect.Secret:
		return fmt.Errorf("%s is, holds or leads to something that is private to Keel", name)
	case level == protect.Skill && !w.approved:
		return fmt.Errorf("%w: %s belongs to the skills, which change only in a call that a person has approved", tools.ErrNotBegun, name)
	}
	return nil
}

// guarded is a tool that needs a person's approval if a call would change a skill.
type guarded[In any] struct {
	tools.Tool
	policy func() protect.Policy
	// skills returns the names of what a call would change among the skills.
	skills func(*workspace, In) []string
}

func guard[In any](policy func() protect.Policy, skills func(*workspace, In) []string, tool tools.Tool) tools.Tool {
	return guarded[In]{Tool: tool, policy: policy, skills: skills}
}

// ApprovalReason names the skills that a call would change. It returns "" for a call that is bound to fail.
func (g guarded[In]) ApprovalReason(_ context.Context, call tools.Call) string {
	var args In
	if err := json.Unmarshal(call.Arguments, &args); err != nil {
		return ""
	}
	w, err := openWorkspace(call, g.policy())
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
func (w *workspace) skillsCreated(args pathArgs) []string        { return w.skillAt(args.Path) }
func (w *workspace) skillsDownloaded(args downloadArgs) []string { return w.skillAt(args.Path) }
func (w *workspace) skillsGenerated(args generateArgs) []string  { return w.skillAt(args.Path) }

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
	if level, _ := w.checker.LevelOfMove(w.abs(from), w.abs(to)); level != protect.Skill {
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
	if level, _ := w.checker.LevelOfCopy(w.abs(from), w.abs(to)); level != protect.Skill {
		return nil
	}
	return []string{to}
}
