package llm

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
)

// Object is a JSON object whose values stay as they were written, so that
// unknown fields and long numbers survive.
type Object map[string]json.RawMessage

// AsObject decodes a JSON object. It reports false for any other value, null included.
func AsObject(value json.RawMessage) (Object, bool) {
	var o Object
	err := json.Unmarshal(value, &o)
	return o, err == nil && o != nil
}

// String returns the string at key, or "".
func (o Object) String(key string) string {
	var s string
	_ = json.Unmarshal(o[key], &s)
	return s
}

// Append adds to the string at key.
func (o Object) Append(key, s string) { o[key] = JSON(o.String(key) + s) }

// Fields returns o as the SDKs take a free-form object.
func (o Object) Fields() map[string]any {
	fields := make(map[string]any, len(o))
	for key, value := range o {
		fields[key] = value
	}
	return fields
}

// JSON encodes a value that is made of plain data and of JSON known to be valid.
// It panics on any other.
func JSON[T any](value T) json.RawMessage {
	data, err := json.Marshal(value)
	if err != nil {
		panic(fmt.Sprintf("llm: encode %T: %v", value, err))
	}
	return data
}

// member is a key of an object and its value. A list of them keeps the order,
// which matters: a model writes properties in the order that its schema has them.
type member struct {
	key   string
	value json.RawMessage
}

// members returns those of an object, and none for any other value.
func members(object json.RawMessage) []member {
	tokens := json.NewDecoder(bytes.NewReader(object))
	open, _ := tokens.Token()
	if open != json.Delim('{') {
		return nil
	}
	var list []member
	for tokens.More() {
		var m member
		key, _ := tokens.Token()
		m.key, _ = key.(string)
		if err := tokens.Decode(&m.value); err != nil {
			return nil
		}
		list = append(list, m)
	}
	return list
}

// elements returns those of an array, and any other value as the only one.
func elements(value json.RawMessage) []json.RawMessage {
	var list []json.RawMessage
	if err := json.Unmarshal(value, &list); err != nil {
		return []json.RawMessage{value}
	}
	return list
}

// object is the inverse of members.
func object(members []member) json.RawMessage {
	pairs := make([][]byte, len(members))
	for i, m := range members {
		pairs[i] = slices.Concat(JSON(m.key), []byte(":"), m.value)
	}
	return slices.Concat([]byte("{"), bytes.Join(pairs, []byte(",")), []byte("}"))
}

// array is the inverse of elements. Unlike [JSON], it leaves them as they were written.
func array(elements []json.RawMessage) json.RawMessage {
	list := json.RawMessage("[")
	for i, element := range elements {
		if i > 0 {
			list = append(list, ',')
		}
		list = append(list, element...)
	}
	return append(list, ']')
}

// Merge applies a JSON merge patch: objects combine, null removes, and anything
// else replaces. Only a list of tools is appended to, so that the agent keeps its own.
func Merge(target json.RawMessage, patch Object) json.RawMessage {
	if len(patch) == 0 {
		return target
	}
	merged, ok := AsObject(target)
	if !ok {
		merged = Object{}
	}
	for key, value := range patch {
		nested, isObject := AsObject(value)
		switch {
		case string(value) == "null":
			delete(merged, key)
		case key == "tools" && merged[key] != nil:
			merged[key] = JSON(append(elements(merged[key]), elements(value)...))
		case isObject && (len(nested) > 0 || bytes.HasPrefix(merged[key], []byte("{"))):
			merged[key] = Merge(merged[key], nested)
		default:
			merged[key] = value
		}
	}
	return JSON(merged)
}

// Text is a string that some servers send in another form: a list of parts
// gives their text, and a number or an object gives its JSON.
type Text string

// UnmarshalJSON implements [json.Unmarshaler].
func (t *Text) UnmarshalJSON(data []byte) error {
	if err := json.Unmarshal(data, (*string)(t)); err == nil {
		return nil
	}
	var parts []struct{ Type, Text, Refusal string }
	err := json.Unmarshal(data, &parts)
	if err != nil || len(parts) > 0 && parts[0].Type == "" {
		*t = Text(data)
		return nil
	}
	var joined strings.Builder
	for _, part := range parts {
		joined.WriteString(part.Text + part.Refusal)
	}
	*t = Text(joined.String())
	return nil
}

// Blank reports whether s is only white space, which some services refuse.
func Blank(s string) bool { return strings.TrimSpace(s) == "" }

// paragraphs joins the texts that are not blank, with empty lines between.
func paragraphs(texts ...string) string {
	return strings.Join(slices.DeleteFunc(texts, Blank), "\n\n")
}
