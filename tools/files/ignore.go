package files

import (
	"bufio"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
)

const maxIgnoreFile = 1 << 20

// ignoreRules are the lines of git's ignore files, from the outermost folder in.
// The last one that matches decides.
type ignoreRules []ignoreRule

type ignoreRule struct {
	folder      string // Where it holds: "", or a name and a slash.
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

// toDoublestar mends where the two syntaxes differ: git has classes, and no braces.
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

// inForceAt drops the rules of folders that a walk has left by the time it is at name.
func (rules ignoreRules) inForceAt(name string) ignoreRules {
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
