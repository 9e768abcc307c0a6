package httpapi

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/cloudevents/sdk-go/v2/binding"
	"github.com/cloudevents/sdk-go/v2/binding/format"
	"github.com/cloudevents/sdk-go/v2/event"
	cehttp "github.com/cloudevents/sdk-go/v2/protocol/http"
	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// The limits on a batch. An event of the largest size fits the smallest max_payload that
// Keel runs with, so the server refuses no event for its size when part of the batch is stored.
const (
	maxBatchEvents    = 100
	maxBatchEventSize = 512 << 10
)

// emit stores the request's event, or each event of its batch, and answers once all are stored.
func (a *API) emit(w http.ResponseWriter, r *http.Request) error {
	subject := r.PathValue("subject")
	if err := config.CheckInboundSubject(subject); err != nil {
		return refuse(http.StatusForbidden, "%s", text.Line(err.Error(), 300))
	}
	watched, err := a.client.Watches(r.Context(), subject)
	if err != nil {
		return err
	}
	if !watched {
		return refuse(http.StatusForbidden, "no trigger or wait_on names %s; /v1/triggers lists those that are named", subject)
	}
	body, err := readBody(w, r)
	if err != nil {
		return err
	}

	// The Content-Type comes first in choosing the mode, as the HTTP binding says.
	declared := mediaType(r)
	switch {
	case format.IsFormat(declared) && format.Lookup(declared) == nil:
		return refuse(http.StatusUnsupportedMediaType, "Keel does not read %s; send CloudEvents as JSON, or with ce- headers", text.Line(declared, 80))
	case !format.IsFormat(declared) && r.Header.Get("Ce-Specversion") != "":
		ce, err := readBinary(r, body)
		if err != nil {
			return err
		}
		return a.emitOne(w, r, ce)
	}
	body, err = asJSON(body)
	if err != nil {
		return err
	}
	// Senders such as curl --json label CloudEvents as plain JSON, so the body counts too.
	switch {
	case declared == event.ApplicationCloudEventsBatchJSON, !format.IsFormat(declared) && isBatch(body):
		return a.emitBatch(w, r, body)
	case declared == event.ApplicationCloudEventsJSON, gjson.GetBytes(body, "specversion").Exists():
		ce, err := readStructured("the body", body)
		if err != nil {
			return err
		}
		return a.emitOne(w, r, ce)
	}
	return a.emitData(w, r, body)
}

func isBatch(body []byte) bool {
	return bytes.HasPrefix(body, []byte("[")) && gjson.GetBytes(body, "0.specversion").Exists()
}

// emitData stores JSON that is not a CloudEvent as the data of a new one.
func (a *API) emitData(w http.ResponseWriter, r *http.Request, data json.RawMessage) error {
	key, err := idempotencyKey(r)
	if err != nil {
		return err
	}
	subject := r.PathValue("subject")
	// The source has the subject, because one trigger may watch several, and a key need not be unique across them.
	emission := keel.Emission{ID: key, Source: "/keel/events/" + url.PathEscape(subject), Data: data, Header: traceHeader(r)}
	sent, err := a.client.Emit(r.Context(), subject, emission)
	return writeEmitted(w, sent, err)
}

func (a *API) emitOne(w http.ResponseWriter, r *http.Request, ce *event.Event) error {
	sent, err := a.client.EmitEvent(r.Context(), r.PathValue("subject"), *ce, traceHeader(r))
	return writeEmitted(w, sent, err)
}

// emitBatch checks every event, and only then stores them, in order. If storing fails
// partway, the batch is safe to send again, since events with one source and id start one run.
func (a *API) emitBatch(w http.ResponseWriter, r *http.Request, body json.RawMessage) error {
	batch, err := readBatch(body)
	if err != nil {
		return err
	}
	var stored []keel.Emitted
	for _, ce := range batch {
		sent, err := a.client.EmitEvent(r.Context(), r.PathValue("subject"), *ce, traceHeader(r))
		if err == nil && sent.Stream == "" {
			return notStored(sent)
		}
		if err != nil {
			return fmt.Errorf("%d of the batch's %d events are stored, and it is safe to send all again: %w", len(stored), len(batch), err)
		}
		stored = append(stored, sent)
	}
	return writeJSON(w, http.StatusAccepted, map[string][]keel.Emitted{"events": orEmpty(stored)})
}

// traceHeader returns the only header of the request that goes on with its events.
func traceHeader(r *http.Request) http.Header {
	header := http.Header{}
	if trace := r.Header.Get("Traceparent"); trace != "" {
		header.Set("Traceparent", trace)
	}
	return header
}

// writeEmitted answers 202 only if a stream has the event, since its sender will not send it again.
func writeEmitted(w http.ResponseWriter, sent keel.Emitted, err error) error {
	switch {
	case err != nil:
		return err
	case sent.Stream == "":
		return notStored(sent)
	}
	return writeJSON(w, http.StatusAccepted, sent)
}

func notStored(sent keel.Emitted) error {
	return refuse(http.StatusServiceUnavailable,
		"the event is not stored, because no stream holds %s; a running trigger or wait_on that names it makes one", sent.Subject)
}

// readBatch splits a batch itself. The SDK's reader of batches has no limit, and
// does not say which event is wrong.
func readBatch(body json.RawMessage) ([]*event.Event, error) {
	list := gjson.ParseBytes(body)
	if !list.IsArray() {
		return nil, invalid("a batch is a JSON array of CloudEvents; send a single one as %s", event.ApplicationCloudEventsJSON)
	}
	if n := list.Get("#").Int(); n > maxBatchEvents {
		return nil, refuse(http.StatusRequestEntityTooLarge, "the batch has %d events and the limit is %d; split it", n, maxBatchEvents)
	}
	var batch []*event.Event
	for i, element := range list.Array() {
		what := fmt.Sprintf("event %d of the batch", i+1)
		ce, err := readStructured(what, []byte(element.Raw))
		if err != nil {
			return nil, err
		}
		encoded, err := ce.MarshalJSON()
		if err != nil {
			return nil, err
		}
		if len(encoded) > maxBatchEventSize {
			return nil, refuse(http.StatusRequestEntityTooLarge, "%s is over the limit of %d KiB; send it alone", what, maxBatchEventSize>>10)
		}
		batch = append(batch, ce)
	}
	return batch, nil
}

// readStructured reads an event that is all in one JSON object. Its errors call it what.
func readStructured(what string, body []byte) (*event.Event, error) {
	// The format says that data of any +json type is JSON. The SDK expects a string there.
	media, _, _ := mime.ParseMediaType(gjson.GetBytes(body, "datacontenttype").Str)
	if strings.HasSuffix(media, "+json") {
		body, _ = sjson.SetBytes(body, "datacontenttype", event.ApplicationJSON) // The path is fixed, and body is an object.
	}
	return readMessage(what, http.Header{"Content-Type": {event.ApplicationCloudEventsJSON}}, body)
}

// readBinary reads an event whose attributes are ce- headers, and whose data is the body.
func readBinary(r *http.Request, body []byte) (*event.Event, error) {
	header := http.Header{}
	for name := range r.Header {
		// The SDK would take ce-data for an extension, and write a second "data" in the JSON.
		if !strings.HasPrefix(name, "Ce-") || name == "Ce-Data" {
			continue
		}
		value := decodeHeaderValue(r.Header.Get(name))
		if !utf8.ValidString(value) {
			return nil, invalid("the header %s is not UTF-8 once it is percent-decoded", text.Line(name, 80))
		}
		header.Set(name, value)
	}
	// The binding forbids ce-datacontenttype, but some senders set it, and its meaning is clear.
	header.Set("Content-Type", cmp.Or(header.Get("Ce-Datacontenttype"), r.Header.Get("Content-Type")))
	header.Del("Ce-Datacontenttype")

	ce, err := readMessage("the request", header, body)
	if err != nil || len(body) == 0 {
		return ce, err
	}
	return ce, prepareData(ce)
}

var (
	quotedString = regexp.MustCompile(`^"((?:[^"\\]|\\.)*)"$`)
	quotedPair   = regexp.MustCompile(`\\(.)`)
)

// decodeHeaderValue does what the HTTP binding asks for and the SDK leaves out: it unquotes
// a quoted string, and then percent-decodes once. A value with a bare %, as from a sender
// that encodes nothing, is not decoded.
func decodeHeaderValue(value string) string {
	if match := quotedString.FindStringSubmatch(value); match != nil {
		value = quotedPair.ReplaceAllString(match[1], "$1")
	}
	decoded, err := url.PathUnescape(value)
	if err != nil {
		return value
	}
	return decoded
}

// prepareData makes the data of a binary-mode event safe to store in structured JSON. The SDK
// goes by the content type alone: it would write malformed JSON as it is, and JSON of a type
// that it does not know as a string, which no trigger's filter could look into.
func prepareData(ce *event.Event) error {
	media := strings.ToLower(ce.DataMediaType())
	data, notJSON := asJSON(ce.Data())
	switch {
	case media == event.ApplicationJSON || media == event.TextJSON:
		ce.DataEncoded = data
		return notJSON
	case strings.HasSuffix(media, "+json"):
		ce.DataEncoded = data
		ce.SetDataContentType(event.ApplicationJSON)
		return notJSON
	case notJSON == nil && (media == "" || media == "application/x-www-form-urlencoded"): // curl -d labels any body a form.
		ce.DataEncoded = data
		ce.SetDataContentType("")
	case media == "" || !utf8.Valid(ce.Data()):
		ce.SetSpecVersion(event.CloudEventsVersionV1) // Version 0.3 has no data_base64.
		ce.DataBase64 = true
	}
	return nil
}

// readMessage returns the valid event that the SDK's HTTP binding finds in a message.
func readMessage(what string, header http.Header, body []byte) (ce *event.Event, err error) {
	malformed := func(why string) error { return invalid("%s is not a valid CloudEvent: %s", what, text.Line(why, 300)) }
	// The SDK panics on a header named only "ce-", and on a data_base64 that is a digit.
	defer func() {
		if recover() != nil {
			ce, err = nil, malformed("an attribute has no name, or the wrong type")
		}
	}()
	ce, err = binding.ToEvent(context.Background(), cehttp.NewMessage(header, io.NopCloser(bytes.NewReader(body))))
	if errors.Is(err, binding.ErrUnknownEncoding) {
		return nil, malformed("ce-specversion must be 1.0")
	}
	if err == nil {
		err = ce.Validate()
	}
	if err != nil {
		return nil, malformed(err.Error())
	}
	if err := naming.Check("id", ce.ID()); err != nil {
		return nil, malformed(err.Error())
	}
	return ce, nil
}
