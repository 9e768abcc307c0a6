package bus_test

import (
	"errors"
	"fmt"
	"iter"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func provisioned(t *testing.T, server keeltest.NATS) *bus.Bus {
	b, err := bus.New(server.Connect(t))
	require.NoError(t, err)
	require.NoError(t, b.Store.Provision(keeltest.Context(t), server.Replicas))
	return b
}

func following(last bus.Record, run string, data events.Data) events.Event {
	return events.Event{
		Ref: events.Ref{Agent: "a", Session: "s 1", Run: run}, Time: time.Now().UTC(), Data: data,
		Sequence: events.Sequence{Number: last.Event.Sequence.Number + 1},
	}
}

// writer appends to one run.
type writer struct {
	t    *testing.T
	bus  *bus.Bus
	run  string
	last bus.Record
}

func (w *writer) append(all ...events.Data) {
	for _, data := range all {
		var err error
		w.last, err = w.bus.Runs.Append(w.t.Context(), following(w.last, w.run, data), w.last.Seq)
		require.NoError(w.t, err)
	}
}

func (w *writer) stream(after bus.Record, text string) {
	chunks := w.bus.Runs.Chunks(w.t.Context(), after.Event)
	chunks.Write(events.LLMChunk{Text: text})
	chunks.Close()
}

func summary(e events.Event) string {
	if chunk, ok := e.Data.(events.LLMChunk); ok {
		return chunk.Text
	}
	return string(e.Type())
}

func summaries(t *testing.T, run iter.Seq2[events.Event, error]) []string {
	var all []string
	for e, err := range run {
		require.NoError(t, err)
		all = append(all, summary(e))
	}
	return all
}

func TestRacingAppendsHaveOneWinner(t *testing.T) {
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		const rounds = 40
		contenders := []events.Data{events.StepStart{}, events.CancelRequested{}, events.ToolResult{Name: "a"}, events.ToolResult{Name: "b"}}
		var buses []*bus.Bus
		for range contenders {
			buses = append(buses, provisioned(t, server))
		}
		var last bus.Record
		for range rounds {
			var racers sync.WaitGroup
			winners := make(chan bus.Record, len(contenders))
			for i, data := range contenders {
				racers.Go(func() {
					if rec, err := buses[i].Runs.Append(t.Context(), following(last, "r", data), last.Seq); err == nil {
						winners <- rec
					} else {
						assert.ErrorIs(t, err, bus.ErrConflict)
					}
				})
			}
			racers.Wait()
			require.Len(t, winners, 1)
			last = <-winners
		}
		assert.Len(t, summaries(t, buses[0].Runs.Replay(t.Context(), "r")), rounds)
	})
}

func TestSubscribersSeeOnlyWhatIsStored(t *testing.T) {
	server := keeltest.Server(t)
	w := &writer{t: t, bus: provisioned(t, server), run: "r"}
	nc := server.Connect(t)
	sub, err := nc.SubscribeSync("keel.run.>")
	require.NoError(t, err)
	require.NoError(t, nc.Flush())

	w.append(events.RunStarted{})
	_, err = w.bus.Runs.Append(t.Context(), following(bus.Record{}, "r", events.CancelRequested{}), 0)
	require.ErrorIs(t, err, bus.ErrConflict)
	w.stream(w.last, "hi")
	w.append(events.ToolResult{Name: "a.b *"}, events.ToolResult{Name: ""})

	for _, want := range []string{"run.started", "llm.chunk", "tool.result.a=2Eb=20=2A", "tool.result._invalid"} {
		msg, err := sub.NextMsg(keeltest.Patience)
		require.NoError(t, err)
		assert.Equal(t, "keel.run.a.s=201.r."+want, msg.Subject)
	}
}

func TestLargeDataIsStoredApartAndPutBack(t *testing.T) {
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		w := &writer{t: t, bus: provisioned(t, server), run: "r"}
		result := events.ToolResult{Name: "big", Output: strings.Repeat("x", 9<<20)}
		w.append(result)

		stored, err := w.bus.Streams.Last(t.Context(), "KEEL_RUNS", "keel.log.r.a.*.tool.result.big")
		require.NoError(t, err)
		assert.Contains(t, string(stored.Data), `"dataref":"nats-object://KEEL_BLOBS/a/`)
		assert.Less(t, len(stored.Data), 1000)
		rec, err := provisioned(t, server).Runs.LastEvent(t.Context(), "r")
		require.NoError(t, err)
		assert.True(t, assert.ObjectsAreEqual(w.last, rec))
	})
}

func TestAGapInALogIsShown(t *testing.T) {
	w := &writer{t: t, bus: provisioned(t, keeltest.Server(t)), run: "r"}
	w.append(events.RunStarted{}, events.StepStart{}, events.StepEnd{})
	stream, err := w.bus.JetStream().Stream(t.Context(), "KEEL_RUNS")
	require.NoError(t, err)
	require.NoError(t, stream.DeleteMsg(t.Context(), 2))
	assert.Equal(t, []string{"run.started", "log.damaged", "step.end"}, summaries(t, w.bus.Runs.Replay(t.Context(), "r")))
}

func TestReadersJoinChunksAndDropVoidOnes(t *testing.T) {
	w := &writer{t: t, bus: provisioned(t, keeltest.Server(t)), run: "r"}
	w.append(events.RunStarted{}, events.StepStart{})
	first := w.last
	w.stream(first, "void")

	next, stop := iter.Pull2(w.bus.Runs.Follow(keeltest.Context(t), "r"))
	defer stop()
	expect := func(all ...string) {
		for _, want := range all {
			e, err, _ := next()
			require.NoError(t, err)
			require.Equal(t, want, summary(e))
		}
	}
	expect("run.started", "step.start", "void")
	w.append(events.LLMRetry{})
	w.stream(first, "from a thawed worker")
	w.stream(w.last, "kept")
	w.append(events.LLMResponse{}, events.RunEnded{})
	expect("llm.retry", "kept", "llm.response", "run.ended")
	_, _, more := next()
	assert.False(t, more)

	assert.Equal(t, []string{"run.started", "step.start", "llm.retry", "kept", "llm.response", "run.ended"},
		summaries(t, w.bus.Runs.Replay(t.Context(), "r")))
}

func TestSlowReadersMissNothing(t *testing.T) {
	const count = 1500 // More than a reader's subscription holds.
	w := &writer{t: t, bus: provisioned(t, keeltest.Server(t)), run: "r"}
	for name, read := range map[string]iter.Seq2[events.Event, error]{
		"follow": w.bus.Runs.Follow(keeltest.Context(t), "r"), "watch": w.bus.Runs.Watch(keeltest.Context(t)),
	} {
		var reading atomic.Bool
		written, numbers := make(chan struct{}), make(chan int, 3*count)
		go func() {
			for e, err := range read {
				if reading.Store(true); err != nil {
					return
				}
				<-written
				numbers <- e.Sequence.Number
			}
		}()
		keeltest.Eventually(t, "the reader", func() bool { w.append(events.StepEnd{}); return reading.Load() })
		for range count {
			w.append(events.StepEnd{})
		}
		close(written)
		for n := keeltest.Receive(t, "the first event", numbers); n < w.last.Event.Sequence.Number; n++ {
			require.Equal(t, n+1, keeltest.Receive(t, "the next event", numbers), name)
		}
	}
}

func TestChunksKeepTheirOrderAndKind(t *testing.T) {
	w := &writer{t: t, bus: provisioned(t, keeltest.Server(t)), run: "r"}
	w.append(events.RunStarted{}, events.StepStart{})
	chunks, want := w.bus.Runs.Chunks(t.Context(), w.last.Event), strings.Repeat("界", 200_000)
	chunks.Write(events.LLMChunk{Reasoning: "hm"})
	chunks.Write(events.LLMChunk{Text: want})
	for i := range 1000 {
		want += fmt.Sprint(i)
		chunks.Write(events.LLMChunk{Text: fmt.Sprint(i)})
	}
	chunks.Close()

	got := summaries(t, w.bus.Runs.Replay(t.Context(), "r"))[2:]
	assert.Empty(t, got[0], "reasoning has a chunk of its own")
	assert.True(t, want == strings.Join(got, ""))
	assert.Less(t, len(got), 1000, "deltas merge while a publish is in flight")
}

func TestUnknownRuns(t *testing.T) {
	w := &writer{t: t, bus: provisioned(t, keeltest.Server(t)), run: "r"}
	w.append(events.RunStarted{})
	for _, run := range []string{"nope", "", "*", ">", "a b", strings.Repeat("x", 5000)} {
		_, err := w.bus.Runs.Locate(t.Context(), run)
		assert.ErrorIs(t, err, bus.ErrUnknownRun)
	}
	for _, err := range w.bus.Runs.Follow(keeltest.Context(t), "nope") {
		assert.ErrorIs(t, err, bus.ErrUnknownRun)
	}
}

func TestStartsComeNewestFirst(t *testing.T) {
	b := provisioned(t, keeltest.Server(t))
	const runs = 400
	for i := range runs {
		w := &writer{t: t, bus: b, run: fmt.Sprint(i)}
		w.append(events.RunStarted{}, events.StepStart{}, events.StepEnd{}, events.RunEnded{})
	}
	due := runs
	for rec, err := range b.Runs.Starts(t.Context(), "a", "s 1", time.Time{}) {
		require.NoError(t, err)
		due--
		require.Equal(t, fmt.Sprint(due), rec.Event.Run)
	}
	assert.Zero(t, due)
	for _, err := range b.Runs.Starts(t.Context(), "other", "", time.Time{}) {
		assert.Fail(t, "the agent has no runs", err)
	}
}

func TestReadPrompt(t *testing.T) {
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
	b := provisioned(t, keeltest.Server(t))
	require.ErrorIs(t, b.Inbox.Await(t.Context(), 1), bus.ErrBehind)
	_, err := b.Inbox.Submit(t.Context(), "a", events.Prompt{Text: "hi", ID: "1"})
	require.NoError(t, err)
	require.NoError(t, b.Inbox.Await(t.Context(), 1))
	require.NoError(t, b.Inbox.Remove(t.Context(), 1))
	require.NoError(t, b.Inbox.Await(t.Context(), 1), "one that has been passed is not waited for")
}

func TestNoStreams(t *testing.T) {
	b, err := bus.New(keeltest.Server(t).Connect(t))
	require.NoError(t, err)
	_, submitErr := b.Inbox.Submit(t.Context(), "a", events.Prompt{Text: "hi", ID: "1"})
	_, readErr := b.Runs.Locate(t.Context(), "r")
	assert.True(t, errors.Is(submitErr, bus.ErrNoStreams) && errors.Is(readErr, bus.ErrNoStreams), "%v; %v", submitErr, readErr)
}
