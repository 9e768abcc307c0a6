package bus

import (
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode"

	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// CheckAgent returns an error unless name has 1 to 64 letters, digits, _ or -.
func CheckAgent(name string) error {
	if name == "" || len(name) > maxShortName || naming.Escape(name) != name {
		return fmt.Errorf("the agent name %q must have 1 to %d letters, digits, _ or -", name, maxShortName)
	}
	return nil
}

// CheckPattern returns an error if a trigger or a wait cannot watch pattern, which may have
// wildcards: it is malformed, matches no event, or takes in the traffic of NATS or Keel.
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
	case tokens[0] == "_INBOX", naming.Overlap(pattern, "keel.run.>"), naming.Overlap(pattern, "$JS.API.>"), naming.Overlap(pattern, "$JS.ACK.>"):
		return fmt.Errorf("%s would take in the traffic of NATS or of Keel itself; begin it with a name of your own", pattern)
	}
	return nil
}

func checkRunPattern(pattern string) error {
	switch {
	case naming.Within(pattern, "keel.run.*.*.*.llm.chunk"):
		return errors.New("llm.chunk cannot be watched, because chunks are not in a run's log; watch llm.response")
	case !naming.Overlap(pattern, "keel.run.*.*.*.*.*") && !naming.Overlap(pattern, "keel.run.*.*.*.tool.*.*"),
		naming.Within(pattern, "keel.run.*.*.*.tool.*"):
		return fmt.Errorf("%s matches no event: they are on keel.run.<agent>.<session>.<run>.<type>, "+
			"where a type has two tokens, and tool.* types are followed by the tool", pattern)
	}
	return nil
}

// CheckSubject returns an error if an event cannot be published on subject: it is malformed,
// has a wildcard, or belongs to NATS or Keel. The subjects of prompts are allowed.
func CheckSubject(subject string) error {
	if err := checkTokens(subject); err != nil {
		return err
	}
	switch {
	case strings.ContainsAny(subject, "*>"):
		return fmt.Errorf("%s has a wildcard, and an event is published on one subject", subject)
	case strings.HasPrefix(subject, "$"), naming.Within(subject, "keel.>") && !strings.HasPrefix(subject, promptPrefix):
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

const notAnAddress = "and this must be a NATS subject, such as shop.orders.created. " +
	"To call an address, give the agent an HTTP tool; to be called, add a webhook"

// lookalikes are valid subjects to NATS, and never what their author meant.
var lookalikes = []struct {
	pattern *regexp.Regexp
	fix     string
}{
	{regexp.MustCompile(`\$\{`), "has a variable that nothing expands; write the subject itself"},
	{regexp.MustCompile(`(?i)://|^(mailto|tel|https?):|^www\.[\w-]+\.(com|org|net|io)$|^localhost[:/]|^[\w.-]+(\.(com|org|net|io|dev|app|local|internal|[a-z]{2})|:\d+)/|^[\d.]{7,15}(:\d+|/)`), "is a URL, " + notAnAddress},
	{regexp.MustCompile(`^(\.{0,2}|~)/`), "is a path, " + notAnAddress},
	{regexp.MustCompile(`^[\w+-]+(\.[\w+-]+)?@[\w-]+(\.[a-zA-Z]+)+$`), "is an email address, " + notAnAddress},
	{regexp.MustCompile(`^[#@]\w`), "is a channel or a user in a chat, " + notAnAddress},
	{regexp.MustCompile(`(^|[./])[#+]($|[./])`), "has a wildcard of MQTT or AMQP; in NATS, dots part the tokens, * matches one and > matches the rest"},
	{regexp.MustCompile(`\..*[,|].*\.`), "is a list; name one subject"},
}

// CheckLookalike returns an error for a URL, path or address that was written in place of a
// subject. NATS would accept it, and nothing would ever arrive on it.
func CheckLookalike(subject string) error {
	for _, l := range lookalikes {
		if l.pattern.MatchString(subject) {
			return fmt.Errorf("%q %s", text.Line(subject, 120), l.fix)
		}
	}
	return nil
}
