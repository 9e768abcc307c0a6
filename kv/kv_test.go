package kv_test

import (
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vmihailenco/msgpack/v5"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
)

var ref = events.Ref{Agent: "a", Session: "zoë@example.com"}

func open(t *testing.T, server keeltest.NATS) (*kv.Store, *bus.Bus) {
	b, err := bus.New(server.Connect(t))
	require.NoError(t, err)
	store := kv.New(b)
	require.NoError(t, b.Store.Provision(keeltest.Context(t), server.Replicas))
	require.NoError(t, store.Provision(keeltest.Context(t), server.Replicas))
	return store, b
}

func TestAHeadLosesNoUpdate(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		const writers, each = 3, 30
		var all sync.WaitGroup
		for range writers {
			store, _ := open(t, server)
			all.Go(func() {
				for done := 0; done < each; {
					head, err := store.Head(t.Context(), ref)
					assert.NoError(t, err)
					head.Turns++
					if err := store.SaveHead(t.Context(), ref, &head); err == nil {
						done++
					} else if !assert.ErrorIs(t, err, bus.ErrConflict) {
						return
					}
				}
			})
		}
		all.Wait()
		store, _ := open(t, server)
		head, err := store.Head(t.Context(), ref)
		require.NoError(t, err)
		assert.Equal(t, writers*each, head.Turns)
	})
}

func TestValuesComeBackWhole(t *testing.T) {
	t.Parallel()
	store, _ := open(t, keeltest.Server(t))
	for id, text := range map[string]string{"a": "short", "b": strings.Repeat("long ", 2<<20)} {
		messages := []events.Message{{
			Role: events.RoleAssistant, Text: text, ToolCalls: []events.ToolCall{events.NewToolCall("1", "t", `{"n":12345678901234567890}`)},
			Opaque: &events.Opaque{Origin: "o", Data: []byte(`{"signature":"abc"}`)},
		}}
		require.NoError(t, store.SaveTurn(t.Context(), ref, kv.Turn{ID: id, Messages: messages}))
		turn, err := store.Turn(t.Context(), ref, id)
		require.NoError(t, err)
		assert.True(t, assert.ObjectsAreEqual(messages, turn.Messages))
	}

	spec := events.AgentSpec{Name: "a", Models: []events.ModelSpec{{Vision: new(false), Temperature: new(0.0), RetryFor: -1}}}
	const hash = "0123456789abcdef"
	require.NoError(t, store.SaveSpec(t.Context(), hash, spec))
	require.NoError(t, store.SaveSpec(t.Context(), hash, spec))
	back, err := store.Spec(t.Context(), hash)
	require.NoError(t, err)
	assert.Equal(t, spec, back)
}

func TestValuesAreMsgpackWithAFormat(t *testing.T) {
	t.Parallel()
	store, b := open(t, keeltest.Server(t))
	require.NoError(t, store.SaveHead(t.Context(), ref, &kv.Head{Run: "r"}))
	bucket, err := b.JetStream().KeyValue(t.Context(), "KEEL_SESSIONS")
	require.NoError(t, err)
	const key = "a.zo=C3=AB=40example=2Ecom.head"
	entry, err := bucket.Get(t.Context(), key)
	require.NoError(t, err)
	var stored map[string]any
	require.NoError(t, msgpack.Unmarshal(entry.Value(), &stored))
	assert.EqualValues(t, 1, stored["format"])
	assert.Equal(t, "r", stored["value"].(map[string]any)["run"])

	stored["format"] = 2
	newer, err := msgpack.Marshal(stored)
	require.NoError(t, err)
	_, err = bucket.Put(t.Context(), key, newer)
	require.NoError(t, err)
	_, err = store.Head(t.Context(), ref)
	require.ErrorIs(t, err, bus.ErrNewerFormat)

	require.NoError(t, bucket.Delete(t.Context(), key))
	head, err := store.Head(t.Context(), ref)
	require.NoError(t, err)
	assert.NoError(t, store.SaveHead(t.Context(), ref, &head), "a session that an operator deleted starts afresh")
}

func TestTurnsUnderARateLimitAreApartAcrossProcesses(t *testing.T) {
	t.Parallel()
	server := keeltest.Server(t)
	var mu sync.Mutex
	var turns []time.Time
	var all sync.WaitGroup
	for range 3 {
		store, _ := open(t, server)
		for range 10 {
			all.Go(func() {
				turn, err := store.ReserveRate(t.Context(), "main", time.Hour)
				assert.NoError(t, err)
				mu.Lock()
				defer mu.Unlock()
				turns = append(turns, turn)
			})
		}
	}
	all.Wait()
	slices.SortFunc(turns, time.Time.Compare)
	for i := range turns[1:] {
		assert.Equal(t, time.Hour, turns[i+1].Sub(turns[i]))
	}
}

func TestNoCredentialIsReadThroughAnInbox(t *testing.T) {
	t.Parallel()
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		ctx := keeltest.Context(t)
		store, b := open(t, server)
		require.NoError(t, store.ProvisionMCP(ctx, server.Replicas))
		require.NoError(t, store.SaveMCPChange(ctx, kv.MCPChange{Name: "secret"}))
		require.NoError(t, store.SaveLogin(ctx, "secret", kv.Login{ID: "1"}, 0))
		nc := b.JetStream().Conn()
		inboxes, err := nc.SubscribeSync("_INBOX.>")
		require.NoError(t, err)

		changes, err := store.MCPChanges(ctx)
		require.NoError(t, err)
		assert.Contains(t, changes, "secret")
		assert.ErrorIs(t, store.SaveLogin(ctx, "secret", kv.Login{ID: "2"}, 0), bus.ErrConflict)
		login, _, err := store.Login(ctx, "secret")
		require.NoError(t, err)
		assert.Equal(t, "1", login.ID)
		key, err := b.Streams.Last(ctx, bus.KeyStream, ">")
		require.NoError(t, err)

		require.NoError(t, nc.Publish("_INBOX.end", nil))
		for {
			msg, err := inboxes.NextMsgWithContext(ctx)
			require.NoError(t, err)
			if msg.Subject == "_INBOX.end" {
				return
			}
			heard := string(msg.Data) + msg.Header.Get("Nats-Subject")
			assert.NotContains(t, heard, ".secret")
			assert.NotContains(t, heard, key.Subject)
		}
	})
}
