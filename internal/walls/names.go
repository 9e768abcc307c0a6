package walls

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"unicode"
)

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

// DraftName returns the name for a file that is written beside its place and then renamed.
// Such a name is secret, or a command could fill the draft of a config or a skill.
func DraftName(id string) string { return draftPrefix + id + draftSuffix }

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
