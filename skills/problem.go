package skills

import "fmt"

// Problem is a mistake in a skill, or a file that cannot be read.
type Problem struct {
	Path string
	// Line is 0 if no one line is at fault.
	Line int
	// ID is the skill's id, or the best guess at it.
	ID  string
	Err error
}

func (p Problem) Error() string {
	switch {
	case p.Path == "":
		return fmt.Sprintf("skill %q: %v", p.ID, p.Err)
	case p.Line == 0:
		return fmt.Sprintf("%s: %v", p.Path, p.Err)
	}
	return fmt.Sprintf("%s:%d: %v", p.Path, p.Line, p.Err)
}

func (p Problem) Unwrap() error { return p.Err }

// lineError is a mistake on a line of a SKILL.md.
type lineError struct {
	line int
	error
}

func (e lineError) Unwrap() error { return e.error }

func errorAt(line int, format string, args ...any) error {
	return lineError{line, fmt.Errorf(format, args...)}
}
