// Package keyfile reads a key from a file that may be replaced while the process runs, and
// lists such files so that the runtime can keep agents from them.
//
// Begin with [New].
package keyfile

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"unicode"

	"github.com/keel-agents/keel/internal/text"
)

// maxSize is ample for a signed token.
const maxSize = 64 << 10

// File is the absolute path of a file that holds a key.
type File string

// The list is of the whole process, since a provider that a Go program makes and wraps
// has no other way to tell the runtime of its file.
var (
	mu    sync.Mutex
	paths []string
)

// New returns the file at a path, which need not exist yet, and adds it to [Paths].
func New(path string) File {
	if absolute, err := filepath.Abs(path); err == nil {
		path = absolute
	}
	mu.Lock()
	defer mu.Unlock()
	if !slices.Contains(paths, path) {
		paths = append(paths, path)
	}
	return File(path)
}

// Paths returns every file that [New] was given, even by a config that has since been
// replaced: its key may still be valid. A folder that was named by mistake is left out.
func Paths() []string {
	mu.Lock()
	all := slices.Clone(paths)
	mu.Unlock()
	return slices.DeleteFunc(all, func(path string) bool {
		info, err := os.Stat(path)
		return err == nil && info.IsDir()
	})
}

// Read returns the key that the file holds now, less white space around it. An error
// never quotes the content.
func (f File) Read() (string, error) {
	info, err := os.Stat(string(f))
	if err != nil {
		return "", err
	}
	// Reading a pipe or a device could block for ever.
	if !info.Mode().IsRegular() || info.Size() > maxSize {
		return "", fmt.Errorf("%s is not a regular file of at most %d KiB", f, maxSize>>10)
	}
	data, err := os.ReadFile(string(f))
	if err != nil {
		return "", err
	}
	content, err := text.Decode(data)
	key := strings.TrimSpace(content)
	if err != nil || key == "" || strings.ContainsFunc(key, unicode.IsControl) {
		return "", errors.New(string(f) + " must hold the key alone, as one line of text")
	}
	return key, nil
}
