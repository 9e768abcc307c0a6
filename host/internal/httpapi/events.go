package httpapi

import (
	"cmp"
	"encoding/json"
	"net/http"
	"net/url"
	"strings"

	"github.com/cloudevents/sdk-go/v2/event"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/text"
)

func (a *API) emit(w http.ResponseWriter, r *http.Request) error {
	subject := r.PathValue("subject")
	if err := config.CheckInboundSubject(subject); err != nil {
		return refuse(http.StatusForbidden, "%s", text.Line(err.Error(), 300))
	}
	if watched, err := a.client.Watches(r.Context(), subject); err != nil {
		return err
	} else if !watched {
		return refuse(http.StatusForbidden, "no trigger or wait_on names %s; /v1/triggers lists those that are named", subject)
	}
	body, err := readBody(w, r)
	if err == nil {
		body, err = asJSON(body)
	}
	if err != nil {
		return err
	}
	header := http.Header{}
	if trace := r.Header.Get("Traceparent"); trace != "" {
		header.Set("Traceparent", trace)
	}
	ce, err := readCloudEvent(r, body)
	if err != nil {
		return invalid("the body is not a valid CloudEvent: %s", text.Line(err.Error(), 300))
	}
	if ce != nil {
		sent, err := a.client.EmitEvent(r.Context(), subject, *ce, header)
		return writeEmitted(w, sent, err)
	}
	key, err := idempotencyKey(r)
	if err != nil {
		return err
	}
	// The source has the subject, because one trigger may watch several, and a key need not be unique across them.
	sent, err := a.client.Emit(r.Context(), subject, keel.Emission{ID: key, Source: "/keel/events/" + url.PathEscape(subject), Data: body, Header: header})
	return writeEmitted(w, sent, err)
}

// readCloudEvent reads one that is structured, or has its attributes in headers. It returns nil for other JSON.
func readCloudEvent(r *http.Request, body json.RawMessage) (*event.Event, error) {
	var fields map[string]json.RawMessage
	_ = json.Unmarshal(body, &fields) // Anything but an object is plain data.
	switch structured := mediaType(r) == event.ApplicationCloudEventsJSON; {
	case !structured && r.Header.Get("Ce-Specversion") != "":
		fields = map[string]json.RawMessage{"data": body}
		for key := range r.Header {
			if name, ok := strings.CutPrefix(strings.ToLower(key), "ce-"); ok && name != "data" {
				value, _ := url.PathUnescape(r.Header.Get(key))
				fields[name], _ = json.Marshal(cmp.Or(value, r.Header.Get(key)))
			}
		}
		body, _ = json.Marshal(fields) // Its values are JSON already.
	case !structured && fields["specversion"] == nil:
		return nil, nil
	}
	var ce event.Event
	if err := ce.UnmarshalJSON(body); err != nil {
		return nil, err
	}
	return &ce, cmp.Or(ce.Validate(), checkName("id", ce.ID()))
}

func writeEmitted(w http.ResponseWriter, sent keel.Emitted, err error) error {
	switch {
	case err != nil:
		return err
	case sent.Stream == "":
		return refuse(http.StatusServiceUnavailable,
			"the event is not stored, because no stream holds %s; a running trigger or wait_on that names it makes one", sent.Subject)
	}
	return writeJSON(w, http.StatusAccepted, sent)
}
