package config

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	standard "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/text"
)

// The schemes by which a webhook's deliveries are signed.
const (
	SchemeGitHub   = "github"
	SchemeStandard = "standard"
)

// CheckWebhooks reports each entry under webhooks that cannot be served, with its position in the file.
func (a Assembly) CheckWebhooks() error {
	var errs []error
	for name, entry := range sorted(a.File.Webhooks) {
		key, err := entry.check(name)
		errs = append(errs, a.File.At("webhooks."+name+key, err))
	}
	return errors.Join(errs...)
}

// check returns the entry's first fault, and the key that has it.
func (w Webhook) check(name string) (key string, err error) {
	if name == "" || bus.Escape(name) != name {
		return "", errors.New("a webhook's name is in its URL, so it must be letters, digits, _ or -")
	}
	if err := cmp.Or(bus.CheckLookalike(w.Subject), CheckInboundSubject(w.Subject)); err != nil {
		return ".subject", err
	}
	if strings.TrimSpace(w.Secret) == "" {
		return ".secret", errors.New(`the secret is empty, so anyone could sign; write secret: "${HOOK_SECRET}", and set that variable`)
	}
	switch w.Scheme {
	case SchemeGitHub:
	case SchemeStandard:
		if _, err := standard.NewWebhook(w.Secret); err != nil || strings.TrimSpace(w.Secret) == "whsec_" {
			return ".secret", errors.New("a standard secret is base64, usually after whsec_; copy it whole from the sender")
		}
	default:
		return ".scheme", fmt.Errorf("there is no scheme %q; %s", w.Scheme, text.Hint(w.Scheme, []string{SchemeGitHub, SchemeStandard}))
	}
	return "", nil
}

// CheckInboundSubject checks the subject of an event that arrives over HTTP. Unlike [bus.CheckSubject]
// it also refuses prompt subjects, where outside data would be read as a prompt's fields.
func CheckInboundSubject(subject string) error {
	if first, _, _ := strings.Cut(subject, "."); first == "keel" || first == "_INBOX" {
		return fmt.Errorf("%s belongs to NATS or to Keel itself; use a subject of your own", subject)
	}
	return bus.CheckSubject(subject)
}
