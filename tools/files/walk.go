package files

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"io/fs"
	"iter"
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/keel-agents/keel/tools/protect"
)

// children yields what a folder holds, by name. An error is the last thing yielded.
func (e entry) children(ctx context.Context) iter.Seq2[entry, error] {
	return func(yield func(entry, error) bool) {
		folder, err := e.parent.OpenRoot(e.local)
		if err != nil {
			yield(e, pathError(e.name, err))
			return
		}
		defer folder.Close()
		names, err := sortedNames(folder)
		if err != nil {
			yield(e, pathError(e.name, err))
			return
		}
		for _, base := range names {
			info, err := folder.Lstat(base)
			if errors.Is(err, fs.ErrNotExist) {
				continue // It was removed just now.
			}
			err = cmp.Or(ctx.Err(), err)
			if err != nil {
				yield(e, pathError(e.name, err))
				return
			}
			if !yield(entry{parent: folder, local: base, name: path.Join(e.name, base), info: info}, nil) {
				return
			}
		}
	}
}

func sortedNames(folder protect.Root) ([]string, error) {
	file, err := folder.Open(".")
	if err != nil {
		return nil, err
	}
	defer file.Close()
	names, err := file.Readdirnames(-1)
	if err != nil {
		return nil, err
	}
	slices.Sort(names)
	return names, nil
}

// walk visits e and all below it, and follows no link. As with [fs.WalkDir], visit
// may return [fs.SkipDir], and is called again for a folder that cannot be read.
func (e entry) walk(ctx context.Context, visit func(entry, error) error) error {
	err := visit(e, nil)
	if errors.Is(err, fs.SkipDir) {
		return nil
	}
	if err != nil || !e.info.IsDir() {
		return err
	}
	for child, err := range e.children(ctx) {
		if err != nil {
			return visit(e, err)
		}
		if err := child.walk(ctx, visit); err != nil {
			return err
		}
	}
	return nil
}

// search is a walk that skips secrets, unreadable folders, .git and, unless includeIgnored is set, what git
// ignores. It always enters start, which was asked for by name. visit can end it with [fs.SkipAll].
func (w *workspace) search(ctx context.Context, start entry, includeIgnored bool, visit func(entry) error) error {
	var rules ignoreRules
	if !includeIgnored {
		rules = w.rulesAbove(start.name)
	}
	err := start.walk(ctx, func(e entry, err error) error {
		if err != nil {
			return ctx.Err()
		}
		rules = rules.applyingTo(e.name)
		if e.name != start.name && (e.local == ".git" || w.isSecret(e) || rules.ignore(e)) {
			return fs.SkipDir
		}
		if err := visit(e); err != nil {
			return err
		}
		if e.info.IsDir() && !includeIgnored {
			rules = w.rulesIn(e, rules)
		}
		return nil
	})
	if errors.Is(err, fs.SkipAll) {
		return nil
	}
	return err
}

const maxIgnoreFile = 1 << 20

// ignoreRules are the lines of git's ignore files, from the outermost folder in.
// The last one that matches decides.
type ignoreRules []ignoreRule

type ignoreRule struct {
	folder      string // Where it applies: "", or a name and a slash.
	pattern     string // As doublestar takes it.
	anchored    bool   // It is for the path from folder, and not for the last part.
	negated     bool
	foldersOnly bool
}

// rulesAbove returns the rules of the folders that name is in.
func (w *workspace) rulesAbove(name string) ignoreRules {
	if name == "." {
		return nil
	}
	name = path.Dir(name)
	return w.rulesIn(entry{parent: w.root, local: name, name: name}, w.rulesAbove(name))
}

// rulesIn adds a folder's own rules to those from above it.
func (w *workspace) rulesIn(folder entry, rules ignoreRules) ignoreRules {
	has := func(base string) bool {
		_, err := folder.parent.Lstat(path.Join(folder.local, base))
		return err == nil
	}
	prefix := strings.TrimPrefix(folder.name+"/", "./")
	if has(".git") {
		// A repository inside another starts afresh.
		rules = append(rules, ignoreRule{folder: prefix, pattern: "*", negated: true})
		rules = append(rules, w.readRules(prefix, ".git/info/exclude")...)
	}
	if has(".gitignore") {
		rules = append(rules, w.readRules(prefix, ".gitignore")...)
	}
	return rules
}

// readRules finds no rules in a file that it cannot read, as git does.
func (w *workspace) readRules(folder, source string) ignoreRules {
	e, err := w.find(folder + source)
	if err != nil {
		return nil
	}
	file, err := e.open()
	if err != nil {
		return nil
	}
	defer file.Close()
	var rules ignoreRules
	for lines := bufio.NewScanner(io.LimitReader(file, maxIgnoreFile)); lines.Scan(); {
		if rule, ok := parseRule(folder, strings.TrimPrefix(lines.Text(), utf8BOM)); ok {
			rules = append(rules, rule)
		}
	}
	return rules
}

// toDoublestar translates git's glob syntax, which has character classes and no braces.
var toDoublestar = strings.NewReplacer(
	`\\`, `\\`, `\{`, `\{`, `\}`, `\}`, "{", `\{`, "}", `\}`,
	"[:alnum:]", "a-zA-Z0-9", "[:alpha:]", "a-zA-Z", "[:digit:]", "0-9", "[:xdigit:]", "0-9a-fA-F",
	"[:lower:]", "a-z", "[:upper:]", "A-Z", "[:blank:]", " \t", "[:space:]", " \t\r\n",
)

func parseRule(folder, line string) (ignoreRule, bool) {
	pattern := strings.TrimRight(line, " ")
	if pattern != line && strings.HasSuffix(pattern, `\`) {
		pattern += " "
	}
	if pattern == "" || pattern[0] == '#' {
		return ignoreRule{}, false
	}
	rule := ignoreRule{folder: folder}
	pattern, rule.negated = strings.CutPrefix(pattern, "!")
	pattern, rule.foldersOnly = strings.CutSuffix(pattern, "/")
	rule.anchored = strings.Contains(pattern, "/")
	if strings.HasSuffix(pattern, "/**") {
		pattern += "/*" // For git, a/** does not match a itself.
	}
	rule.pattern = toDoublestar.Replace(strings.TrimPrefix(pattern, "/"))
	return rule, doublestar.ValidatePattern(rule.pattern)
}

// applyingTo drops the rules of the folders that a walk has left by the time it reaches name.
func (rules ignoreRules) applyingTo(name string) ignoreRules {
	for len(rules) > 0 && !strings.HasPrefix(name, rules[len(rules)-1].folder) {
		rules = rules[:len(rules)-1]
	}
	return rules
}

func (rules ignoreRules) ignore(e entry) bool {
	for _, rule := range slices.Backward(rules) {
		subject := e.info.Name()
		if rule.anchored {
			subject = e.name[len(rule.folder):]
		}
		if (e.info.IsDir() || !rule.foldersOnly) && doublestar.MatchUnvalidated(rule.pattern, subject) {
			return !rule.negated
		}
	}
	return false
}
