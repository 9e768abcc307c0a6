package agents

import (
	"strings"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/internal/text"
)

// readNotes returns the notes of a run's owner as its model is shown them, or "". Each is one line
// of JSON, so that none can pass for a heading or for another part of the system prompt.
func (w *Worker) readNotes(s *loop.State, agent *loop.PinnedAgent) (string, error) {
	if !agent.Memory.Notes {
		return "", nil
	}
	notes, err := w.pins.store.Notes(w.lifetime, s.First.Owner)
	var lines []string
	for _, note := range notes {
		line, _ := text.JSON(map[string]string{"id": note.ID, "date": note.Time.UTC().Format(time.DateOnly), "text": note.Text}) // Strings always encode.
		lines = append(lines, string(line))
	}
	return strings.Join(lines, "\n"), err
}
