// Package files has the built-in tools that work on files. They cannot leave the
// agent's workspace, by a path or by a link.
package files

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/keel-agents/keel/tools"
)

// Tools returns ls and read_file. They keep away from any file named .env, and
// from the private files and folders, which hold keys and other sessions' talk.
func Tools(private ...string) []tools.Tool {
	g := guard{private: private}
	return []tools.Tool{
		tools.Func("ls", "Lists a folder of the workspace. A folder's name ends in a slash.",
			g.ls, tools.Idempotent(), tools.OnHost()),
		tools.Func("read_file", "Reads a text file of the workspace. A long file comes in pages.",
			g.readFile, tools.Idempotent(), tools.OnHost()),
	}
}

type guard struct {
	private []string
}

// open opens a file or folder of the workspace for reading.
func (g guard) open(workspace, path string) (*os.File, fs.FileInfo, error) {
	name := filepath.Clean(cmp.Or(path, "."))
	if filepath.IsAbs(name) {
		name, _ = filepath.Rel(workspace, name)
	}
	if !filepath.IsLocal(name) {
		return nil, nil, fmt.Errorf("%s is outside the workspace", path)
	}
	root, err := os.OpenRoot(workspace)
	if err != nil {
		return nil, nil, describe("the workspace", err)
	}
	defer root.Close()

	info, err := root.Stat(name)
	switch {
	case err != nil:
		return nil, nil, describe(path, err)
	case g.isPrivate(filepath.Join(workspace, name)):
		return nil, nil, fmt.Errorf("%s is private to Keel", path)
	case !info.IsDir() && !info.Mode().IsRegular():
		return nil, nil, fmt.Errorf("%s is not a regular file", path) // Opening a pipe would block.
	}
	file, err := root.Open(name)
	if err != nil {
		return nil, nil, describe(path, err)
	}
	return file, info, nil
}

// isPrivate compares files and not names, which links and letter case can vary.
func (g guard) isPrivate(path string) bool {
	resolved, err := filepath.EvalSymlinks(path)
	if err != nil || isEnvFile(path) || isEnvFile(resolved) {
		return true
	}
	for dir := resolved; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if slices.ContainsFunc(g.private, func(private string) bool { return sameFile(dir, private) }) {
			return true
		}
	}
	return false
}

func isEnvFile(path string) bool { return strings.EqualFold(filepath.Base(path), ".env") }

func sameFile(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

// describe words an error without the workspace's place on the disk.
func describe(path string, err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s does not exist", path)
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	}
	return fmt.Errorf("%s: %w", path, err)
}
