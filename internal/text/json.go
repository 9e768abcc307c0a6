package text

import (
	"bytes"
	"encoding/json"
	"maps"
	"reflect"
	"slices"
	"strings"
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
	if err := json.Unmarshal(encoded, &value); err != nil {
		return encoded
	}
	canonical, _ := JSON(value) // It was JSON a moment ago.
	return canonical
}

// SameJSON reports whether two texts hold the same values. Unlike a comparison of [CanonicalJSON], it tells
// apart whole numbers that round to one float64, as long ids do.
func SameJSON(a, b []byte) bool {
	return bytes.Equal(CanonicalJSON(a), CanonicalJSON(b)) && sameIntegers(decodeExactly(a), decodeExactly(b))
}

// sameIntegers compares the whole numbers in two values of one shape, digit by digit.
func sameIntegers(a, b any) bool {
	switch a := a.(type) {
	case map[string]any:
		b, _ := b.(map[string]any)
		return maps.EqualFunc(a, b, sameIntegers)
	case []any:
		b, _ := b.([]any)
		return slices.EqualFunc(a, b, sameIntegers)
	case json.Number:
		b, _ := b.(json.Number)
		return a == b || strings.ContainsAny(string(a+b), ".eE")
	}
	return true
}

// MaxDepth bounds the nesting of JSON that goes inside an event. Decoders have a
// limit of their own, and an event past it could be stored and never read.
const MaxDepth = 64

// TooDeep reports whether JSON nests further than [MaxDepth].
func TooDeep(encoded []byte) bool {
	depth, inString := 0, false
	for i := 0; i < len(encoded) && depth <= MaxDepth; i++ {
		switch c := encoded[i]; {
		case c == '\\':
			i++
		case c == '"':
			inString = !inString
		case inString:
		case c == '{' || c == '[':
			depth++
		case c == '}' || c == ']':
			depth--
		}
	}
	return depth > MaxDepth
}

// ApplyPatch returns target with a JSON merge patch (RFC 7386) applied. An empty patch changes
// nothing, and an empty target is an empty object. Numbers keep their digits.
//
// Each object that it changes comes out with its keys sorted. Stored runs are verified
// against those bytes, so a library that keeps the order of keys cannot replace this.
func ApplyPatch(target, patch json.RawMessage) json.RawMessage {
	if len(patch) == 0 {
		return target
	}
	changes, ok := asObject(patch)
	if !ok {
		return patch
	}
	merged, _ := asObject(target)
	for key, change := range changes {
		if string(change) == "null" {
			delete(merged, key)
		} else {
			merged[key] = ApplyPatch(merged[key], change)
		}
	}
	return merged.encode()
}

// MakePatch returns the smallest merge patch that turns before into after, or nil if they are
// equal. A patch cannot hold null as a value, so a member that becomes null is removed.
func MakePatch(before, after json.RawMessage) json.RawMessage {
	old, wasObject := asObject(before)
	now, isObject := asObject(after)
	if !wasObject || !isObject {
		if reflect.DeepEqual(decodeExactly(before), decodeExactly(after)) {
			return nil
		}
		return after
	}
	patch := object{}
	for key := range old {
		if _, kept := now[key]; !kept {
			patch[key] = json.RawMessage("null")
		}
	}
	for key, value := range now {
		if change := MakePatch(old[key], value); change != nil {
			patch[key] = change
		}
	}
	if len(patch) == 0 {
		return nil
	}
	return patch.encode()
}

type object map[string]json.RawMessage

// asObject returns an empty object, and false, for any other JSON.
func asObject(value json.RawMessage) (members object, ok bool) {
	err := json.Unmarshal(value, &members)
	if err != nil || members == nil {
		return object{}, false
	}
	return members, true
}

func (o object) encode() json.RawMessage {
	encoded, _ := json.Marshal(o) // Every value was just parsed.
	return encoded
}

// decodeExactly keeps numbers as text, so that two which round to one float64 still differ.
func decodeExactly(encoded json.RawMessage) (value any) {
	dec := json.NewDecoder(bytes.NewReader(encoded))
	dec.UseNumber()
	_ = dec.Decode(&value) // What is absent is null.
	return value
}
