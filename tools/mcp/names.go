package mcp

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// Providers refuse a whole request if one tool's name is longer, or has other characters.
const (
	maxName   = 64
	maxPrefix = 32
)

var (
	unportable   = regexp.MustCompile(`[^a-zA-Z0-9_-]`)
	doubleScores = regexp.MustCompile(`__+`)
)

// toolPrefix returns "<server>__". Its only double underscore is the last, so
// servers with different prefixes never give two tools one name.
func toolPrefix(server string) (string, error) {
	name := strings.Trim(doubleScores.ReplaceAllString(unportable.ReplaceAllString(server, "_"), "_"), "_")
	switch {
	case name == "":
		return "", errors.New("its name needs an ASCII letter or a digit")
	case name == "agent":
		return "", errors.New("that name is taken by the tools that call sub-agents")
	case name[0] == '-' || name[0] >= '0' && name[0] <= '9':
		name = "_" + name
	}
	if len(name) > maxPrefix {
		name = withHash(name, server, maxPrefix)
	}
	return name + "__", nil
}

// toolNames maps a server's own names to portable ones, whatever their order. A
// name that is portable already is kept; others get a hash only if they need one.
func toolNames(prefix string, originals []string) map[string]string {
	plain := func(original string) string { return prefix + unportable.ReplaceAllString(original, "_") }
	claims := map[string]int{}
	for _, original := range originals {
		claims[plain(original)]++
	}
	names := map[string]string{}
	for _, original := range originals {
		name := plain(original)
		if len(name) > maxName || claims[name] > 1 && name != prefix+original {
			name = withHash(name, original, maxName)
		}
		names[original] = name
	}
	return names
}

func withHash(name, original string, limit int) string {
	sum := sha256.Sum256([]byte(original))
	suffix := fmt.Sprintf("-%x", sum[:4])
	return name[:min(len(name), limit-len(suffix))] + suffix
}
