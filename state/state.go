// Package state reads and changes a session's JSON state as a Go type.
//
// The type is a view: it need name only the keys that its user cares about, and a
// change leaves all others as they are. The JSON is the State of a tool's call or
// of a session, and a patch goes in the State of a tool's result or of a prompt.
// Begin with [Read] and [Change].
package state

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/keel-agents/keel/internal/text"
)

// Read returns a state as a T, which is zero if the session has none. Where T has an
// interface, a number is a [json.Number]. It fails if a value does not fit its field.
func Read[T any](state json.RawMessage) (view T, err error) {
	if len(state) == 0 {
		return view, nil
	}
	dec := json.NewDecoder(bytes.NewReader(state))
	dec.UseNumber()
	if err := dec.Decode(&view); err != nil {
		return view, fmt.Errorf("the session's state does not fit %T: %w", view, err)
	}
	return view, nil
}

// Change lets a function edit a state as a T, and returns a merge patch of only
// what it changed, or nil if it changed nothing. Parallel calls that change
// different keys therefore lose nothing. A list is one value, and is replaced whole.
// It fails as [Read] does, or if T does not encode as a JSON object.
func Change[T any](state json.RawMessage, edit func(*T)) (json.RawMessage, error) {
	view, err := Read[T](state)
	if err != nil {
		return nil, err
	}
	before, err := encode(&view)
	if err != nil {
		return nil, err
	}
	edit(&view)
	after, err := encode(&view)
	if err != nil {
		return nil, err
	}
	return text.MakePatch(before, after), nil
}

// Amend is [Change] on top of a patch that is not applied yet, such as the one in a
// result that middleware is passing on. It returns one patch that does both.
func Amend[T any](state, patch json.RawMessage, edit func(*T)) (json.RawMessage, error) {
	patched := text.ApplyPatch(state, patch)
	more, err := Change(patched, edit)
	if more == nil {
		return patch, err
	}
	return text.MakePatch(state, text.ApplyPatch(patched, more)), nil
}

func encode[T any](view *T) (json.RawMessage, error) {
	encoded, err := json.Marshal(view)
	switch {
	case err != nil:
		return nil, fmt.Errorf("the session's state: %w", err)
	case string(encoded) == "null": // A nil map is an empty one.
		return json.RawMessage("{}"), nil
	case encoded[0] != '{':
		return nil, fmt.Errorf("a session's state is a JSON object, which %T is not; use a struct or a map", *view)
	}
	return encoded, nil
}
