package httpapi

import (
	"context"
	"io"
	"net/http"
	"regexp"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/config"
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
	e, err := schemes[hook.Scheme](hook, r.Header, body)
	if err != nil {
		return refuse(http.StatusUnauthorized, "%s; check that both sides have the same scheme and secret", text.Line(err.Error(), 200))
	}
	if e.Type == slackChallenge {
		return answerSlack(w, gjson.GetBytes(e.Data, "challenge").Str)
	}
	if err := checkName("delivery's id", e.ID); err != nil {
		return err
	}
	r.Header.Del(hook.Header) // It is a credential, whatever its name.
	e.Source, e.Header = "/keel/hooks/"+name, forwardedHeaders(r.Header)
	var sent keel.Emitted
	if hook.Once || hook.Scheme == config.SchemeGitHub { // GitHub signs only the body, and repeats none.
		sent, err = a.emitOnce(r.Context(), hook.Subject, body, e)
	} else {
		sent, err = a.client.Emit(r.Context(), hook.Subject, e)
	}
	if hook.Scheme == config.SchemeSlack && err == nil && sent.Stream != "" {
		return answerSlack(w, "")
	}
	err = writeEmitted(w, sent, err)
	if err != nil {
		a.opts.Logger.Warn("a webhook's delivery is not stored", "webhook", name, "id", e.ID, "error", err)
	}
	return err
}

// answerSlack answers 200, which a slash command needs, and with no body but a challenge, since Slack would show one to the user.
func answerSlack(w http.ResponseWriter, challenge string) error {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	_, _ = io.WriteString(w, challenge) // It fails only if the client has gone.
	return nil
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
