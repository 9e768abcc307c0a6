package files

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/protect"
	"github.com/keel-agents/keel/tools"
)

// workspace is an agent's folder, open for one call.
//
// A path is what the model wrote. A name is where that leads: it is relative to
// the workspace, has slashes, passes through no link, and is not private. Links
// are followed here to learn what a path means, but only root touches files, so
// one that is swapped in afterwards leads nowhere.
type workspace struct {
	root    protect.Root
	dir     string // Absolute, and through no link.
	given   string // As the call has it.
	rule    protect.Policy
	checker *protect.Checker
	agent   events.AgentSpec
	// approved lets the call change skills.
	approved bool
}

func openWorkspace(call tools.Call, rule protect.Policy) (*workspace, error) {
	if call.Workspace == "" {
		return nil, errors.New("this agent has no folder to work in; set the agent's `workspace`")
	}
	dir, err := protect.Resolve(call.Workspace)
	if err != nil {
		return nil, describe("the workspace", err)
	}
	root, err := protect.OpenRoot(dir)
	if err != nil {
		return nil, describe("the workspace", err)
	}
	return &workspace{root: root, dir: dir, given: call.Workspace, rule: rule, checker: rule.Checker(dir, ""), agent: call.Spec, approved: call.Approved}, nil
}

// resolve names the file that path leads to, which need not exist.
func (w *workspace) resolve(path string) (string, error) {
	name, err := w.resolveEntry(path)
	if err != nil {
		return "", err
	}
	target, err := protect.Resolve(w.abs(name))
	if err != nil {
		return "", describe(path, err)
	}
	return w.admit(path, target)
}

// resolveEntry is like resolve, but if path is itself a link, it names the link.
func (w *workspace) resolveEntry(path string) (string, error) {
	local := filepath.Clean(path)
	if filepath.IsAbs(local) {
		if local, _ = filepath.Rel(w.given, path); !filepath.IsLocal(local) {
			local, _ = filepath.Rel(w.dir, path)
		}
	}
	if !filepath.IsLocal(local) {
		return "", fmt.Errorf("%s is outside the workspace", path)
	}
	folder, err := protect.Resolve(w.abs(filepath.Dir(local)))
	if err != nil {
		return "", describe(path, err)
	}
	return w.admit(path, filepath.Join(folder, filepath.Base(local)))
}

// admit names target, the place on the disk that path leads to, if tools may go there.
func (w *workspace) admit(path, target string) (string, error) {
	local, _ := filepath.Rel(w.dir, target)
	switch {
	case !filepath.IsLocal(local):
		return "", fmt.Errorf("%s leads outside the workspace", path)
	case w.checker.IsSecret(target):
		return "", errPrivate(path)
	}
	return filepath.ToSlash(local), nil
}

func (w *workspace) abs(name string) string { return filepath.Join(w.dir, name) }

// hides is for what is found in a folder that is not private.
func (w *workspace) hides(e entry) bool { return w.checker.IsSecretChild(w.abs(e.name), e.info) }

// find returns the file or folder that path leads to.
func (w *workspace) find(path string) (entry, error) {
	name, err := w.resolve(path)
	if err != nil {
		return entry{}, err
	}
	return w.entry(name)
}

// findEntry is like find, but if path is itself a link, it returns the link.
func (w *workspace) findEntry(path string) (entry, error) {
	name, err := w.resolveEntry(path)
	if err != nil {
		return entry{}, err
	}
	return w.entry(name)
}

func (w *workspace) entry(name string) (entry, error) {
	info, err := w.root.Lstat(name)
	return entry{parent: w.root, local: name, name: name, info: info}, describe(name, err)
}

// entry is a file, folder or link that exists.
type entry struct {
	// parent and local are a short way to it, which saves system calls in a walk.
	parent protect.Root
	local  string
	name   string
	info   fs.FileInfo
}

// open opens a regular file for reading.
func (e entry) open() (*os.File, error) {
	if err := e.mustBeFile(); err != nil {
		return nil, err
	}
	file, err := e.parent.Open(e.local)
	return file, describe(e.name, err)
}

func (e entry) mustBeFile() error {
	switch {
	case e.info.IsDir():
		return fmt.Errorf("%s is a folder, and not a file", e.name)
	case !e.info.Mode().IsRegular():
		return fmt.Errorf("%s is not a regular file", e.name)
	}
	return nil
}

// String is the entry's name, with a slash after a folder's.
func (e entry) String() string {
	if e.info.IsDir() {
		return e.name + "/"
	}
	return e.name
}

// describe words an error without the workspace's place on the disk.
func describe(path string, err error) error {
	if err == nil {
		return nil
	}
	path = cmp.Or(path, ".")
	if errors.Is(err, fs.ErrNotExist) {
		return missingError(path)
	}
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err
	} else if linkErr, ok := errors.AsType[*os.LinkError](err); ok {
		err = linkErr.Err
	}
	return fmt.Errorf("%s: %w", path, err)
}

type missingError string

func (path missingError) Error() string { return string(path) + " does not exist" }
func (missingError) Unwrap() error      { return fs.ErrNotExist }
