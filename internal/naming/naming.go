// Package naming derives and checks the ids of runs, sessions and stored things.
// Begin with [Digest]. What it returns is stored, and must never change.
package naming

import (
	"crypto/sha256"
	"encoding/base32"
	"fmt"
	"regexp"
	"strings"
	"unicode/utf8"
)

// MaxName bounds an id and a session's name in bytes, so that its subjects fit a NATS protocol line.
const MaxName = 1024

var digestEncoding = base32.NewEncoding("abcdefghijklmnopqrstuvwxyz234567")

// Digest hashes its parts to 120 bits, as 24 characters that are safe in any subject or key.
// Each part is hashed with its length, so ("ab", "c") and ("a", "bc") differ.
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

// Check returns an error if s is too long or not UTF-8, and so cannot be a prompt's id or a
// session's name. The error calls it what.
func Check(what, s string) error {
	switch {
	case len(s) > MaxName:
		return fmt.Errorf("the %s has %d bytes and the limit is %d; use a shorter one", what, len(s), MaxName)
	case !utf8.ValidString(s):
		return fmt.Errorf("the %s is not UTF-8 text", what)
	}
	return nil
}

// toolName is what every provider accepts.
var toolName = regexp.MustCompile(`^[a-zA-Z_][a-zA-Z0-9_-]{0,63}$`)

// CheckTool returns an error unless every provider accepts a name for a tool.
func CheckTool(name string) error {
	if !toolName.MatchString(name) {
		return fmt.Errorf("the tool name %.200q must have 1 to 64 letters, digits, _ or -, and begin with a letter or _", name)
	}
	return nil
}
