package events

import (
	"fmt"
	"math"
	"regexp"
	"time"
	"unicode/utf8"

	"github.com/keel-agents/keel/internal/text"
)

// The limits on a [Score].
const (
	// MaxScoreNote bounds the bytes of its note.
	MaxScoreNote = 1000
	// MaxScoreValue bounds its value in both directions, so that a sum of them cannot overflow.
	MaxScoreValue = 1e15
	maxScoreBy    = 512
)

// Score is feedback on a run, such as a thumbs down or a reviewer's grade. It is kept beside
// the run's log, so it can be given at any time.
type Score struct {
	// Name says what is scored. It has up to 64 letters, digits or any of _./:-
	Name  string  `json:"name"`
	Value float64 `json:"value"`
	Note  string  `json:"note,omitempty"`
	// By names who gave it. Keel checks it only over HTTP, where it comes from the key.
	By string `json:"by,omitempty"`
	// Caller and Time are set when it is stored.
	Caller Caller    `json:"caller,omitzero"`
	Time   time.Time `json:"time"`
}

// Check returns an error, which names the fix, for a score that passes a limit.
func (s Score) Check() error {
	switch {
	case math.IsNaN(s.Value) || math.Abs(s.Value) > MaxScoreValue:
		return fmt.Errorf("a score's value is a number from %g to %g", -MaxScoreValue, MaxScoreValue)
	case len(s.Note) > MaxScoreNote:
		return fmt.Errorf("the note has %d bytes and the limit is %d; shorten it", len(s.Note), MaxScoreNote)
	case len(s.By) > maxScoreBy:
		return fmt.Errorf("the name of who gave the score has %d bytes and the limit is %d; shorten it", len(s.By), maxScoreBy)
	case !utf8.ValidString(s.Note) || !utf8.ValidString(s.By):
		return fmt.Errorf("the score %s has text that is not UTF-8", text.Line(s.Name, 80))
	}
	return CheckScoreName(s.Name)
}

var scoreName = regexp.MustCompile(`^[\pL\pM\pN_./:-]{1,64}$`)

// CheckScoreName returns an error unless a name fits [Score.Name].
func CheckScoreName(name string) error {
	if !scoreName.MatchString(name) {
		return fmt.Errorf("%q cannot name a score; use 1 to 64 letters, digits or any of _./:-", text.Line(name, 80))
	}
	return nil
}

// IsFrom reports whether an owner gave the score as a user, and not as a reviewer with the same name.
func (s Score) IsFrom(owner Owner) bool {
	return s.Caller.Owner() == owner && (s.Caller.Role == CallerUser || s.Caller.Role == "")
}
