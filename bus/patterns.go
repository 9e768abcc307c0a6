package bus

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/keel-agents/keel/internal/naming"
)

const (
	publicPrefix = "keel.run."
	logPrefix    = "keel.log."
)

// CheckPattern says why a subject, which may have wildcards, cannot be watched.
func CheckPattern(pattern string) error {
	if err := checkTokens(pattern); err != nil {
		return err
	}
	tokens := strings.Split(pattern, ".")
	switch {
	case strings.HasPrefix(pattern, publicPrefix):
		return checkRunPattern(pattern)
	case tokens[0] == "keel":
		return fmt.Errorf("%s cannot be watched: of Keel's own subjects, only those under keel.run. can", pattern)
	case tokens[0] == "_INBOX", Overlap(pattern, "keel.run.>"), Overlap(pattern, "$JS.API.>"), Overlap(pattern, "$JS.ACK.>"):
		return fmt.Errorf("%s would take in the traffic of NATS or of Keel itself; begin it with a name of your own", pattern)
	}
	return nil
}

func checkRunPattern(pattern string) error {
	switch {
	case Within(pattern, "keel.run.*.*.*.llm.chunk"):
		return errors.New("llm.chunk cannot be watched, because chunks are not in a run's log; watch llm.response")
	case !Overlap(pattern, "keel.run.*.*.*.*.*") && !Overlap(pattern, "keel.run.*.*.*.tool.*.*"),
		Within(pattern, "keel.run.*.*.*.tool.*"):
		return fmt.Errorf("%s matches no event: they are on keel.run.<agent>.<session>.<run>.<type>, "+
			"where a type has two tokens, and tool.* types are followed by the tool", pattern)
	}
	return nil
}

// CheckSubject says why an event cannot be published on a subject.
func CheckSubject(subject string) error {
	if err := checkTokens(subject); err != nil {
		return err
	}
	switch {
	case strings.ContainsAny(subject, "*>"):
		return fmt.Errorf("%s has a wildcard, and an event is published on one subject", subject)
	case strings.HasPrefix(subject, "$"), Within(subject, "keel.>") && !strings.HasPrefix(subject, promptPrefix):
		return fmt.Errorf("%s belongs to NATS or to Keel itself; use a subject of your own", subject)
	}
	return nil
}

func checkTokens(subject string) error {
	switch {
	case subject == "":
		return errors.New("the subject is missing; name one, such as shop.orders.created")
	case strings.Contains(subject, "{{"):
		return errors.New("a subject cannot be a template")
	case strings.ContainsFunc(subject, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) }):
		return fmt.Errorf("the subject %q has white space in it", subject)
	}
	tokens := strings.Split(subject, ".")
	for i, token := range tokens {
		switch {
		case token == "":
			return fmt.Errorf("the subject %q has an empty token", subject)
		case token == ">" && i < len(tokens)-1:
			return fmt.Errorf("in the subject %q, > must come last", subject)
		case len(token) > 1 && strings.ContainsAny(token, "*>"):
			return fmt.Errorf("in the subject %q, a wildcard must be a whole token, between dots", subject)
		}
	}
	return naming.Check("subject", subject)
}

// Within reports whether outer matches every subject that inner does.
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

// disjoint returns patterns that match all that the given ones do, and that do not
// overlap, as a stream's subjects may not.
func disjoint(patterns []string) []string {
	var apart []string
	for _, pattern := range slices.Sorted(slices.Values(patterns)) {
		overlaps := func(other string) bool { return Overlap(pattern, other) }
		for i := slices.IndexFunc(apart, overlaps); i >= 0; i = slices.IndexFunc(apart, overlaps) {
			pattern = widen(pattern, apart[i])
			apart = slices.Delete(apart, i, i+1)
		}
		apart = append(apart, pattern)
	}
	slices.Sort(apart)
	return apart
}

// widen returns the narrowest pattern that holds two which overlap.
func widen(a, b string) string {
	as, bs := strings.Split(a, "."), strings.Split(b, ".")
	for i := range as {
		if as[i] == ">" || bs[i] == ">" {
			return strings.Join(append(as[:i], ">"), ".")
		}
		if as[i] != bs[i] {
			as[i] = "*"
		}
	}
	return strings.Join(as, ".")
}

// storedPattern turns a pattern under keel.run. into the same in KEEL_RUNS.
func storedPattern(public string) string {
	t := strings.Split(strings.TrimPrefix(public, publicPrefix), ".")
	for len(t) < 4 { // It ends in >, which must not stand for the tokens that move.
		t = slices.Insert(t, len(t)-1, "*")
	}
	return logPrefix + strings.Join(append([]string{t[2], t[0], t[1]}, t[3:]...), ".")
}

// publicSubject is where KEEL_RUNS republishes a subject.
func publicSubject(stored string) string {
	t := strings.SplitN(strings.TrimPrefix(stored, logPrefix), ".", 4)
	if len(t) < 4 {
		return stored
	}
	return publicPrefix + strings.Join([]string{t[1], t[2], t[0], t[3]}, ".")
}
