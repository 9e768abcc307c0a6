// Package text has the helpers for text that every layer shares.
//
//   - text.go decodes files as people save them, shortens text, and matches names.
//   - terminal.go makes untrusted text safe to print.
//   - units.go reads and writes durations, times, sizes and counts.
//   - json.go works on JSON that stays encoded: its depth, its canonical form, and merge patches.
package text

import (
	"bytes"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/agnivade/levenshtein"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// ErrBinary is returned for bytes that are not text. Its message follows a subject, such as a file's name.
var ErrBinary = errors.New("is not UTF-8 or UTF-16 text")

// Decode returns data as UTF-8 without a byte order mark. It takes UTF-8, and UTF-16
// that has a mark. Anything else, and any text with a NUL, fails with [ErrBinary].
func Decode(data []byte) (string, error) {
	decoded, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	// The UTF-16 decoder would put U+FFFD for the last byte of a file that was cut short.
	truncated := len(data)%2 != 0 && !utf8.Valid(data)
	if err != nil || truncated || !utf8.Valid(decoded) || bytes.IndexByte(decoded, 0) >= 0 {
		return "", ErrBinary
	}
	return string(decoded), nil
}

// EncodingOf returns the encoding that a byte order mark names, so that an edited file can
// be saved as it was. Without a mark it is [encoding.Nop], which leaves the bytes of a
// file in a legacy encoding unharmed.
func EncodingOf(head []byte) encoding.Encoding {
	switch {
	case bytes.HasPrefix(head, []byte("\uFEFF")):
		return unicode.UTF8BOM
	case bytes.HasPrefix(head, []byte{0xFF, 0xFE}):
		return unicode.UTF16(unicode.LittleEndian, unicode.ExpectBOM)
	case bytes.HasPrefix(head, []byte{0xFE, 0xFF}):
		return unicode.UTF16(unicode.BigEndian, unicode.ExpectBOM)
	}
	return encoding.Nop
}

// LF gives every line the ending \n.
func LF(s string) string { return strings.ReplaceAll(strings.ReplaceAll(s, "\r\n", "\n"), "\r", "\n") }

// Prefix returns as much of s as fits in n bytes without splitting a character.
func Prefix(s string, n int) string {
	if len(s) <= n {
		return s
	}
	for back := 0; n > 0 && back < utf8.UTFMax && !utf8.RuneStart(s[n]); back++ {
		n--
	}
	return s[:n]
}

// Cut shortens s to at most limit bytes, including a last line that gives its full size.
// A limit too small for that line is exceeded by it.
func Cut(s string, limit int) string {
	if len(s) <= limit {
		return s
	}
	marker := fmt.Sprintf("\n[cut: the output has %d bytes]", len(s))
	if len(marker) >= limit {
		return Prefix(s, limit) + marker
	}
	return Prefix(s, limit-len(marker)) + marker
}

// Nearest returns the known word that word is most likely a typo of, or "" if none
// is close. It ignores case, and allows about one mistake in three characters.
func Nearest(word string, known []string) string {
	typed := strings.ToLower(Prefix(word, 256)) // The cost grows with its length, and it comes from outside.
	best, least := "", utf8.RuneCountInString(typed)/3+2
	for _, candidate := range known {
		if d := levenshtein.ComputeDistance(typed, strings.ToLower(candidate)); d < least {
			best, least = candidate, d
		}
	}
	return best
}

// Hint returns the end of an error about an unknown word: the [Nearest] known one, or else all of them.
func Hint(word string, known []string) string {
	if nearest := Nearest(word, known); nearest != "" {
		return fmt.Sprintf("did you mean %q?", nearest)
	}
	if len(known) == 0 {
		return "there are none"
	}
	return "choose from " + strings.Join(known, ", ")
}

// MatchesAny reports whether a name equals one of the patterns, or matches one as in
// [path.Match], except that * and ? also match a slash. A malformed pattern matches only itself.
func MatchesAny(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		// A skill's id may hold a slash, which is nothing special here.
		matched, _ := path.Match(strings.ReplaceAll(pattern, "/", "\x00"), strings.ReplaceAll(name, "/", "\x00"))
		return matched || pattern == name
	})
}
