package bus

import (
	"reflect"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
)

// Each field is set in turn, so one that is added to an event is covered too.
func FuzzDataIsAsItsReaderGetsIt(f *testing.F) {
	f.Add("plain", int64(1), 0.1)
	f.Add("<é\u2028\x00\"\\\ufffd", int64(-1<<63), 1e-320)
	f.Add("cut \xe7\x95", int64(1<<53+1), 1e21)
	f.Fuzz(func(t *testing.T, text string, whole int64, fraction float64) {
		samples := []any{text, whole, fraction, true, time.Unix(whole%1e9, 0).In(time.FixedZone("far", 3600))}
		for _, zero := range []events.Data{
			events.StepStart{}, events.LLMResponse{}, events.ToolStart{}, events.ToolResult{}, events.StepEnd{}, events.RunEnded{},
		} {
			value := reflect.New(reflect.TypeOf(zero)).Elem()
			varyFields(t, value, samples, func() {
				data := value.Interface().(events.Data)
				encoded, err := events.Encode(data)
				if err != nil {
					return
				}
				want, err := encoded.Decode()
				require.NoError(t, err)
				got, err := asRead(data, encoded)
				require.NoError(t, err)
				require.Equal(t, want, got)
			})
		}
	})
}

// varyFields gives one field at a time each sample that fits it, or an empty list or map, and calls check.
func varyFields(t *testing.T, v reflect.Value, samples []any, check func()) {
	require.True(t, v.CanSet(), "JSON drops an unexported field, of type %s", v.Type())
	defer v.SetZero()
	switch {
	case v.Kind() == reflect.Struct && v.Type() != reflect.TypeFor[time.Time]():
		for _, field := range v.Fields() {
			varyFields(t, field, samples, check)
		}
	case v.Kind() == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		varyFields(t, v.Elem(), samples, check)
	case v.Kind() == reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 0, 0))
		check()
	case v.Kind() == reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
		check()
	default:
		for _, sample := range samples {
			if value := reflect.ValueOf(sample); value.CanConvert(v.Type()) {
				v.Set(value.Convert(v.Type()))
				check()
			}
		}
	}
}
