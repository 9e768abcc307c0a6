package regress

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/internal/text"
)

// Result is how a saved run fared.
type Result struct {
	File string `json:"file"`
	// OK is true if nothing differs, or what does was accepted.
	OK      bool          `json:"ok"`
	Updated bool          `json:"updated,omitempty"`
	Changes []loop.Change `json:"changes,omitempty"`
	Error   string        `json:"error,omitempty"`
}

// Check compares the run in a file with what it would be today. With update, it accepts any change.
func Check(file string, today *agents.Candidate, update bool) Result {
	result := Result{File: file}
	saved, err := readFile(file)
	if err == nil {
		result.Changes, saved, err = compareSaved(saved, today)
	}
	if err == nil && update && result.Changes != nil {
		err = rewrite(file, saved)
		result.Updated = err == nil
	}
	if err != nil {
		result.Error = err.Error()
	}
	result.OK = err == nil && (result.Changes == nil || update)
	return result
}

func readFile(file string) (keel.Recording, error) {
	saved, err := os.Open(file)
	if err != nil {
		return nil, err
	}
	defer saved.Close()
	return keel.ReadRecording(saved)
}

// compareSaved returns what differs from the setup that a run is held to, and the run with today's accepted.
func compareSaved(saved keel.Recording, today *agents.Candidate) ([]loop.Change, keel.Recording, error) {
	r, err := today.Open(saved)
	if err != nil {
		return nil, nil, err
	}
	was, err := r.Accepted(saved)
	if err != nil {
		return nil, nil, err
	}
	now, err := today.Setup(r, was)
	if err != nil {
		return nil, nil, err
	}
	updated, err := r.Accept(saved, now)
	return r.Compare(was, now), updated, err
}

func rewrite(file string, saved keel.Recording) error {
	var lines bytes.Buffer
	_, err := saved.WriteTo(&lines)
	file, linkErr := filepath.EvalSymlinks(file)
	info, statErr := os.Stat(file)
	if err := errors.Join(err, linkErr, statErr); err != nil {
		return err
	}
	if err := os.WriteFile(file+".new", []byte(text.EscapeControls(lines.String())), info.Mode()); err != nil {
		return err
	}
	return os.Rename(file+".new", file)
}

// String is the result as a report for people.
func (r Result) String() string {
	var report strings.Builder
	verdict := "FAIL"
	if r.Updated {
		verdict = "updated"
	} else if r.OK {
		verdict = "ok"
	}
	fmt.Fprintf(&report, "%-8s%s\n", verdict, r.File)
	if r.Error != "" {
		fmt.Fprintf(&report, "  %s\n", r.Error)
	}
	for _, c := range r.Changes {
		fmt.Fprintf(&report, "  %s, in %s:\n", c.What, Steps(c.Steps))
		for line := range strings.Lines(c.Diff) {
			report.WriteString("    " + line)
		}
	}
	return text.Printable(report.String())
}

// Steps names some steps, which are in order, as in "steps 1 to 3".
func Steps(numbers []int) string {
	first, last := numbers[0], numbers[len(numbers)-1]
	switch {
	case first == last:
		return "step " + strconv.Itoa(first)
	case last-first == len(numbers)-1:
		return fmt.Sprintf("steps %d to %d", first, last)
	default:
		return "steps " + strings.ReplaceAll(strings.Trim(fmt.Sprint(numbers), "[]"), " ", ", ")
	}
}
