// Package text handles text as people save, mistype and read it.
package text

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"
)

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

// Cut shortens s to at most limit bytes, the last of which say that it did.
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

// Printable replaces what a terminal would obey rather than show. Newlines and
// tabs stay.
func Printable(s string) string {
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

// Line makes s printable on one line of at most n characters.
func Line(s string, n int) string {
	head := Prefix(s, 8*n)
	line := []rune(strings.Join(strings.Fields(Printable(head)), " "))
	if len(line) <= n && len(head) == len(s) {
		return string(line)
	}
	return string(line[:min(len(line), n-1)]) + "…"
}
