// Package mergepatch applies and makes JSON merge patches (RFC 7386). Numbers keep their digits.
package mergepatch

import (
	"bytes"
	"encoding/json"
	"reflect"
)

type object = map[string]json.RawMessage

func asObject(value json.RawMessage) (members object, ok bool) {
	if json.Unmarshal(value, &members) != nil || members == nil {
		return object{}, false
	}
	return members, true
}

func encode(members object) json.RawMessage {
	encoded, _ := json.Marshal(members) // Every value was just parsed.
	return encoded
}

// Apply returns target with a patch applied. An empty patch changes nothing.
func Apply(target, patch json.RawMessage) json.RawMessage {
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
			merged[key] = Apply(merged[key], change)
		}
	}
	return encode(merged)
}

// Diff returns the least patch that turns before into after, or nil if they are
// equal. A patch cannot hold null as a value, so a member that becomes null is removed.
func Diff(before, after json.RawMessage) json.RawMessage {
	old, wasObject := asObject(before)
	now, isObject := asObject(after)
	if !wasObject || !isObject {
		if reflect.DeepEqual(decode(before), decode(after)) {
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
		if change := Diff(old[key], value); change != nil {
			patch[key] = change
		}
	}
	if len(patch) == 0 {
		return nil
	}
	return encode(patch)
}

func decode(encoded json.RawMessage) (value any) {
	dec := json.NewDecoder(bytes.NewReader(encoded))
	dec.UseNumber()
	_ = dec.Decode(&value) // What is absent is null.
	return value
}
