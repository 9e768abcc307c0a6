package httpapi

import (
	"encoding/json"
	"errors"
	"io"
	"mime"
	"net/http"
	"strings"

	"github.com/keel-agents/keel/bus"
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
	if encoding := r.Header.Get("Content-Encoding"); encoding != "" && encoding != "identity" {
		return nil, refuse(http.StatusUnsupportedMediaType, "the body is encoded as %s; send it uncompressed", text.Line(encoding, 20))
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
	return body, nil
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
