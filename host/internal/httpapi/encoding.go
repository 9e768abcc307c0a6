package httpapi

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"mime"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// maxBody is the most that the embedded server takes in one message.
const maxBody = 8 << 20

func readBody(w http.ResponseWriter, r *http.Request) ([]byte, error) {
	tooLarge := refuse(http.StatusRequestEntityTooLarge, "the body is over the limit of 8 MiB; send less")
	if r.ContentLength > maxBody {
		return nil, tooLarge
	}
	if err := checkUncompressed(r); err != nil {
		return nil, err
	}
	// Not mediaType, for which a malformed boundary would hide the type.
	if strings.HasPrefix(strings.ToLower(r.Header.Get("Content-Type")), "multipart/") {
		return nil, refuse(http.StatusUnsupportedMediaType,
			`the body is multipart; send JSON, where a prompt's files go in "attachments": [{"name": "…", "data": "<base64>"}]`)
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
	if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return nil, tooLarge
	}
	if err != nil {
		return nil, invalid("the body did not arrive whole: %v", err)
	}
	return body, context.Cause(r.Context()) // A slow body must not outlast its key.
}

func checkUncompressed(r *http.Request) error {
	if encoding := r.Header.Get("Content-Encoding"); encoding != "" && encoding != "identity" {
		return refuse(http.StatusUnsupportedMediaType, "the body is encoded as %s; send it uncompressed", text.Line(encoding, 20))
	}
	return nil
}

// asJSON returns a body without its byte order mark, or says why it is not JSON.
func asJSON(body []byte) (json.RawMessage, error) {
	decoded, err := text.Decode(body)
	if err != nil {
		return nil, invalid("the body %v", err)
	}
	var raw json.RawMessage
	if err := json.Unmarshal([]byte(decoded), &raw); err != nil {
		return nil, invalid("the body is not JSON: %v", err)
	}
	return raw, nil
}

// readFields reads a JSON object with no other keys than those of T, or no body at all.
func readFields[T any](w http.ResponseWriter, r *http.Request, example string) (fields T, err error) {
	body, err := readBody(w, r)
	if err != nil {
		return fields, err
	}
	return bus.ReadFields[T](body, example)
}

func mediaType(r *http.Request) string {
	name, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type")) // One that is malformed counts as none.
	return name
}

// idempotencyKey takes the header bare, or in the quotes that its specification asks for.
func idempotencyKey(r *http.Request) (string, error) {
	key := r.Header.Get("Idempotency-Key")
	if len(key) > 2 && key[0] == '"' && key[len(key)-1] == '"' {
		key = key[1 : len(key)-1]
	}
	return key, checkName("Idempotency-Key", key)
}

func checkName(what, name string) error {
	if err := naming.Check(what, name); err != nil {
		return invalid("%v", err)
	}
	return nil
}

func writeJSON[T any](w http.ResponseWriter, status int, value T) error {
	return writeAs(w, "application/json", status, value)
}

func writeAs[T any](w http.ResponseWriter, contentType string, status int, value T) error {
	body, err := json.Marshal(value)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", contentType)
	w.WriteHeader(status)
	_, _ = w.Write(append(body, '\n')) // It fails only if the client has gone.
	return nil
}

// writeList answers with an object, which later versions can add to.
func writeList[T any](w http.ResponseWriter, name string, items []T) error {
	return writeJSON(w, http.StatusOK, map[string][]T{name: orEmpty(items)})
}

// orEmpty keeps a list from being written as null.
func orEmpty[T any](items []T) []T {
	if items == nil {
		return []T{}
	}
	return items
}

// problem is an error as RFC 9457 has it.
type problem struct {
	Title  string `json:"title"`
	Status int    `json:"status"`
	Detail string `json:"detail"`
}

func (p problem) Error() string { return p.Detail }

func refuse(status int, format string, args ...any) problem {
	return problem{Title: http.StatusText(status), Status: status, Detail: fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) problem {
	return refuse(http.StatusBadRequest, format, args...)
}

// statusOf returns the status for an error of the client.
func statusOf(err error) int {
	if p, ok := errors.AsType[problem](err); ok {
		return p.Status
	}
	if _, over := errors.AsType[*events.QuotaExceeded](err); over {
		return http.StatusTooManyRequests
	}
	is := func(targets ...error) bool {
		for _, target := range targets {
			if errors.Is(err, target) {
				return true
			}
		}
		return false
	}
	switch {
	case is(auth.ErrUnauthenticated):
		return http.StatusUnauthorized
	case is(auth.ErrForbidden):
		return http.StatusForbidden
	case is(bus.ErrBadControl, keel.ErrBadCursor, keel.ErrBadFilter, keel.ErrBadScore, keel.ErrBadKey, auth.ErrInvalid):
		return http.StatusBadRequest
	case is(keel.ErrUnknownRun, keel.ErrUnknownSession, keel.ErrUnknownTrigger, keel.ErrUnknownDelivery, keel.ErrUnknownBacktest, keel.ErrUnknownKey, keel.ErrNoStep):
		return http.StatusNotFound
	case is(keel.ErrEnded, keel.ErrNotWaiting, keel.ErrCannotTakeUp, keel.ErrSessionExists, keel.ErrKeyExists, keel.ErrBusy):
		return http.StatusConflict
	case is(nats.ErrMaxPayload):
		return http.StatusRequestEntityTooLarge
	case is(bus.ErrFull):
		return http.StatusInsufficientStorage
	case is(keel.ErrNoRuntime, keel.ErrNoStreams, keel.ErrUnconfirmed, auth.ErrUnavailable), bus.Unavailable(err):
		return http.StatusServiceUnavailable
	}
	return http.StatusInternalServerError
}

// writeProblem answers with an error, in the shape of the door if there is one.
func (a *API) writeProblem(w http.ResponseWriter, r *http.Request, door *Door, err error) {
	p, ok := errors.AsType[problem](err)
	if !ok {
		p = refuse(statusOf(err), "%v", err)
	}
	if exceeded, over := errors.AsType[*events.QuotaExceeded](err); over {
		w.Header().Set("Retry-After", strconv.Itoa(max(int(time.Until(exceeded.Resets).Seconds()), 0)+1))
	}
	switch p.Status {
	case http.StatusUnauthorized:
		w.Header().Set("WWW-Authenticate", `Bearer realm="keel"`)
	case http.StatusServiceUnavailable:
		w.Header().Set("Retry-After", "1")
	case http.StatusInternalServerError:
		if r.Context().Err() == nil {
			a.opts.Logger.Error("an HTTP request failed", "route", r.Pattern, "error", err)
		}
	}
	if door != nil {
		door.WriteError(w, r, p.Status, p.Detail)
		return
	}
	_ = writeAs(w, "application/problem+json", p.Status, p) // Strings and a number always encode.
}

const (
	defaultPage = 50
	maxPage     = 1000
	// clockSkew is how far the times in a list may stray from its order, which is the store's.
	clockSkew = 10 * time.Second
)

// cursor is the last item of a page, in a list that has its newest first.
type cursor struct {
	ID   string    `json:"id"`
	Time time.Time `json:"time"`
}

func (c cursor) String() string {
	raw, _ := json.Marshal(c) // A string and a time always encode.
	return base64.RawURLEncoding.EncodeToString(raw)
}

type paging struct {
	limit int
	after cursor
}

func readPaging(query url.Values) (p paging, err error) {
	p.limit, err = strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(defaultPage)))
	if err != nil || p.limit < 1 || p.limit > maxPage {
		return p, invalid("limit takes a number from 1 to %d; for more, send each page's next as cursor", maxPage)
	}
	if given := query.Get("cursor"); given != "" {
		raw, err := base64.RawURLEncoding.DecodeString(given)
		if err == nil {
			err = json.Unmarshal(raw, &p.after)
		}
		if err != nil || p.after.ID == "" {
			return p, invalid("the cursor is not one of this list's; send a page's next as it is")
		}
	}
	return p, nil
}

// pageOf returns the items that follow the cursor's, and the cursor for the rest, if any.
// The cursor's time decides only if its item has moved, or left the list.
func pageOf[T any](all iter.Seq2[T, error], p paging, cursorOf func(T) cursor) (items []T, next string, err error) {
	passed := p.after.ID == ""
	for item, err := range all {
		if err != nil {
			return nil, "", err
		}
		at := cursorOf(item)
		if at.ID == p.after.ID && at.Time.Equal(p.after.Time) {
			items, passed = nil, true
		} else if (passed || at.Time.Before(p.after.Time)) && len(items) <= p.limit {
			items = append(items, item)
		}
		if len(items) > p.limit && (passed || p.after.Time.Sub(at.Time) > clockSkew) {
			break
		}
	}
	if len(items) > p.limit {
		items, next = items[:p.limit], cursorOf(items[p.limit-1]).String()
	}
	return orEmpty(items), next, nil
}
