package protect

import (
	"errors"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"unicode"
)

// maxLinks ends a loop of links.
const maxLinks = 40

// places is a set of paths, under each name that they have.
type places struct {
	names map[string]bool
	// passed is the folders and links on the way to them.
	passed map[string]bool
	// files tells those that exist under any other name: a hard link, a mount, another spelling.
	files []fs.FileInfo
}

// add returns the path's own place, and the one that it leads to.
func (p *places) add(path string) []string {
	if path == "" {
		return nil
	}
	if p.names == nil {
		p.names, p.passed = map[string]bool{}, map[string]bool{}
	}
	own, target := ownPlace(path), p.pass(path)
	p.names[fold(path)], p.names[fold(own)], p.names[fold(target)] = true, true, true
	if info, err := os.Lstat(target); err == nil {
		p.files = append(p.files, info)
	}
	return []string{own, target}
}

// pass notes the way to a path, and returns where that ends.
func (p *places) pass(path string) string {
	target, err := follow(path, func(step string) { p.passed[fold(step)] = true })
	if err != nil {
		return path
	}
	return target
}

func (p *places) has(path string, info fs.FileInfo) bool {
	return p.names[fold(path)] || info != nil && slices.ContainsFunc(p.files, func(file fs.FileInfo) bool { return os.SameFile(file, info) })
}

func (p *places) reachedThrough(path string) bool { return p.passed[fold(path)] }

// Resolve returns the place that an absolute path leads to, even if nothing is there.
func Resolve(path string) (string, error) { return follow(path, func(string) {}) }

func follow(path string, visit func(step string)) (string, error) {
	at, rest := split(path)
	for links := 0; len(rest) > 0; {
		next := filepath.Join(at, rest[0])
		rest = rest[1:]
		visit(next)
		target, err := os.Readlink(next)
		if err != nil { // It is no link.
			at = longName(next)
			continue
		}
		if links++; links > maxLinks {
			return "", errors.New("too many links")
		}
		root, names := split(target)
		if filepath.IsAbs(target) {
			at = root
		}
		rest = append(names, rest...)
	}
	return at, nil
}

func split(path string) (root string, names []string) {
	volume := filepath.VolumeName(path)
	isSeparator := func(r rune) bool { return r == '/' || r == filepath.Separator }
	return volume + string(filepath.Separator), strings.FieldsFunc(path[len(volume):], isSeparator)
}

// longName spells out a short name of Windows, such as KEEL~1.
func longName(path string) string {
	if runtime.GOOS != "windows" {
		return path
	}
	if long, err := filepath.EvalSymlinks(path); err == nil {
		return long
	}
	return path
}

// resolved leaves "", and a path that loops, as they are.
func resolved(path string) string {
	target, err := Resolve(path)
	if err != nil || path == "" {
		return path
	}
	return target
}

// ownPlace follows every link of a path but the last.
func ownPlace(path string) string {
	return filepath.Join(resolved(filepath.Dir(path)), filepath.Base(path))
}

// Within reports whether path is folder, or lies under it. It follows no links.
func Within(folder, path string) bool {
	rel, err := filepath.Rel(folder, path)
	return err == nil && folder != "" && filepath.IsLocal(rel)
}

// upFrom yields a path, and then each folder above it.
func upFrom(path string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for yield(path) && path != filepath.Dir(path) {
			path = filepath.Dir(path)
		}
	}
}

func folderOf(path string) string {
	if path == "" {
		return ""
	}
	return filepath.Dir(path)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

const (
	envFile   = ".env"
	skillFile = "skill.md"
	// typesEnding marks TypeScript's declarations, which give the variables' types and no values.
	typesEnding = ".d.ts"
	// storeMark is a file that every store has.
	storeMark = "keel-format"

	draftPrefix, draftSuffix = ".keel-", ".tmp"

	// Another runtime's files are known only under their usual names, beside its store.
	usualStore, usualConfig, usualSkills = ".keel", "keel.yaml", "skills"
)

var (
	storeEntries   = []string{storeMark, "jetstream", "lock", "token"}
	packageFolders = []string{"node_modules", "site-packages"}
	// templateEndings mark the .env files that list names and no values, to be committed.
	templateEndings = []string{".example", ".sample", ".template"}
)

// TempName returns the name for a file that is written beside its place and then renamed.
// Such a name is secret, or a command could fill the draft of a config or a skill.
func TempName(id string) string { return draftPrefix + id + draftSuffix }

// JournalName is a secret name, like a draft's, for the list of a workspace's drafts.
const JournalName = draftPrefix + "journal" + draftSuffix

func isDraft(name string) bool {
	return strings.HasPrefix(name, draftPrefix) && strings.HasSuffix(name, draftSuffix)
}

// IsEnvFile reports whether a name is .env or a variant such as .env.local, but not a template such as .env.example.
func IsEnvFile(name string) bool {
	name = fold(name)
	return isVariant(envFile, name) && !slices.Contains(templateEndings, filepath.Ext(name)) && !strings.HasSuffix(name, typesEnding)
}

// isCopyOf covers keel.yaml~, keel.yaml.bak, .keel.yaml.swp and #keel.yaml#.
func isCopyOf(original, path string) bool {
	bare := func(path string) string { return strings.TrimLeft(fold(filepath.Base(path)), ".#") }
	return filepath.Dir(original) == filepath.Dir(path) && isVariant(bare(original), bare(path)) &&
		!slices.Contains(templateEndings, filepath.Ext(path))
}

// isVariant reports whether name is base, alone or with more after a mark of punctuation.
func isVariant(base, name string) bool {
	rest, found := strings.CutPrefix(name, base)
	return found && (rest == "" || !unicode.IsLetter(rune(rest[0])))
}

// isTelling reports whether a name alone can make a place protected, or its folder.
func isTelling(name string) bool {
	name = fold(name)
	return IsEnvFile(name) || isDraft(name) || name == storeMark || name == skillFile
}

// fold overlooks what macOS or Windows would: case, dots and spaces at the end, and a file's streams.
func fold(path string) string {
	folder, name := filepath.Split(path)
	name, _, _ = strings.Cut(name, "::")
	return strings.ToLower(folder + strings.TrimRight(name, ". "))
}

// mayBeStore is also true if it cannot tell, or a command could close a folder above a store and work from inside.
func mayBeStore(folder string) bool {
	_, err := os.Lstat(filepath.Join(folder, storeMark))
	return !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR)
}

func isProject(folder string) bool { return mayBeStore(filepath.Join(folder, usualStore)) }

func envFilesIn(folder string) (paths []string) {
	if folder == "" {
		return nil
	}
	entries, _ := os.ReadDir(folder) // Those that cannot be listed are still secret by name.
	for _, entry := range entries {
		if IsEnvFile(entry.Name()) {
			paths = append(paths, filepath.Join(folder, entry.Name()))
		}
	}
	return paths
}

func storeEntriesIn(store string) (paths []string) {
	if store == "" {
		return nil
	}
	for _, name := range storeEntries {
		paths = append(paths, filepath.Join(store, name))
	}
	return paths
}
