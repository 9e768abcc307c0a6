// Package local lets a user's programs find the runtimes that the same user has
// running on this machine, and their tokens. A runtime calls [Register], and a
// client [Running] or [Connect].
package local

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/gofrs/flock"
)

// Dir returns the user's folder for tokens, which no agent may read. It need not exist.
func Dir() (string, error) {
	config, err := os.UserConfigDir()
	if err != nil {
		return "", err
	}
	return filepath.Join(config, "keel"), nil
}

func runningDir() (string, error) {
	dir, err := Dir()
	if err != nil {
		return "", err
	}
	return filepath.Join(dir, "running"), nil
}

// Runtime says how to reach a running host.
type Runtime struct {
	// NATS is the HOST:PORT that its embedded server listens on, or that of the server
	// that it joined. It is "" for an embedded server with no port.
	NATS string `json:"nats"`
	// Embedded says that the server is its own. Only then is Token set.
	Embedded bool   `json:"embedded"`
	Token    string `json:"token"`
	// Store is the absolute path of the embedded server's store.
	Store string `json:"store,omitempty"`
	// HTTP is the HOST:PORT of its API, or "".
	HTTP      string `json:"http"`
	HTTPToken string `json:"http_token"`
	// Ready says that it takes prompts.
	Ready bool `json:"ready"`
}

// Registration lists a runtime for as long as its process holds a lock, which the
// system frees however the process ends. So a token is never sent to another
// user's program that has taken the port of a dead runtime.
type Registration struct {
	path string
	lock *flock.Flock
}

// Register lists a runtime until [Registration.Close].
func Register(runtime Runtime) (*Registration, error) {
	dir, err := runningDir()
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	Running() // For its side effect: it removes the files of runtimes that were killed.
	r := registrationAt(filepath.Join(dir, rand.Text()+".json"))
	if err := r.lock.Lock(); err != nil {
		return nil, fmt.Errorf("lock %s: %w", r.lock.Path(), err)
	}
	if err := r.Update(runtime); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

// The lock is a file of its own, since Windows lets nobody read a locked file.
func registrationAt(path string) *Registration {
	return &Registration{path: path, lock: flock.New(strings.TrimSuffix(path, ".json") + ".lock")}
}

// Update replaces what is listed.
func (r *Registration) Update(runtime Runtime) error {
	data, err := json.Marshal(runtime)
	if err != nil {
		return err
	}
	return writePrivate(r.path, data)
}

// Close takes the runtime off the list.
func (r *Registration) Close() error {
	_ = os.Remove(r.path) // With the lock free, the next reader tries again.
	defer os.Remove(r.lock.Path())
	return r.lock.Close()
}

// Running returns this user's live runtimes, and removes the registrations of dead ones.
// It skips any that it cannot read.
func Running() []Runtime {
	dir, err := runningDir()
	if err != nil {
		return nil
	}
	entries, _ := os.ReadDir(dir) // It is missing until a runtime has opened a port.
	var running []Runtime
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) != ".json" {
			continue
		}
		if runtime, alive := registrationAt(filepath.Join(dir, entry.Name())).read(); alive {
			running = append(running, runtime)
		}
	}
	return running
}

func (r *Registration) read() (runtime Runtime, alive bool) {
	abandoned, err := r.lock.TryRLock()
	if abandoned { // A live runtime would hold the lock.
		_ = r.Close()
	}
	if abandoned || err != nil {
		return runtime, false
	}
	data, err := os.ReadFile(r.path)
	if err == nil {
		err = json.Unmarshal(data, &runtime)
	}
	return runtime, err == nil
}

// IndexDir is the name of the folder of a runtime's index, in its store or in [Dir].
const IndexDir = "keel-index"

// ChatsDir is the name of the folder, in a store, where chats that find the store in use keep stores of their own.
const ChatsDir = "keel-chats"

// OuterStore returns the store that has dir in its [ChatsDir], or else dir.
func OuterStore(dir string) string {
	if parent := filepath.Dir(dir); filepath.Base(parent) == ChatsDir {
		return filepath.Dir(parent)
	}
	return dir
}

// TokenFile is the name of the file that keeps a runtime's token across restarts.
const TokenFile = "token"

// LoadToken returns the token that is saved in a folder. If there is none, it returns a new
// one and false, and the caller saves that with [SaveToken]. It writes no file.
func LoadToken(dir string) (token string, saved bool, err error) {
	path := filepath.Join(dir, TokenFile)
	data, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", false, fmt.Errorf("read the token: %w; run Keel as the file's owner, or remove it for a new token", err)
	}
	token = strings.TrimSpace(string(data))
	if token == "" {
		// It begins with a word, so that no shell, URL or NATS server reads it as anything but a token.
		return "keel_" + rand.Text(), false, nil
	}
	_ = os.Chmod(path, 0o600) // A copy of the store may have opened it to others.
	return token, true, nil
}

// SaveToken writes a token to a folder, which it creates if need be. Only this user can read it.
func SaveToken(dir, token string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	if err := writePrivate(filepath.Join(dir, TokenFile), []byte(token+"\n")); err != nil {
		return err
	}
	folder, err := os.Open(dir)
	if err != nil {
		return err
	}
	_ = folder.Sync() // So that a power cut keeps the file's name. Windows cannot, and need not.
	return folder.Close()
}

// writePrivate replaces a file in one step, with one that only this user can read.
func writePrivate(path string, data []byte) error {
	draft, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".*.tmp")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	_, err = draft.Write(data)
	if err := errors.Join(err, draft.Sync(), draft.Close()); err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}
