package events

import "strings"

// IsUnnamed reports whether a session's name is one that [RefOf] gives to a prompt with none.
func IsUnnamed(session string) bool {
	digest, prefixed := strings.CutPrefix(session, "s_")
	_, err := digestEncoding.DecodeString(digest)
	return prefixed && err == nil && len(digest) == len(Digest())
}
