package shell

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
)

const (
	maxCommand = 4 << 20
	// maxInlineCommand is the longest command that is passed as an argument. Linux takes 128 KiB in one, and
	// Windows 32,767 characters in a whole command line, after quoting.
	maxInlineCommand = 16_000
)

func checkCommand(command string) error {
	switch {
	case strings.TrimSpace(command) == "":
		return errors.New("the command is empty")
	case len(command) > maxCommand:
		return fmt.Errorf("the command has %d bytes, and the limit is %d MiB; split it into several", len(command), maxCommand>>20)
	case strings.ContainsRune(command, 0):
		return errors.New(`invalid argument: a command cannot hold a NUL byte; print one with printf '\0'`)
	}
	return nil
}

// commandLine returns the program and arguments that run a command. A long command is saved in the session's
// temp folder, home, until remove is called. The shell evaluates that file's text, and does not run it as a
// script or read it from its input, so $0, the arguments and the input are the same at any length.
func commandLine(command, home string) (args []string, remove func(), err error) {
	if len(command) <= maxInlineCommand {
		return interpreter(command), func() {}, nil
	}
	path := filepath.Join(home, "command-"+rand.Text())
	remove = func() { _ = os.Remove(path) } // At worst it goes with the folder.
	if err := os.WriteFile(path, []byte(command), 0o600); err != nil {
		remove()
		return nil, nil, fmt.Errorf("save the command: %w", err)
	}
	return interpreter(evalFile(path)), remove, nil
}

// evalFile returns a command that evaluates the text of a file, and fails if it cannot be read.
func evalFile(path string) string {
	if runtime.GOOS == "windows" {
		return fmt.Sprintf("Invoke-Expression ([IO.File]::ReadAllText('%s'))", strings.ReplaceAll(path, "'", "''"))
	}
	return fmt.Sprintf(`eval "$(command -p cat '%s' || echo exit 126)"`, strings.ReplaceAll(path, "'", `'\''`))
}

// interpreter prefers bash, since that is what models write.
func interpreter(command string) []string {
	if runtime.GOOS == "windows" {
		return []string{"powershell", "-NoProfile", "-NonInteractive", "-Command", command}
	}
	for _, name := range []string{"/bin/bash", "bash"} {
		if bash, err := exec.LookPath(name); err == nil {
			return []string{bash, "-c", "--", command}
		}
	}
	return []string{"/bin/sh", "-c", "--", command}
}

type execArgs struct {
	Command string      `json:"command"`
	Timeout callTimeout `json:"timeout"`
}

// execParameters sets the schema of [execArgs], which cannot be derived since a timeout has two forms.
func execParameters(spec *events.ToolSpec) {
	spec.Parameters = json.RawMessage(`{"type":"object","properties":{` +
		`"command":{"type":"string","description":"The shell command."},` +
		`"timeout":{"type":["number","string"],"description":"A time limit for this call: seconds, or a duration such as 90s or 5m. It can only shorten the agent's own limit."}` +
		`},"required":["command"],"additionalProperties":false}`)
}

// callTimeout is a call's own time limit, in seconds. Zero means that it has none.
type callTimeout float64

// UnmarshalJSON takes a number of seconds, or a string that is one or is a duration.
func (t *callTimeout) UnmarshalJSON(data []byte) error {
	written := strings.TrimSpace(strings.Trim(string(data), `"`))
	if written == "" { // Some models fill in every field.
		return nil
	}
	var seconds float64
	if duration, err := time.ParseDuration(written); err == nil {
		seconds = duration.Seconds()
	} else if err := json.Unmarshal([]byte(written), &seconds); err != nil {
		return errors.New("timeout must be a number of seconds, or a duration such as 90s or 5m")
	}
	if seconds < 0 {
		return errors.New("timeout cannot be negative")
	}
	*t = callTimeout(seconds)
	return nil
}

// within returns the limit of a call whose agent allows most, and the error that says it was reached.
func (t callTimeout) within(most time.Duration) (limit time.Duration, reached error) {
	limit = most
	switch seconds := float64(t); {
	case seconds > most.Seconds():
		return most, fmt.Errorf("it timed out after %s, the most that this agent's exec.timeout allows", most)
	case seconds > 0:
		limit = time.Duration(seconds * float64(time.Second))
	}
	return limit, fmt.Errorf("it timed out after %s", limit)
}
