// Package text handles text as people save, mistype and read it.
package text

import (
	"fmt"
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
