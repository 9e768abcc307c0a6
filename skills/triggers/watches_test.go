package triggers

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/skills/triggers/internal/source"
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

func TestTheLastCheckSkipsOnlyWhatARunnerHasTested(t *testing.T) {
	ctx := keeltest.Context(t)
	b, err := bus.New(keeltest.Server(t).Connect(t))
	require.NoError(t, err)
	_, err = b.JetStream().CreateStream(ctx, jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.>"}})
	require.NoError(t, err)
	store := kv.New(b)
	require.NoError(t, store.ProvisionTriggers(ctx, 1))
	w := kv.Wait{Run: "r", CallID: "c", Subject: "shop.changed", Since: time.Now(), Void: &kv.Void{}}
	_, err = b.JetStream().Publish(ctx, w.Subject, []byte("{}"))
	require.NoError(t, err)
	src, err := source.Find(ctx, b, w.Subject)
	require.NoError(t, err)
	ahead := src.End
	ahead.Time = w.Since.Add(24 * time.Hour)
	_, err = store.UpdateTrigger(ctx, "wait_on:"+w.Subject, func(t *kv.Trigger) error {
		t.ID, t.Position = "wait_on:"+w.Subject, ahead
		return nil
	})
	require.NoError(t, err)

	spans, err := undelivered(ctx, store, w, src)
	require.NoError(t, err)
	assert.Equal(t, []span{{since: w.Since}}, spans, "no runner has had a watch that is not stored")

	require.NoError(t, store.SaveWait(ctx, w))
	spans, err = undelivered(ctx, store, w, src)
	require.NoError(t, err)
	require.Len(t, spans, 2)
	assert.WithinDuration(t, ahead.Time, spans[1].since, 0)
	_, found, err := CheckWatch(ctx, b, w)
	require.NoError(t, err)
	assert.True(t, found, "the runner passed that event before the watch was stored")
	_, found, err = firstMatch(ctx, src, []span{{w.Since, w.Since}, spans[1]}, w, nil)
	require.NoError(t, err)
	assert.False(t, found)
}

func TestAWorkersClockThatIsAheadHidesNoEvent(t *testing.T) {
	ctx := keeltest.Context(t)
	b, err := bus.New(keeltest.Server(t).Connect(t))
	require.NoError(t, err)
	_, err = b.JetStream().CreateStream(ctx, jetstream.StreamConfig{Name: "SHOP", Subjects: []string{"shop.>"}})
	require.NoError(t, err)
	require.NoError(t, kv.New(b).ProvisionTriggers(ctx, 1))
	w := kv.Wait{Run: "r", CallID: kv.WatchID("c", 0), Subject: "shop.changed", Since: time.Now().Add(time.Hour), Void: &kv.Void{CallID: "c"}}
	_, found, err := AddWait(ctx, b, w)
	require.NoError(t, err)
	require.False(t, found)
	_, err = b.JetStream().Publish(ctx, w.Subject, []byte("{}"))
	require.NoError(t, err)

	for index := range 2 { // The second is a correction's.
		w.CallID = kv.WatchID("c", index)
		_, found, err = CheckWatch(ctx, b, w)
		require.NoError(t, err)
		assert.True(t, found, index)
	}
	runner := &waiters{job: &job{store: kv.New(b)}, pattern: w.Subject}
	since, err := runner.start(ctx, kv.Trigger{})
	require.NoError(t, err)
	assert.True(t, since.Before(w.Since))
}

func BenchmarkAnEventAmong100000Watches(b *testing.B) {
	index := indexOf("data.id == args.id", manyOrders(100_000)...)
	for b.Loop() {
		index.matching(`{"id":7}`)
	}
}
