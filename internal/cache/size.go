package cache

import (
	"reflect"
	"time"
)

var timeType = reflect.TypeFor[time.Time]()

// SizeOf estimates the bytes that a value keeps in memory. It must be plain data with
// no cycle, which nothing changes meanwhile. What it refers to twice counts twice.
func SizeOf[T any](value *T) int { return referredTo(reflect.ValueOf(value)) }

func sizeOf(v reflect.Value) int { return int(v.Type().Size()) + referredTo(v) }

// referredTo counts what lies outside the value itself.
func referredTo(v reflect.Value) (bytes int) {
	switch v.Kind() {
	case reflect.String:
		return v.Len()
	case reflect.Pointer, reflect.Interface:
		if !v.IsNil() {
			return sizeOf(v.Elem())
		}
	case reflect.Slice:
		if v.Type().Elem().Kind() == reflect.Uint8 {
			return v.Cap()
		}
		for i := range v.Len() {
			bytes += sizeOf(v.Index(i))
		}
	case reflect.Map:
		for key, value := range v.Seq2() {
			bytes += sizeOf(key) + sizeOf(value)
		}
	case reflect.Struct:
		if v.Type() == timeType {
			return 0 // Its location is shared.
		}
		for i := range v.NumField() { //nolint:modernize // Fields also describes each, which is slow.
			bytes += referredTo(v.Field(i))
		}
	default:
	}
	return bytes
}
