package tools

import (
	"bytes"
	"encoding/json"
	"math"
	"reflect"
	"regexp"
	"strings"
)

// longDigits matches any JSON with a whole number that a float64 may round.
var longDigits = regexp.MustCompile(`\d{16}`)

// decodeArguments is [json.Unmarshal], except that an any keeps as a [json.Number] a whole number that a
// float64 would round. Otherwise a tool could act on another id than the one that was approved.
func decodeArguments[In any](arguments json.RawMessage, in *In) error {
	if !longDigits.Match(arguments) {
		return json.Unmarshal(arguments, in)
	}
	decoder := json.NewDecoder(bytes.NewReader(arguments))
	decoder.UseNumber()
	if err := decoder.Decode(in); err != nil {
		return err
	}
	restoreFloats(reflect.ValueOf(in))
	return nil
}

// restoreFloats makes a float64 of each [json.Number] in an any, where that loses no digit of a whole number.
func restoreFloats(v reflect.Value) {
	if v.CanAddr() && v.Addr().Type().Implements(reflect.TypeFor[json.Unmarshaler]()) {
		return // It has decoded itself, and its pointers may form a cycle.
	}
	switch v.Kind() {
	case reflect.Pointer:
		restoreFloats(v.Elem())
	case reflect.Struct:
		for _, field := range v.Fields() {
			restoreFloats(field)
		}
	case reflect.Slice, reflect.Array:
		for i := range v.Len() {
			restoreFloats(v.Index(i))
		}
	case reflect.Map:
		for key, value := range v.Seq2() {
			settable := reflect.New(value.Type()).Elem()
			settable.Set(value)
			restoreFloats(settable)
			v.SetMapIndex(key, settable)
		}
	case reflect.Interface:
		if v.IsNil() {
			return
		}
		if number, ok := reflect.TypeAssert[json.Number](v.Elem()); ok {
			v.Set(reflect.ValueOf(floatUnlessRounded(number)))
		} else {
			restoreFloats(v.Elem())
		}
	default:
	}
}

func floatUnlessRounded(number json.Number) any {
	f, err := number.Float64()
	isWhole := !strings.ContainsAny(string(number), ".eE")
	const maxExact = 1 << 53
	if err != nil || isWhole && math.Abs(f) >= maxExact {
		return number
	}
	return f
}
