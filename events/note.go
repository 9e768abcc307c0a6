package events

import "time"

// The limits on notes. Sizes are in bytes of text.
const (
	// MaxNote bounds one note.
	MaxNote = 1 << 10
	// MaxNotes and MaxNotesSize bound all of one owner's, which each of its runs is shown.
	MaxNotes     = 100
	MaxNotesSize = 8 << 10
)

// Note is something that an agent has remembered of a user, for that user's later runs.
type Note struct {
	// ID is unique among its owner's notes.
	ID string `json:"id"`
	Owner
	Text string `json:"text"`
	// Run is the run that made it.
	Run  string    `json:"run"`
	Time time.Time `json:"time"`
}
