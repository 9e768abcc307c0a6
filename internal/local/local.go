// Package local lets a user's programs find the runtimes that the same user has
// running on this machine, and their tokens. A runtime calls [Register], and a
// client [Running] or [Connect].
package local

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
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
	Running() // It clears away what killed runtimes left.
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

// Running returns this user's runtimes that are alive, and unlists the others.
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
	if abandoned {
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
