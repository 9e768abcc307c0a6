package skills

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools/protect"
)

// maxVisited bounds the work of listing a skill that holds a whole repository.
const maxVisited = 5000

var (
	errOutside = errors.New("it is outside the skill's folder; give a path relative to that")
	errPrivate = errors.New("it is private")
)

// resources is the files in a skill's folder that a model may read. It must be closed.
type resources struct {
	// dir is "" if the skill has no folder.
	dir     string
	root    protect.Root
	checker *protect.Checker
	// denied is the folders, inside this one, of skills that the run may not use.
	denied []string
}

type file struct {
	name string
	size int64
}

func (f file) String() string { return fmt.Sprintf("%s (%d bytes)", f.name, f.size) }

func (ix *Index) resourcesOf(e *entry) (f resources) {
	if e.folder == "" {
		return f
	}
	root, err := protect.OpenRoot(e.folder)
	if err != nil {
		return f // One that has gone has no files.
	}
	f = resources{dir: e.folder, root: root, checker: ix.policy().Checker(e.folder, "")}
	inside := e.folder + string(filepath.Separator)
	for _, other := range ix.all {
		if strings.HasPrefix(other.folder, inside) && ix.entry(other.ID) == nil {
			f.denied = append(f.denied, other.folder)
		}
	}
	return f
}

func (f resources) close() {
	if f.dir != "" {
		f.root.Close()
	}
}

// resolve follows a name's links, and checks the file at its real path. Files are then opened through root,
// so a link that is swapped in afterwards leads nowhere.
func (f resources) resolve(name string) (string, fs.FileInfo, error) {
	switch {
	case !filepath.IsLocal(name):
		return "", nil, errOutside
	case isPrivate(name):
		return "", nil, errPrivate
	case f.dir == "":
		return "", nil, fs.ErrNotExist
	}
	target, err := filepath.EvalSymlinks(filepath.Join(f.dir, name))
	if err != nil {
		return "", nil, err
	}
	name, err = filepath.Rel(f.dir, target)
	switch {
	case err != nil || !filepath.IsLocal(name):
		return "", nil, errOutside
	case isPrivate(name), f.checker.IsSecret(target),
		slices.ContainsFunc(f.denied, func(denied string) bool { return protect.Within(normalize(denied), normalize(target)) }):
		return "", nil, errPrivate
	}
	name = filepath.ToSlash(name)
	info, err := f.root.Lstat(name)
	return name, info, err
}

// isPrivate reports whether a name is one that no skill should expose, beyond what the policy protects: .git,
// and files such as .envrc and prod.env.
func isPrivate(name string) bool {
	for part := range strings.SplitSeq(strings.ToLower(filepath.ToSlash(name)), "/") {
		part, _, _ = strings.Cut(part, ":")
		part = strings.TrimRight(part, ". ")
		if part == ".git" || part == ".envrc" || protect.IsEnvFile(part) || strings.HasSuffix(part, ".env") {
			return true
		}
	}
	return false
}

// read returns a file's text, or a folder's list of files.
func (f resources) read(name string) (string, error) {
	content, err := f.content(name)
	if errors.Is(err, fs.ErrNotExist) {
		names := []string{skillFile}
		for _, file := range f.list(".") {
			names = append(names, file.name)
		}
		return "", fmt.Errorf(`the skill has no file %q%s; the path "." lists its files`, text.Line(name, 200), suggest(name, names))
	}
	if err != nil {
		return "", fmt.Errorf("cannot read %q: %w", text.Line(name, 200), withoutPath(err))
	}
	return content, nil
}

func (f resources) content(name string) (string, error) {
	target, info, err := f.resolve(name)
	if name == "." || err == nil && info.IsDir() {
		var lines []string
		for _, file := range f.list(name) {
			lines = append(lines, file.String())
		}
		return cmp.Or(strings.Join(lines, "\n"), "[It has no files.]"), nil
	}
	if err != nil {
		return "", err
	}
	if info.Size() > maxFileBytes {
		return "", errTooLarge
	}
	data, _, err := readHead(f.root.Lstat, f.root.Open, target, maxFileBytes)
	if err != nil {
		return "", err
	}
	content, err := text.Decode(data)
	if err != nil {
		return "", fmt.Errorf("it %w", err)
	}
	return content, nil
}

// list returns the files under a folder: references, templates and scripts, then the rest.
func (f resources) list(under string) (files []file) {
	if f.dir == "" {
		return nil
	}
	visited := 0
	_ = fs.WalkDir(os.DirFS(f.dir), under, func(name string, child fs.DirEntry, err error) error {
		visited++
		if visited > maxVisited {
			return fs.SkipAll
		}
		if err != nil || name == under || isSkillFile(name) {
			return nil // What cannot be read is not listed.
		}
		_, info, err := f.resolve(name)
		if child.IsDir() && (err != nil || isIgnored(child.Name())) {
			return fs.SkipDir
		}
		if err == nil && info.Mode().IsRegular() {
			files = append(files, file{name: name, size: info.Size()})
		}
		return nil
	})
	precedence := func(f file) int { return slices.Index([]string{"scripts", "templates", "references"}, f.kind()) }
	slices.SortStableFunc(files, func(a, b file) int { return precedence(b) - precedence(a) })
	return files
}

func (f file) kind() string {
	top, _, _ := strings.Cut(f.name, "/")
	return top
}

// summaryWidth bounds, in characters, what an overview says of one file.
const summaryWidth = 120

// fileSummary is what follows a file's name in an overview.
func (f resources) fileSummary(file file) string {
	const script = "a script, which has not been run"
	if file.kind() == "assets" {
		return ""
	}
	head := f.head(file.name)
	if isScript(file, head) {
		if purpose := purposeOf(file.name, head); purpose != "" {
			return ": " + purpose + " (" + script + ")"
		}
		return ": " + script
	}
	if summary := summaryOf(head); summary != "" {
		return ": " + summary
	}
	return ""
}

// head returns the start of a text file, or "" if it is binary or cannot be read.
func (f resources) head(name string) string {
	target, _, err := f.resolve(name)
	if err != nil {
		return ""
	}
	data, _, err := readHead(f.root.Lstat, f.root.Open, target, headBytes)
	head := decode(data)
	if err != nil || strings.ContainsRune(head, 0) {
		return ""
	}
	return head
}

// summaryOf returns the description in a file's front matter, or else its first
// line, and the next if that is a heading.
func summaryOf(head string) string {
	if frontMatter, body, err := split(head); err == nil {
		m, _ := parseMapping(frontMatter) // The body serves if this is not YAML.
		head = cmp.Or(m.text("description"), body)
	}
	var parts []string
	for line := range strings.Lines(head) {
		if words := strings.TrimSpace(strings.TrimLeft(line, "#")); words != "" {
			parts = append(parts, words)
			if len(parts) == 2 || line[0] != '#' {
				break
			}
		}
	}
	return text.Line(strings.Join(parts, " - "), summaryWidth)
}
