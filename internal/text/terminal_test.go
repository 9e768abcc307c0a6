package text

import (
	"strings"
	"testing"
	"unicode"

	"github.com/stretchr/testify/assert"
)

func TestEveryControlIsReplacedOrEscaped(t *testing.T) {
	var controls strings.Builder
	for r := range unicode.MaxRune {
		if isControl(r) {
			controls.WriteRune(r)
		}
	}
	for _, safe := range []string{Printable(controls.String()), Line(controls.String(), 1000), EscapeControls(controls.String())} {
		assert.False(t, strings.ContainsFunc(safe, isControl), "%q", safe)
	}
}

func TestAnExcerptIsWhatStoredRunsHold(t *testing.T) {
	assert.Equal(t, "a\u200f\ufffd b", Excerpt("a\u200f\u202e\r\u2028b", 10))
}

func TestUnescapeControlsLeavesOtherEscapes(t *testing.T) {
	const encoded = `"\\u202e \u001b \u00e9 \n \\` + "\u202e\u009b\""
	assert.Equal(t, encoded, UnescapeControls(EscapeControls(encoded)))
}
