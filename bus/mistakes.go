package bus

import (
	"fmt"
	"regexp"

	"github.com/keel-agents/keel/internal/text"
)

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

// CheckLookalike refuses a URL or the like that someone wrote in place of a subject.
// NATS would take it, and nothing would ever be sent to it or heard on it.
func CheckLookalike(subject string) error {
	for _, l := range lookalikes {
		if l.pattern.MatchString(subject) {
			return fmt.Errorf("%q %s", text.Line(subject, 120), l.fix)
		}
	}
	return nil
}
