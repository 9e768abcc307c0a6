package bus_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestFindingEachRunOfABacklogReadsItOnce(t *testing.T) {
	t.Parallel()
	const backlog = 300
	server, ctx := keeltest.Server(t), keeltest.Context(t)
	sender := provisioned(t, server)
	var runs []string
	for i := range backlog {
		ref, err := sender.Inbox.Submit(ctx, "a", events.Prompt{ID: fmt.Sprint(i), Session: "s", Text: "hi"})
		require.NoError(t, err)
		runs = append(runs, ref.Run)
	}
	for range 2 {
		slices.Reverse(runs)
		nc := server.Connect(t)
		b, err := bus.New(nc)
		require.NoError(t, err)
		for _, run := range runs {
			q, err := b.Inbox.Find(ctx, "a", run)
			require.NoError(t, err)
			require.Equal(t, run, q.Ref.Run)
			_, err = b.Inbox.Find(ctx, "a", run+"-unknown")
			require.ErrorIs(t, err, bus.ErrNotFound)
		}
		assert.Less(t, nc.Stats().OutMsgs, uint64(4*backlog))
	}
}

func TestOneEventStartsARunForEachAgentAndOwner(t *testing.T) {
	t.Parallel()
	b, ctx := provisioned(t, keeltest.Server(t)), keeltest.Context(t)
	// Each agent and its tenant spell the same when they are joined.
	for agent, tenant := range map[string]string{"desk": "24", "desk2": "4"} {
		p := events.Prompt{ID: "1", Text: "hi"}
		p.Caller, p.Trigger = events.Caller{Tenant: tenant}, &events.Cause{EventID: "1", Depth: 1}
		ref, err := b.Inbox.SubmitTriggered(ctx, agent, p)
		require.NoError(t, err)
		_, err = b.Inbox.Find(ctx, agent, ref.Run)
		assert.NoError(t, err, agent)
	}
}

func TestAQueuedRunIsFoundWhereItIsNow(t *testing.T) {
	t.Parallel()
	b, ctx := provisioned(t, keeltest.Server(t)), keeltest.Context(t)
	run := events.RefOf("a", "s", "1").Run
	_, err := b.Inbox.Find(ctx, "", run)
	require.ErrorIs(t, err, bus.ErrNotFound)

	_, err = b.JetStream().Publish(ctx, "keel.prompt.a", []byte(`{"id":"1","session":"s","text":"hi"}`))
	require.NoError(t, err)
	q, err := b.Inbox.Find(ctx, "", run)
	require.NoError(t, err)
	_, err = b.Inbox.Find(ctx, "other", run)
	assert.ErrorIs(t, err, bus.ErrNotFound)

	require.NoError(t, b.Inbox.Route(ctx, q))
	q, err = b.Inbox.Find(ctx, "a", run)
	require.NoError(t, err)
	assert.False(t, q.NeedsRouting())

	require.NoError(t, b.Inbox.Remove(ctx, q.Seq))
	_, err = b.Inbox.Find(ctx, "a", run)
	assert.ErrorIs(t, err, bus.ErrNotFound)
}

func TestARunIsFoundInAnInboxTooLongForTheIndex(t *testing.T) {
	t.Parallel()
	b, ctx := provisioned(t, keeltest.Server(t)), keeltest.Context(t)
	b.LimitInboxIndex(1000)
	var runs []string
	for i := range 20 {
		ref, err := b.Inbox.Submit(ctx, "a", events.Prompt{ID: fmt.Sprint(i), Session: "s", Text: "hi"})
		require.NoError(t, err)
		runs = append(runs, ref.Run)
	}
	for _, run := range runs {
		q, err := b.Inbox.Find(ctx, "a", run)
		require.NoError(t, err)
		assert.Equal(t, run, q.Ref.Run)
	}
	_, err := b.Inbox.Find(ctx, "a", "unknown")
	assert.ErrorIs(t, err, bus.ErrNotFound)
}

func TestReadPrompt(t *testing.T) {
	t.Parallel()
	const trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
	read := func(subject, body string, header nats.Header) bus.Queued {
		return bus.ReadPrompt(bus.Msg{Subject: "keel.prompt." + subject, Data: []byte(body), Header: header, Seq: 1})
	}
	q := read("a.Zo=C3=AB", "hi", nats.Header{"Ce-Id": {"a%20b"}, "Traceparent": {trace}})
	assert.Equal(t, events.RefOf("a", "Zoë", "a b"), q.Ref)
	assert.Equal(t, trace, q.Prompt.TraceParent)
	assert.False(t, q.NeedsRouting())

	for _, subject := range []string{"a.Zoë", "a.Zo=c3=ab", "a"} {
		q := read(subject, `{"text":"hi","session":"Zoë"}`, nil)
		assert.Equal(t, []any{"Zoë", "", true}, []any{q.Ref.Session, q.Refused, q.NeedsRouting()}, subject)
	}
	assert.Contains(t, read("a.one", `{"text":"hi","session":"two"}`, nil).Refused, "name only one")
	assert.Contains(t, read("a.=FF", "hi", nil).Refused, "not UTF-8")
	assert.Contains(t, read("a."+strings.Repeat("s", 2000), "hi", nil).Refused, "limit is 1024")
}

func TestADeliveredPromptIsAwaitedAtTheLeader(t *testing.T) {
	t.Parallel()
	b := provisioned(t, keeltest.Server(t))
	require.ErrorIs(t, b.Inbox.Await(t.Context(), 1), bus.ErrBehind)
	_, err := b.Inbox.Submit(t.Context(), "a", events.Prompt{Text: "hi", ID: "1"})
	require.NoError(t, err)
	require.NoError(t, b.Inbox.Await(t.Context(), 1))
	require.NoError(t, b.Inbox.Remove(t.Context(), 1))
	require.NoError(t, b.Inbox.Await(t.Context(), 1), "one that has been passed is not waited for")
}

func TestASignatureFitsOnlyItsOwnPrompt(t *testing.T) {
	t.Parallel()
	b, ctx := provisioned(t, keeltest.Server(t)), keeltest.Context(t)
	p := events.Prompt{ID: "1", Session: "s", Text: "hi"}
	p.Trigger = &events.Cause{EventID: "e1", Reply: "keel.prompt.other", Depth: 1}
	_, err := b.Inbox.SubmitTriggered(ctx, "a", p)
	require.NoError(t, err)
	for name, c := range map[string]struct {
		edit    func(*bus.Msg)
		trusted bool
	}{
		"as it was":     {func(*bus.Msg) {}, true},
		"another agent": {func(m *bus.Msg) { m.Subject = "keel.prompt.b.s" }, false},
		"another text":  {func(m *bus.Msg) { m.Data = []byte("bye") }, false},
		"another reply": {func(m *bus.Msg) { m.Header.Set("Keel-Trigger", `{"reply":"shop.refund"}`) }, false},
		"unsigned":      {func(m *bus.Msg) { m.Header.Del("Keel-Signature") }, false},
		"older than the key": {func(m *bus.Msg) {
			m.Header.Del("Keel-Signature")
			m.Time = m.Time.Add(-time.Hour)
		}, true},
	} {
		msg, err := b.Streams.Last(ctx, "KEEL_PROMPTS", "keel.prompt.a.s")
		require.NoError(t, err)
		c.edit(&msg)
		q, err := b.Inbox.Authenticate(ctx, bus.ReadPrompt(msg))
		require.NoError(t, err)
		assert.Equal(t, c.trusted, q.Refused == "", name)
		assert.Equal(t, c.trusted, q.Prompt.Trigger != nil, name)
	}
}

func TestRoutingAheadMovesOneSessionInOrder(t *testing.T) {
	t.Parallel()
	b, ctx := provisioned(t, keeltest.Server(t)), keeltest.Context(t)
	publish := func(id, tenant string) bus.Queued {
		ack, err := b.JetStream().Publish(ctx, "keel.prompt.a", []byte(`{"id":"`+id+`","session":"s","text":"hi","caller":{"tenant":"`+tenant+`"}}`))
		require.NoError(t, err)
		q, err := b.Inbox.At(ctx, ack.Sequence)
		require.NoError(t, err)
		return q
	}
	routed := func(q bus.Queued) (ids []string) {
		for q, err := range b.Inbox.OfSession(ctx, q.Ref, 0) {
			require.NoError(t, err)
			ids = append(ids, q.Prompt.ID)
		}
		return ids
	}
	publish("1", "globex")
	other := publish("other", "acme")
	second := publish("2", "globex")
	publish("3", "globex")
	for range 2 {
		require.NoError(t, b.Inbox.RouteAhead(ctx, second))
	}
	assert.Equal(t, []string{"1", "2"}, routed(second))
	require.NoError(t, b.Inbox.RouteAhead(ctx, publish("4", "globex")))
	assert.Equal(t, []string{"1", "2", "3", "4"}, routed(second))
	assert.Empty(t, routed(other))
}
