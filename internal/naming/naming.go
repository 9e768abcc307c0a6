// Package naming makes and checks the names of runs, sessions and stored things.
package naming

import (
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"strings"
	"unicode/utf8"
)

// MaxName bounds an id and a session's name in bytes, so that its subjects fit a NATS protocol line.
const MaxName = 1024

var digestEncoding = base32.NewEncoding("abcdefghijklmnopqrstuvwxyz234567")

// Digest hashes its parts to 120 bits, written so as to fit any subject or key.
func Digest(parts ...string) string {
	h := sha256.New()
	for _, part := range parts {
		_, _ = fmt.Fprintf(h, "%d:%s", len(part), part)
	}
	return digestEncoding.EncodeToString(h.Sum(nil)[:15])
}

// Unnamed returns the session of a prompt that names none.
func Unnamed(promptID string) string { return "s_" + Digest(promptID) }

// IsUnnamed reports whether a session's name is one that [Unnamed] gives.
func IsUnnamed(session string) bool {
	digest, prefixed := strings.CutPrefix(session, "s_")
	_, err := digestEncoding.DecodeString(digest)
	return prefixed && err == nil && len(digest) == len(Digest())
}

// Check says why s cannot be a prompt's id or a session's name.
func Check(what, s string) error {
	switch {
	case len(s) > MaxName:
		return fmt.Errorf("the %s has %d bytes and the limit is %d; use a shorter one", what, len(s), MaxName)
	case !utf8.ValidString(s):
		return fmt.Errorf("the %s is not UTF-8 text", what)
	}
	return nil
}
