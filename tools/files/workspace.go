package files

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/protect"
)

// workspace is an agent's folder, open for one call.
//
// In this package a path is what the model wrote, and a name is a path that has been resolved and checked: it
// is relative to the workspace, slash-separated, free of links, and not secret. Files are opened only through
// root, which follows no link, so one that is swapped in after the check leads nowhere.
type workspace struct {
	root    protect.Root
	dir     string // Absolute, and through no link.
	given   string // As the call has it.
	policy  protect.Policy
	checker *protect.Checker
	agent   events.AgentSpec
	// approved lets the call change skills.
	approved bool
}

func openWorkspace(call tools.Call, policy protect.Policy) (*workspace, error) {
	if call.Workspace == "" {
		return nil, errors.New("this agent has no folder to work in; set the agent's `workspace`")
	}
	dir, err := protect.Resolve(call.Workspace)
	if err != nil {
		return nil, pathError("the workspace", err)
	}
	root, err := protect.OpenRoot(dir)
	if err != nil {
		return nil, pathError("the workspace", err)
	}
	return &workspace{root: root, dir: dir, given: call.Workspace, policy: policy, checker: policy.Checker(dir, ""), agent: call.Spec, approved: call.Approved}, nil
}

// resolve names the file that path leads to, which need not exist.
func (w *workspace) resolve(path string) (string, error) {
	name, err := w.resolveEntry(path)
	if err != nil {
		return "", err
	}
	target, err := protect.Resolve(w.abs(name))
	if err != nil {
		return "", pathError(path, err)
	}
	return w.checkAccess(path, target)
}

// resolveEntry is like resolve, but if path is itself a link, it names the link.
func (w *workspace) resolveEntry(path string) (string, error) {
	local := filepath.Clean(path)
	if filepath.IsAbs(local) {
		local, _ = filepath.Rel(w.given, path)
		if !filepath.IsLocal(local) {
			local, _ = filepath.Rel(w.dir, path)
		}
	}
	if !filepath.IsLocal(local) {
		return "", fmt.Errorf("%s is outside the workspace", path)
	}
	folder, err := protect.Resolve(w.abs(filepath.Dir(local)))
	if err != nil {
		return "", pathError(path, err)
	}
	return w.checkAccess(path, filepath.Join(folder, filepath.Base(local)))
}

// checkAccess returns the name of target, the absolute path that path resolved to. It fails if that is
// outside the workspace, or secret.
func (w *workspace) checkAccess(path, target string) (string, error) {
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

// isSecret reports whether an entry must be hidden. Its folder must be known not to be secret.
func (w *workspace) isSecret(e entry) bool { return w.checker.IsSecretChild(w.abs(e.name), e.info) }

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
	return entry{parent: w.root, local: name, name: name, info: info}, pathError(name, err)
}

// entry is a file, folder or link that exists.
type entry struct {
	// parent is an open folder, and local the entry's name from there. That saves system calls in a walk.
	parent protect.Root
	local  string
	name   string
	info   fs.FileInfo
}

// open opens a regular file for reading.
func (e entry) open() (*os.File, error) {
	if err := e.checkRegular(); err != nil {
		return nil, err
	}
	file, err := e.parent.Open(e.local)
	return file, pathError(e.name, err)
}

func (e entry) checkRegular() error {
	switch {
	case e.info.IsDir():
		return fmt.Errorf("%s is a folder, and not a file", e.name)
	case !e.info.Mode().IsRegular():
		return fmt.Errorf("%s is not a regular file", e.name)
	}
	return nil
}

// is reports whether two entries are the same file. Their names can differ on a case-insensitive file system.
func (e entry) is(other entry) bool {
	return strings.EqualFold(e.name, other.name) && (e.name == other.name || os.SameFile(e.info, other.info))
}

// String is the entry's name, with a slash after a folder's.
func (e entry) String() string {
	if e.info.IsDir() {
		return e.name + "/"
	}
	return e.name
}

// pathError prefixes an error with the path as the model knows it, and drops the absolute path from it. It
// returns nil for nil.
func pathError(path string, err error) error {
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
