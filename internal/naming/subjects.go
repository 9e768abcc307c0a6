package naming

import (
	"encoding/hex"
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

// Unescape undoes [Escape]. What a publisher left unescaped stands for itself.
func Unescape(token string) string {
	var name strings.Builder
	for i := 0; i < len(token); i++ {
		if token[i] == '=' && i+2 < len(token) {
			if b, err := hex.DecodeString(token[i+1 : i+3]); err == nil {
				name.Write(b)
				i += 2
				continue
			}
		}
		name.WriteByte(token[i])
	}
	return name.String()
}

// Token is [Escape] for a filter, in which an empty name matches all.
func Token(name string) string {
	if name == "" {
		return "*"
	}
	return Escape(name)
}
