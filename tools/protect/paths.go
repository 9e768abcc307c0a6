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

// pathSet is a set of paths that recognises each under any of its names.
type pathSet struct {
	names map[string]bool
	// via is the folders and links that are passed on the way to them.
	via map[string]bool
	// files recognises those that exist under any other name: a hard link, a mount, or another spelling.
	files []fs.FileInfo
}

// add adds a path. It returns the path with its folder resolved, and the path with all its links resolved.
func (p *pathSet) add(path string) []string {
	if path == "" {
		return nil
	}
	if p.names == nil {
		p.names, p.via = map[string]bool{}, map[string]bool{}
	}
	own, target := resolveParent(path), p.addRoute(path)
	p.names[foldName(path)], p.names[foldName(own)], p.names[foldName(target)] = true, true, true
	if info, err := os.Lstat(target); err == nil {
		p.files = append(p.files, info)
	}
	return []string{own, target}
}

// addRoute records each folder and link on the way to path, and returns the resolved path.
func (p *pathSet) addRoute(path string) string {
	target, err := resolveSteps(path, func(step string) { p.via[foldName(step)] = true })
	if err != nil {
		return path
	}
	return target
}

func (p *pathSet) has(path string, info fs.FileInfo) bool {
	return p.names[foldName(path)] || info != nil && slices.ContainsFunc(p.files, func(file fs.FileInfo) bool { return os.SameFile(file, info) })
}

func (p *pathSet) onRoute(path string) bool { return p.via[foldName(path)] }

// Resolve follows every link in an absolute path. Unlike [filepath.EvalSymlinks] it works if the target does
// not exist, which is needed to check a file before it is created. It fails only on a loop of links.
func Resolve(path string) (string, error) { return resolveSteps(path, func(string) {}) }

func resolveSteps(path string, visit func(step string)) (string, error) {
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
		links++
		if links > maxLinks {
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

// resolveOrKeep is [Resolve], but returns "" and a path that loops unchanged.
func resolveOrKeep(path string) string {
	target, err := Resolve(path)
	if err != nil || path == "" {
		return path
	}
	return target
}

// resolveParent follows every link of a path but the last.
func resolveParent(path string) string {
	return filepath.Join(resolveOrKeep(filepath.Dir(path)), filepath.Base(path))
}

// Within reports whether path is folder, or lies under it. It follows no links.
func Within(folder, path string) bool {
	rel, err := filepath.Rel(folder, path)
	return err == nil && folder != "" && filepath.IsLocal(rel)
}

// ancestors yields a path, and then each folder above it.
func ancestors(path string) iter.Seq[string] {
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
	// typesSuffix marks TypeScript's declarations, which give the variables' types and no values.
	typesSuffix = ".d.ts"
	// storeMarker is a file that every store has.
	storeMarker = "keel-format"

	tempPrefix, tempSuffix = ".keel-", ".tmp"

	// Another runtime's config and skills are recognised only by their default names, beside its store.
	usualStore, usualConfig, usualSkills = ".keel", "keel.yaml", "skills"
)

var (
	storeEntries   = []string{storeMarker, "jetstream", "keel-index", "lock", "token"}
	packageFolders = []string{"node_modules", "site-packages"}
	// templateSuffixes mark the .env files that list names and no values, to be committed.
	templateSuffixes = []string{".example", ".sample", ".template"}
)

// CallersFolder is the name of the folder that holds callers' own workspaces, as TENANT/USER. Wherever
// it is, all of it is secret but the workspace in use.
const CallersFolder = ".keel-callers"

// callersDepth returns 0 for a [CallersFolder], 1 for what is in one, 2 for a caller's workspace,
// and otherwise -1.
func callersDepth(path string) int {
	for depth := range 3 {
		if foldName(filepath.Base(path)) == CallersFolder {
			return depth
		}
		path = filepath.Dir(path)
	}
	return -1
}

// TempName returns the name for a temp file that is written beside its target and then renamed. Such names
// are secret, or a running command could write into the next version of a config or a skill.
func TempName(id string) string { return tempPrefix + id + tempSuffix }

// JournalName is the name of the file that lists a workspace's temp files during a change. It is secret too.
const JournalName = tempPrefix + "journal" + tempSuffix

func isTemp(name string) bool {
	return strings.HasPrefix(name, tempPrefix) && strings.HasSuffix(name, tempSuffix)
}

// IsEnvFile reports whether a name is .env or a variant such as .env.local, but not a template such as .env.example.
func IsEnvFile(name string) bool {
	name = foldName(name)
	return isVariant(envFile, name) && !slices.Contains(templateSuffixes, filepath.Ext(name)) && !strings.HasSuffix(name, typesSuffix)
}

// isCopyOf reports whether path is an editor's backup of original, such as keel.yaml~, keel.yaml.bak,
// .keel.yaml.swp or #keel.yaml#.
func isCopyOf(original, path string) bool {
	bare := func(path string) string { return strings.TrimLeft(foldName(filepath.Base(path)), ".#") }
	return filepath.Dir(original) == filepath.Dir(path) && isVariant(bare(original), bare(path)) &&
		!slices.Contains(templateSuffixes, filepath.Ext(path))
}

// isVariant reports whether name is base, alone or with more after a mark of punctuation.
func isVariant(base, name string) bool {
	rest, found := strings.CutPrefix(name, base)
	return found && (rest == "" || !unicode.IsLetter(rune(rest[0])))
}

// isSpecialName reports whether a name alone can make a file, or its folder, protected.
func isSpecialName(name string) bool {
	name = foldName(name)
	return IsEnvFile(name) || isTemp(name) || name == storeMarker || name == skillFile || name == CallersFolder
}

// foldName removes the differences that macOS or Windows ignore, so that another spelling does not get around
// a check: case, trailing dots and spaces, and NTFS stream suffixes.
func foldName(path string) string {
	folder, name := filepath.Split(path)
	name, _, _ = strings.Cut(name, "::")
	return strings.ToLower(folder + strings.TrimRight(name, ". "))
}

// mayBeStore reports whether folder has a store's marker. It is also true if that cannot be checked, or a
// command could make a folder above a store unreadable and then work from inside it.
func mayBeStore(folder string) bool {
	_, err := os.Lstat(filepath.Join(folder, storeMarker))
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
