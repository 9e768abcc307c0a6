package naming

import (
	"fmt"
	"strings"
)

// Escape writes any text as one subject token or key: each byte outside
// [A-Za-z0-9_-] becomes =XX.
func Escape(name string) string {
	if !strings.ContainsFunc(name, needsEscape) {
		return name
	}
	var token strings.Builder
	for _, c := range []byte(name) {
		if needsEscape(rune(c)) {
			fmt.Fprintf(&token, "=%02X", c)
		} else {
			token.WriteByte(c)
		}
	}
	return token.String()
}

func needsEscape(c rune) bool {
	return (c < 'a' || c > 'z') && (c < 'A' || c > 'Z') && (c < '0' || c > '9') && c != '_' && c != '-'
}

// Within reports whether the NATS pattern outer matches every subject that inner does.
func Within(inner, outer string) bool {
	for {
		in, innerRest, innerGoesOn := strings.Cut(inner, ".")
		out, outerRest, outerGoesOn := strings.Cut(outer, ".")
		switch {
		case out == ">":
			return true
		case in == ">", out != "*" && out != in, innerGoesOn != outerGoesOn:
			return false
		case !innerGoesOn:
			return true
		}
		inner, outer = innerRest, outerRest
	}
}

// Overlap reports whether some subject matches both patterns.
func Overlap(a, b string) bool {
	as, bs := strings.Split(a, "."), strings.Split(b, ".")
	for i := range min(len(as), len(bs)) {
		switch {
		case as[i] == ">", bs[i] == ">":
			return true
		case as[i] != bs[i] && as[i] != "*" && bs[i] != "*":
			return false
		}
	}
	return len(as) == len(bs)
}
