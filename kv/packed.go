package kv

import (
	"bytes"
	"fmt"

	"github.com/vmihailenco/msgpack/v5"
)

// Fields have the names that they have in events.
const fieldTag = "json"

func marshal[T any](value T) ([]byte, error) {
	var buf bytes.Buffer
	enc := msgpack.NewEncoder(&buf)
	enc.SetCustomStructTag(fieldTag)
	enc.SetSortMapKeys(true)
	enc.UseCompactInts(true)
	err := enc.Encode(value)
	return buf.Bytes(), err
}

// unmarshal turns damage into an error. The library alone makes a list as long as its
// header says, whatever follows, and panics on a null where a time belongs.
func unmarshal[T any](data []byte, into *T) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("msgpack: %v", p)
		}
	}()
	source := bytes.NewReader(data)
	dec := msgpack.NewDecoder(source)
	if err := dec.Skip(); err != nil {
		return err
	}
	source.Reset(data)
	dec.SetCustomStructTag(fieldTag)
	return dec.Decode(into)
}
