package bus_test

import (
	"bytes"
	"context"
	"fmt"
	"iter"
	"net"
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

// flaky is a connection on which one read of a stream, once armed, finds no responders.
type flaky struct {
	net.Conn
	armed atomic.Bool
}

func (f *flaky) Dial(network, address string) (conn net.Conn, err error) {
	f.Conn, err = net.Dial(network, address)
	return f, err
}

func (f *flaky) Write(p []byte) (int, error) {
	if read := []byte("$JS.API.STREAM.MSG.GET"); bytes.Contains(p, read) && f.armed.Swap(false) {
		p = bytes.Replace(p, read, bytes.Repeat([]byte("x"), len(read)), 1)
	}
	return f.Conn.Write(p)
}

func TestAFollowerRecoversFromAnErrorWhileEventsKeepComing(t *testing.T) {
	t.Parallel()
	for name, follow := range map[string]func(context.Context, *bus.Bus) iter.Seq2[events.Event, error]{
		"one run":  func(ctx context.Context, b *bus.Bus) iter.Seq2[events.Event, error] { return b.Runs.Follow(ctx, "r") },
		"all runs": func(ctx context.Context, b *bus.Bus) iter.Seq2[events.Event, error] { return b.Runs.Watch(ctx) },
	} {
		t.Run(name, func(t *testing.T) {
			server, conn := keeltest.Server(t), &flaky{}
			w := &writer{t: t, bus: provisioned(t, server), run: "r"}
			nc, err := nats.Connect(server.URL, nats.SetCustomDialer(conn))
			require.NoError(t, err)
			defer nc.Close()
			b, err := bus.New(nc)
			require.NoError(t, err)

			ctx, stop := context.WithCancel(keeltest.Context(t))
			all := follow(ctx, b)
			w.append(events.RunStarted{}, events.StepStart{})
			var model sync.WaitGroup
			defer model.Wait()
			defer stop()
			model.Go(func() {
				chunks := w.bus.Runs.Chunks(ctx, w.last.Event)
				defer chunks.Close()
				for bus.Pause(ctx, 10*time.Millisecond) == nil {
					chunks.Write(events.LLMChunk{Text: "x"})
				}
			})

			conn.armed.Store(true)
			var got []string
			for e, err := range all {
				require.NoError(t, err)
				got = append(got, summary(e))
				if e.Type() == events.TypeLLMChunk {
					break
				}
			}
			assert.False(t, conn.armed.Load(), "a read has failed")
			assert.Equal(t, []string{"run.started", "step.start"}, got[:len(got)-1])
		})
	}
}

func TestStalledFollowersHoldLittleAndMissNothing(t *testing.T) {
	keeltest.Heavy(t)
	const followers, results = 20, 16 // Enough to pass the limit for one follower, and for all.
	w := &writer{t: t, bus: provisioned(t, keeltest.Server(t)), run: "r"}
	ctx, resume := keeltest.Context(t), make(chan struct{})
	w.append(events.RunStarted{})
	var stalled, done sync.WaitGroup
	for range followers {
		stalled.Add(1)
		done.Go(func() {
			seen := 0
			for e, err := range w.bus.Runs.Follow(ctx, "r") {
				seen++
				assert.NoError(t, err)
				assert.Equal(t, seen, e.Sequence.Number)
				if seen == 1 {
					stalled.Done()
					<-resume
				}
			}
			assert.Equal(t, results+2, seen)
		})
	}
	stalled.Wait()
	assert.Equal(t, 1, w.bus.Feeds(), "the server sends each event once")
	for range results {
		w.append(events.ToolResult{Name: "big", Output: strings.Repeat("x", 150<<10)})
		assert.LessOrEqual(t, w.bus.QueuedBytes(), int64(33<<20))
	}
	keeltest.Eventually(t, "the queues to be dropped", func() bool { return w.bus.QueuedBytes() == 0 })
	w.append(events.RunEnded{})
	close(resume)
	done.Wait()
	assert.Zero(t, w.bus.Feeds())
}

func TestReadersJoinChunksAndDropVoidOnes(t *testing.T) {
	t.Parallel()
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
	t.Parallel()
	const count = 1500 // More than a reader's subscription holds.
	w := &writer{t: t, bus: provisioned(t, keeltest.Server(t)), run: "r"}
	for name, read := range map[string]iter.Seq2[events.Event, error]{
		"follow": w.bus.Runs.Follow(keeltest.Context(t), "r"), "watch": w.bus.Runs.Watch(keeltest.Context(t)),
	} {
		var reading atomic.Bool
		written, numbers := make(chan struct{}), make(chan int, 3*count)
		go func() {
			for e, err := range read {
				reading.Store(true)
				if err != nil {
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
	t.Parallel()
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
