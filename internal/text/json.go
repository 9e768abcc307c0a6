package text

import (
	"bytes"
	"encoding/json"
)

// JSON encodes a value compactly, and leaves <, > and & as they are.
func JSON[T any](value T) (json.RawMessage, error) {
	var buf bytes.Buffer
	enc := json.NewEncoder(&buf)
	enc.SetEscapeHTML(false)
	err := enc.Encode(value)
	return bytes.TrimSpace(buf.Bytes()), err
}

// CanonicalJSON gives the same bytes for the same values, whatever their spacing,
// escapes, order of keys and spelling of numbers. It leaves what is not JSON as it is.
func CanonicalJSON(encoded []byte) []byte {
	var value any
	if json.Unmarshal(encoded, &value) != nil {
		return encoded
	}
	canonical, _ := JSON(value) // It was JSON a moment ago.
	return canonical
}
