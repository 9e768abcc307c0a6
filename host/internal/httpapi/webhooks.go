package httpapi

import (
	"bytes"
	"cmp"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"net/http"
	"net/url"
	"regexp"
	"strings"

	standard "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// deliver makes the delivery's id the event's. A trigger derives its prompt's id from
// that, so a redelivery is known for as long as the first one's run is kept.
func (a *API) deliver(w http.ResponseWriter, r *http.Request) error {
	name := r.PathValue("name")
	hook, ok := a.opts.Webhooks()[name]
	if !ok {
		return refuse(http.StatusNotFound, "the config has no webhook %q", text.Line(name, 80))
	}
	body, err := readBody(w, r)
	if err != nil {
		return err
	}
	e, err := verify(hook, r.Header, body)
	if err != nil {
		return refuse(http.StatusUnauthorized, "%s; check that both sides have the same scheme and secret", text.Line(err.Error(), 200))
	}
	if err := checkName("delivery's id", e.ID); err != nil {
		return err
	}
	e.Source, e.Header = "/keel/hooks/"+name, forwardedHeaders(r.Header)
	var sent keel.Emitted
	if hook.Scheme == config.SchemeGitHub { // It signs neither a delivery's id nor its time.
		sent, err = a.emitOnce(r.Context(), hook.Subject, body, e)
	} else {
		sent, err = a.client.Emit(r.Context(), hook.Subject, e)
	}
	err = writeEmitted(w, sent, err)
	if err != nil {
		a.opts.Logger.Warn("a webhook's delivery is not stored", "webhook", name, "id", e.ID, "error", err)
	}
	return err
}

// verify checks a delivery's signature, and returns its id, type and data.
func verify(hook config.Webhook, header http.Header, body []byte) (keel.Emission, error) {
	if hook.Scheme == config.SchemeGitHub {
		return verifyGitHub(hook.Secret, header, body)
	}
	verifier, err := standard.NewWebhook(hook.Secret)
	if err != nil {
		return keel.Emission{}, err
	}
	return keel.Emission{ID: header.Get(standard.HeaderWebhookID), Data: body}, verifier.Verify(body, header)
}

func verifyGitHub(secret string, header http.Header, body []byte) (keel.Emission, error) {
	mac := hmac.New(sha256.New, []byte(secret))
	mac.Write(body)
	want := "sha256=" + hex.EncodeToString(mac.Sum(nil))
	if !hmac.Equal([]byte(header.Get("X-Hub-Signature-256")), []byte(want)) {
		return keel.Emission{}, errors.New("X-Hub-Signature-256 is missing, or does not match the body")
	}
	e := keel.Emission{ID: cmp.Or(header.Get("X-GitHub-Delivery"), naming.Digest(string(body))), Data: body}
	if kind := header.Get("X-GitHub-Event"); kind != "" {
		e.Type = "com.github." + text.Line(kind, 100)
	}
	// Unless it is told otherwise, GitHub sends its JSON in a form.
	if escaped, ok := bytes.CutPrefix(body, []byte("payload=")); ok {
		if payload, err := url.QueryUnescape(string(escaped)); err == nil {
			e.Data = []byte(payload)
		}
	}
	return e, nil
}

// emitOnce makes one event of a signed body, whatever headers it comes with. Whoever
// has seen a delivery could otherwise send it again as a new one, or as another type.
func (a *API) emitOnce(ctx context.Context, subject string, body []byte, e keel.Emission) (keel.Emitted, error) {
	first, err := a.opts.Store.FirstDelivery(ctx, subject, body, kv.Delivery{Source: e.Source, ID: e.ID, Type: e.Type})
	if err != nil {
		return keel.Emitted{}, err
	}
	switch {
	case e.ID == first.ID && e.Type == first.Type:
		// A true redelivery goes on, for a trigger that has been added or repaired since.
	case first.Stream != "":
		return keel.Emitted{ID: first.ID, Subject: subject, Stream: first.Stream}, nil
	case e.Type != first.Type:
		return keel.Emitted{}, invalid("this body has come before as the type %q; send it with the headers that it had then", first.Type)
	}
	e.Source, e.ID = first.Source, first.ID
	sent, err := a.client.Emit(ctx, subject, e)
	if err != nil || sent.Stream == "" || first.Stream != "" {
		return sent, err
	}
	first.Stream = sent.Stream
	return sent, a.opts.Store.SaveDelivery(ctx, subject, body, first)
}

// withheld matches the headers that are credentials, that NATS or Keel would obey, or that are about the connection.
var withheld = regexp.MustCompile(`(?i)auth|cookie|token|secret|signature|password|credential|jwt|oidc|assertion|(api|access|functions|subscription)[-_]?key|` +
	`nats-|^(ce|keel|content|proxy)-|^(connection|expect|keep-alive|te|upgrade|accept-encoding)$`)

func forwardedHeaders(all http.Header) http.Header {
	kept := http.Header{}
	for name, values := range all {
		if !withheld.MatchString(name) {
			// Go has respelled the names, and a filter has them as GitHub's manual does.
			kept[strings.Replace(name, "X-Github-", "X-GitHub-", 1)] = values
		}
	}
	return kept
}
