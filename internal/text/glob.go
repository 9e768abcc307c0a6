package text

import (
	"path"
	"slices"
	"strings"
)

// MatchesAny reports whether a name is one of the patterns, or matches one as a glob.
func MatchesAny(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		// A skill's id may hold a slash, which is nothing special here.
		matched, _ := path.Match(strings.ReplaceAll(pattern, "/", "\x00"), strings.ReplaceAll(name, "/", "\x00"))
		return matched || pattern == name
	})
}
