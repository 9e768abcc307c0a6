package bus

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/keel-agents/keel/internal/text"
)

// ReadFields reads a request's body, which is one JSON object or empty. It takes no
// other keys than those of T: an approval whose call_id is misspelled must not reach
// another call. The error is [ErrBadControl], and shows the example.
func ReadFields[T any](body []byte, example string) (fields T, err error) {
	refuse := func(cause string) (T, error) {
		return *new(T), fmt.Errorf("%w: %s; the body is like %s", ErrBadControl, text.Line(cause, 200), example)
	}
	decoded, err := text.Decode(body)
	if err != nil {
		return refuse("the body " + err.Error())
	}
	if strings.TrimSpace(decoded) == "" {
		return fields, nil
	}
	// A Decoder alone would stop after the first value.
	if err := json.Unmarshal([]byte(decoded), new(json.RawMessage)); err != nil {
		return refuse("the body is not JSON: " + err.Error())
	}
	dec := json.NewDecoder(strings.NewReader(decoded))
	dec.DisallowUnknownFields()
	err = dec.Decode(&fields)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return refuse(strings.TrimSpace(wrong.Field + " cannot be a JSON " + wrong.Value))
	}
	if err != nil {
		return refuse(strings.TrimPrefix(err.Error(), "json: "))
	}
	return fields, nil
}
