package files

import (
	"cmp"
	"strings"

	"github.com/keel-agents/keel/internal/text"
)

const (
	defaultMaxOutput = 16000
	// noteRoom is kept free in an output, for the note that says how to get the rest.
	noteRoom = 100
)

// room is how many bytes an output may have before its note.
func (w *workspace) room() int {
	limit := cmp.Or(w.agent.MaxToolOutput, defaultMaxOutput)
	return max(limit-noteRoom, limit/2, 4)
}

// listing collects lines until there is no room for more.
type listing struct {
	room  int
	lines strings.Builder
	full  bool
}

// add reports whether the line fitted.
func (l *listing) add(line string) bool {
	line = strings.ToValidUTF8(line, "\uFFFD")
	if l.lines.Len() > 0 {
		line = "\n" + line
	}
	l.full = l.full || l.lines.Len()+len(line) > l.room
	if !l.full || l.lines.Len() == 0 {
		l.lines.WriteString(text.Prefix(line, l.room))
	}
	return !l.full
}

// result returns the lines, or ifEmpty. If some were left out, it ends with ifFull.
func (l *listing) result(ifEmpty, ifFull string) string {
	if l.full {
		return l.lines.String() + "\n[cut: " + ifFull + "]"
	}
	return cmp.Or(l.lines.String(), ifEmpty)
}
