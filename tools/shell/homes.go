package shell

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/gofrs/flock"
)

const (
	rootPattern = "keel-shell-*"
	// homeIdle is how long a session's caches outlive its last command.
	homeIdle = time.Hour
)

// homes gives each session a private temp folder, which its sandboxed commands
// have as their home. It lasts between commands, so that build caches stay warm.
type homes struct {
	gitConfig func() []byte

	mu       sync.Mutex
	root     string
	lock     *flock.Flock
	sessions map[sessionKey]*home
}

type sessionKey struct{ agent, session string }

type home struct {
	dir    string
	users  int
	expiry *time.Timer
}

func newHomes(userHome string) *homes {
	return &homes{
		gitConfig: sync.OnceValue(func() []byte { return gitIdentity(userHome) }),
		sessions:  map[sessionKey]*home{},
	}
}

func tempIn(home string) string { return filepath.Join(home, "tmp") }

// acquire returns a session's folder, which is kept at least until release.
func (h *homes) acquire(agent, session string) (dir string, release func(), err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	key := sessionKey{agent, session}
	held := h.sessions[key]
	if held == nil || !exists(held.dir) { // The system clears old temp files too.
		dir, err = h.create()
		if err != nil {
			return "", nil, err
		}
		held = &home{dir: dir}
		held.expiry = time.AfterFunc(homeIdle, func() { h.expire(key, held) })
		h.sessions[key] = held
	}
	_ = os.Mkdir(tempIn(held.dir), 0o700) // It exists, unless the home is new or a command removed it.
	held.users++
	return held.dir, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		held.users--
		held.expiry.Reset(homeIdle)
	}, nil
}

func (h *homes) create() (string, error) {
	if !exists(h.root) {
		if err := h.createRoot(); err != nil {
			return "", err
		}
	}
	dir, err := os.MkdirTemp(h.root, "")
	if err != nil {
		return "", err
	}
	return dir, os.WriteFile(filepath.Join(dir, ".gitconfig"), h.gitConfig(), 0o600)
}

// createRoot also removes the roots of processes that were killed, whose locks are free.
func (h *homes) createRoot() error {
	locks, _ := filepath.Glob(filepath.Join(os.TempDir(), rootPattern, "lock"))
	for _, path := range locks {
		lock := flock.New(path)
		free, _ := lock.TryLock()
		if free {
			lock.Close()
			removeAll(filepath.Dir(path))
		}
	}
	root, err := os.MkdirTemp("", rootPattern)
	if err != nil {
		return err
	}
	// The lock gets its name only once it is held, or another process could take it first.
	h.root, h.lock = root, flock.New(filepath.Join(root, "new"))
	if err := h.lock.Lock(); err != nil {
		return errors.Join(err, os.RemoveAll(root))
	}
	_ = os.Rename(h.lock.Path(), filepath.Join(root, "lock")) // Windows refuses, and so keeps what a kill leaves.
	return nil
}

func (h *homes) expire(key sessionKey, held *home) {
	h.mu.Lock()
	idle := held.users == 0 && h.sessions[key] == held
	if idle {
		delete(h.sessions, key)
	}
	h.mu.Unlock()
	if idle {
		removeAll(held.dir)
	}
}

func (h *homes) close() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, held := range h.sessions {
		held.expiry.Stop()
	}
	clear(h.sessions)
	if h.root != "" {
		h.lock.Close()
		removeAll(h.root)
	}
}

// removeAll also removes read-only folders, such as those of Go's module cache.
// What it cannot remove is left to the system.
func removeAll(dir string) {
	if err := os.RemoveAll(dir); err == nil {
		return
	}
	if root, err := os.OpenRoot(dir); err == nil {
		_ = fs.WalkDir(root.FS(), ".", func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				_ = root.Chmod(path, 0o700)
			}
			return nil
		})
		root.Close()
	}
	_ = os.RemoveAll(dir)
}

// gitIdentity returns a git config with the user's name and address, which a
// commit needs, and without the rest, which may hold credentials.
func gitIdentity(userHome string) []byte {
	config := []byte("[user]\n")
	for _, key := range []string{"name", "email"} {
		git := exec.Command("git", "config", "--global", "--includes", "user."+key)
		git.Env = append(os.Environ(), "HOME="+userHome)
		if value, err := git.Output(); err == nil {
			quoted := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", "").Replace(string(value))
			config = fmt.Appendf(config, "\t%s = \"%s\"\n", key, quoted)
		}
	}
	return config
}
