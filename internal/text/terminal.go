package text

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"
)

// isControl reports whether a terminal would obey a character rather than show it. Newlines and tabs do no harm.
func isControl(r rune) bool {
	if r <= unicode.MaxLatin1 {
		return unicode.IsControl(r) && r != '\n' && r != '\t'
	}
	return unicode.In(r, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}

// Printable replaces what a terminal would obey rather than show. Newlines and
// tabs stay.
func Printable(s string) string {
	return replaceControls(strings.Map(func(r rune) rune {
		switch r {
		case '\u200E', '\u200F', '\u061C': // Right-to-left prose is full of these marks, and reads well without.
			return -1
		case '\u2028', '\u2029':
			return '\n'
		}
		return r
	}, s))
}

func replaceControls(s string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case r == '\n' || r == '\t':
			return r
		case r == '\r':
			return -1
		case unicode.IsControl(r), r >= '\u202A' && r <= '\u202E', r >= '\u2066' && r <= '\u2069':
			return unicode.ReplacementChar
		}
		return r
	}, s)
}

// Line makes s [Printable] on one line of at most n characters, the last of which is … if
// it was cut. n must be at least 1.
func Line(s string, n int) string { return oneLine(s, n, Printable) }

// Excerpt is [Line] for text that goes into events. What it returns must never change,
// or stored runs would not verify.
func Excerpt(s string, n int) string { return oneLine(s, n, replaceControls) }

func oneLine(s string, n int, clean func(string) string) string {
	head := Prefix(s, 8*n)
	line := []rune(strings.Join(strings.Fields(clean(head)), " "))
	if len(line) <= n && len(head) == len(s) {
		return string(line)
	}
	return string(line[:min(len(line), n-1)]) + "…"
}

// EscapeControls writes what a terminal would obey as \uXXXX. JSON that Go has encoded keeps its
// value, since it holds such characters only in strings; the encoder escapes few of them itself.
func EscapeControls(s string) string {
	var out strings.Builder
	out.Grow(len(s))
	for _, r := range s {
		if isControl(r) {
			fmt.Fprintf(&out, `\u%04x`, r)
		} else {
			out.WriteRune(r)
		}
	}
	return out.String()
}

// jsonEscape also matches the short escapes, so that an escaped backslash does not begin another.
var jsonEscape = regexp.MustCompile(`\\(u[0-9a-f]{4}|.)`)

// UnescapeControls undoes [EscapeControls] in JSON, and also any such escape that was there before it.
func UnescapeControls(encoded string) string {
	return jsonEscape.ReplaceAllStringFunc(encoded, func(escape string) string {
		code, err := strconv.ParseUint(escape[2:], 16, 16)
		if r := rune(code); err == nil && r > '~' && isControl(r) {
			return string(r)
		}
		return escape
	})
}
