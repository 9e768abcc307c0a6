package triggers

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/kv"
)

func indexOf(filter string, arguments ...string) *watchIndex {
	index := &watchIndex{}
	for _, args := range arguments {
		index.add(args, kv.Wait{Subject: "shop.*", Filter: filter, Void: &kv.Void{Variables: map[string]json.RawMessage{"args": json.RawMessage(args)}}})
	}
	return index
}

func (x *watchIndex) matching(body string) (tested int, keys []string) {
	e := readEvent("SHOP", bus.Msg{Subject: "shop.changed", Data: []byte(body)})
	for w := range x.candidates(e) {
		tested++
		if _, matches := matchWatch(w.Wait, w.group.filter, e); matches {
			keys = append(keys, w.key)
		}
	}
	slices.Sort(keys)
	return tested, keys
}

func TestTheIndexOfWatchesMissesNoMatch(t *testing.T) {
	values := []string{`{"id":7}`, `{"id":7.0}`, `{"id":"7"}`, `{"id":0}`, `{"id":-0.0}`, `{"id":null}`, `{"id":[7]}`, `{"id":9007199254740993}`, `{"id":true}`, `{}`}
	for _, filter := range []string{
		"", "data.id == args.id", "has(data.id) && (args.id == data.id && subject != '')", "string(data.id) == string(args.id)",
		"data.id == args.id || data.id == 0", "data.id != args.id", "!(data.id == args.id)", "data.id == 7", "data.?id.orValue(7) == args.id",
	} {
		index := indexOf(filter, values...)
		for _, body := range values {
			var want []string
			for key, w := range index.byKey {
				if _, matches := matchWatch(w.Wait, w.group.filter, readEvent("SHOP", bus.Msg{Subject: "shop.changed", Data: []byte(body)})); matches {
					want = append(want, key)
				}
			}
			_, got := index.matching(body)
			assert.ElementsMatch(t, want, got, "%s over %s", filter, body)
		}
	}
}

func manyOrders(n int) (arguments []string) {
	for i := range n {
		arguments = append(arguments, fmt.Sprintf(`{"id":%d}`, i))
	}
	return arguments
}

func TestAnEventIsTestedOnlyAgainstTheWatchesForItsID(t *testing.T) {
	index := indexOf("data.kind == 'order' && data.id == args.id", manyOrders(1000)...)
	tested, keys := index.matching(`{"kind":"order","id":7}`)
	assert.Equal(t, 1, tested)
	assert.Equal(t, []string{`{"id":7}`}, keys)

	index.remove(keys[0])
	tested, _ = index.matching(`{"kind":"order","id":7}`)
	assert.Zero(t, tested)
}

func BenchmarkAnEventAmong100000Watches(b *testing.B) {
	index := indexOf("data.id == args.id", manyOrders(100_000)...)
	for b.Loop() {
		index.matching(`{"id":7}`)
	}
}
