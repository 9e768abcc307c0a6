package proctree

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// Env is the whole environment of a command.
type Env map[string]string

// CleanEnv returns the few variables that programs need and that hold no secret.
// Each comes from source, or else from this process.
func CleanEnv(source map[string]string) Env {
	env := Env{}
	for _, name := range []string{
		"PATH", "HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "TZ", "LANG", "LC_ALL", "LC_CTYPE",
		// Windows
		"PATHEXT", "COMSPEC", "SYSTEMROOT", "SYSTEMDRIVE", "PROGRAMFILES", "TEMP", "TMP",
		"USERNAME", "USERPROFILE", "APPDATA", "LOCALAPPDATA",
	} {
		if value := cmp.Or(source[name], os.Getenv(name)); value != "" {
			env[name] = value
		}
	}
	return env
}

// pairs is never nil, which would mean this process's environment.
func (e Env) pairs() []string {
	pairs := make([]string, 0, len(e))
	for name, value := range e {
		pairs = append(pairs, name+"="+value)
	}
	slices.Sort(pairs)
	return pairs
}

// lookPath searches the command's own PATH, where exec.LookPath searches this
// process's. A relative path starts at dir.
func lookPath(program, dir string, env Env) (string, error) {
	if filepath.Base(program) != program {
		if !filepath.IsAbs(program) {
			program = filepath.Join(dir, program)
		}
		program, err := filepath.Abs(program)
		if err != nil {
			return "", err
		}
		return exec.LookPath(program)
	}
	for _, folder := range filepath.SplitList(env["PATH"]) {
		if path, err := exec.LookPath(filepath.Join(folder, program)); err == nil && filepath.IsAbs(path) {
			return path, nil
		}
	}
	if strings.Contains(program, " ") {
		return "", fmt.Errorf("the command has a space in it, and is no program on PATH; give its arguments apart: %w", exec.ErrNotFound)
	}
	return "", fmt.Errorf("%s: %w", program, exec.ErrNotFound)
}
