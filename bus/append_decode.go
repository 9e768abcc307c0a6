package bus

import (
	"reflect"
	"time"
	"unicode/utf8"

	"github.com/keel-agents/keel/events"
)

// asRead returns data as a reader of its encoding gets it. That can differ: JSON replaces invalid
// UTF-8, drops empty lists and respaces raw values. Most events have none of those, and are not decoded.
func asRead(data events.Data, encoded events.Raw) (events.Data, error) {
	switch data.(type) {
	case events.StepStart, events.LLMResponse, events.ToolStart, events.ToolResult, events.StepEnd, events.RunEnded:
		if isPlain(reflect.ValueOf(data)) {
			return data, nil
		}
	}
	return encoded.Decode()
}

// isPlain reports whether a value holds only numbers and valid text. It then also shares
// no list or map with its maker, who might change that later.
func isPlain(v reflect.Value) bool {
	switch v.Kind() {
	case reflect.Bool, reflect.Int, reflect.Int64, reflect.Uint64, reflect.Float64:
		return true
	case reflect.String:
		return utf8.ValidString(v.String())
	case reflect.Struct:
		if v.Type() == reflect.TypeFor[time.Time]() {
			return v.IsZero()
		}
		for i := range v.NumField() { //nolint:modernize // Fields also describes each, which is slow.
			if !isPlain(v.Field(i)) {
				return false
			}
		}
		return true
	default:
		return v.IsZero()
	}
}
