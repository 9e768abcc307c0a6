package kv

import (
	"encoding/json"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
)

// Damaged bytes never take much more memory than they fill, and what they decode to can be stored again.
func FuzzStoredValue(f *testing.F) {
	seed := func(packed []byte, err error) {
		require.NoError(f, err)
		f.Add(packed)
	}
	call := events.NewToolCall("c", "t", `{"n":1}`)
	seed(marshal(envelope{Format: valueFormat, Value: []byte{0x80}, Ref: "r"}))
	seed(marshal(Snapshot{Name: "s", Time: time.Unix(1, 0), Tip: Tip{Last: "t", Turns: 1}}))
	seed(marshal(Head{Run: "r", Active: true}))
	seed(marshal(Turn{
		ID: "t", Standing: events.Standing{State: json.RawMessage(`{}`), Sections: map[string]string{"a": "b"}, Files: []string{"f"}},
		Messages: []events.Message{{Text: "hi", ToolCalls: []events.ToolCall{call}, Attachments: []events.Attachment{{Data: []byte{1}}}}},
	}))
	f.Add([]byte("\x81\xa4time\xc0"))
	f.Add([]byte("\x81\xa8messages\xdd\x7f\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, data []byte) {
		before := allocated()
		storeAgain[envelope](t, data)
		storeAgain[Snapshot](t, data)
		storeAgain[Head](t, data)
		storeAgain[Turn](t, data)
		require.Less(t, allocated()-before, uint64(64<<20+10_000*len(data)))
	})
}

func allocated() uint64 {
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

func storeAgain[T any](t *testing.T, data []byte) {
	var value, again T
	if unmarshal(data, &value) != nil {
		return
	}
	packed, err := marshal(value)
	require.NoError(t, err)
	require.NoError(t, unmarshal(packed, &again))
	repacked, err := marshal(again)
	require.NoError(t, err)
	require.Equal(t, packed, repacked)
}
