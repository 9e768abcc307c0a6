//go:build linux

package chaos

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// readFlushed takes the place of Watch, which may give an event that a power cut then takes back. A read never does.
func (u *users) readFlushed(ctx context.Context) {
	var stream jetstream.Stream
	u.retry(ctx, func(ctx context.Context) (err error) {
		stream, err = u.js.Stream(ctx, "KEEL_RUNS")
		return err
	})
	var read atomic.Uint64
	u.auditor.flushed = func(seq uint64) bool { return seq <= read.Load() } // So nothing is trimmed before it is read.
	u.working.Go(func() {
		for seq := uint64(1); ctx.Err() == nil; {
			try, cancel := context.WithTimeout(ctx, time.Second)
			msg, err := stream.GetMsg(try, seq)
			cancel()
			if err != nil {
				_ = bus.Pause(ctx, 20*time.Millisecond)
				continue
			}
			var e events.Event
			if err := e.UnmarshalJSON(msg.Data); err != nil {
				u.find(malformed, "at %d: %v", seq, err)
				return
			}
			if msg.Header.Get("Nats-Batch-Id") != "" {
				u.batched.Add(1)
			}
			u.react(ctx, e)
			read.Store(seq)
			seq++
		}
	})
}

func (d *disk) startEmbedded() (*process, *users) {
	runtime, u := d.trial.startEmbeddedBy(d.runtime)
	u.follow = u.readFlushed
	return runtime, u
}

func TestEmbeddedServerUnderPowerCuts(t *testing.T) {
	t.Parallel()
	needInterception(t)
	s := newStorm(t, 2*time.Second)
	d := newTrial(t, runtimeBinary, s.plan, callLatency).seal().newDisk()
	runtime, u := d.startEmbedded()
	s.next = func() []fault {
		time.Sleep(pick(s.rng, 0, time.Second, faultLasts))
		// What a kill has left unflushed, a later cut takes.
		return []fault{pick(s.rng,
			fault{kind: "kill -9", target: runtime.name, strike: kill(runtime, 0), silences: true},
			fault{kind: "power cut", target: runtime.name, strike: func() { d.cutPower(runtime); runtime.start() }, silences: true},
			fault{kind: "power cut", target: runtime.name, strike: func() { d.cutPower(runtime); runtime.start() }},
		)}
	}
	o := u.runStorm(s)
	t.Log("\n", o, u.batched.Load(), " events shared a flush")
	o.mustBeClean()
	assert.Positive(t, u.batched.Load(), "events that shared a flush")
}

// notRecovered leaves out a missing config: that stream's creation was cut short, and is made again.
var notRecovered = regexp.MustCompile(`.*(Missing \w+ checksum|checksums do not match|Error re).*`)

// flushes is a number for each part of [cutAtFlush].
type flushes struct{ start, plan, sealing int }

// cutAtFlush cuts the power at a flush of a new store's first start, then at one of the mixed plan, and
// then at one of the sealing of all that. With a negative number there is no cut. It returns how many each took.
func cutAtFlush(t *testing.T, at flushes) (took flushes) {
	p := mixedPlan()
	tr := newTrial(t, runtimeBinary, p, 0)
	d := tr.newDisk()
	first := d.runtime("--listen", tr.address(), "--roles", "agents,tools")
	d.crashAfter(at.start)
	require.NoError(t, first.spawn())
	keeltest.Eventually(t, "the start or its end", func() bool { return len(d.crashed) > 0 || first.isReady() })
	d.cutPower(first)
	if len(d.crashed) > 0 {
		<-d.crashed
	}
	took.start = d.flushCount()

	runtime, u := d.startEmbedded()
	took.plan = d.cutDuring(runtime, at.plan, func() { u.play(p, 0, func() {}) })
	took.sealing = d.cutDuring(runtime, at.sealing, func() { tr.seal(); u.awaitAllTrimmed() })
	runs := u.judge(p)
	u.judgeLists(runs)
	u.judgeUsage(runs, true)
	tr.mustBeClean()
	assert.Empty(t, notRecovered.FindAllString(string(runtime.log()), -1), "streams and consumers that the server did not recover")
	assert.Positive(t, u.batched.Load(), "events that shared a flush")
	return took
}

// cutDuring cuts the power at one of the flushes of some work, and again after it, and returns how many there were.
func (d *disk) cutDuring(runtime *process, flush int, work func()) (flushes int) {
	before, over := d.flushCount(), make(chan struct{})
	d.crashAfter(flush)
	var cutting sync.WaitGroup
	cutting.Go(func() {
		select {
		case <-d.crashed:
			d.cutPower(runtime)
			runtime.start()
		case <-over:
		}
	})
	work()
	flushes = d.flushCount() - before
	close(over)
	cutting.Wait()
	d.cutPower(runtime)
	if len(d.crashed) > 0 {
		<-d.crashed
	}
	runtime.start()
	return flushes
}

// It is the crash test of the embedded server, and so of shared flushes.
func TestAPowerCutAtEveryFlush(t *testing.T) {
	t.Parallel()
	needInterception(t)
	var took flushes
	require.True(t, t.Run("no cut", func(t *testing.T) { took = cutAtFlush(t, flushes{-1, -1, -1}) }))
	t.Logf("flushes: %+v", took)

	// A case has several cuts and starts, so by default there are fewer than in the other crash test.
	step := int(max(chosenStride()*chosenStride()/2, 1))
	var cases sync.WaitGroup
	slots := make(chan struct{}, crashesAtOnce/2)
	for i := int(*seed % uint64(step)); i < max(took.start, took.plan, took.sealing); i += step {
		slots <- struct{}{}
		cases.Go(func() {
			defer func() { <-slots }()
			t.Run(fmt.Sprint(i), func(t *testing.T) { cutAtFlush(t, flushes{i % took.start, i % took.plan, i % took.sealing}) })
		})
	}
	cases.Wait()
}

// usersWrite changes a store whose stream "old" has one block, with no room for another of publishBlock's messages.
type usersWrite func(ctx context.Context, js jetstream.JetStream, old jetstream.Stream) error

func publishBlock(ctx context.Context, js jetstream.JetStream) error {
	_, err := js.Publish(ctx, "old", make([]byte, 5<<20))
	return err
}

func createStream(ctx context.Context, js jetstream.JetStream, name string) error {
	_, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: name})
	return err
}

// acknowledgedWrites each change a folder that the server does not flush.
var acknowledgedWrites = map[string]usersWrite{
	"a new stream": func(ctx context.Context, js jetstream.JetStream, _ jetstream.Stream) error {
		return createStream(ctx, js, "new")
	},
	"a new block": func(ctx context.Context, js jetstream.JetStream, _ jetstream.Stream) error {
		return publishBlock(ctx, js)
	},
	"a new consumer": func(ctx context.Context, _ jetstream.JetStream, old jetstream.Stream) error {
		_, err := old.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: "new"})
		return err
	},
	"a write after a purge": func(ctx context.Context, js jetstream.JetStream, old jetstream.Stream) error {
		return errors.Join(old.Purge(ctx), publishBlock(ctx, js), publishBlock(ctx, js))
	},
	"a deleted message": func(ctx context.Context, _ jetstream.JetStream, old jetstream.Stream) error {
		return old.DeleteMsg(ctx, 1)
	},
	"a stream made again": func(ctx context.Context, js jetstream.JetStream, _ jetstream.Stream) error {
		return errors.Join(js.DeleteStream(ctx, "old"), createStream(ctx, js, "old"), publishBlock(ctx, js), publishBlock(ctx, js))
	},
}

// cutAfterWrite describes a store just after a write is acknowledged, and after a power cut then.
func cutAfterWrite(t *testing.T, binary string, write usersWrite) (before, after map[string]string) {
	needInterception(t)
	tr := newTrial(t, binary, nil, 0)
	d, listen := tr.newDisk(), tr.address()
	runtime := d.runtime("--listen", listen, "--roles", "tools")
	runtime.start()
	js, ctx := tr.connectUsers(keeltest.NATS{URL: listen, Replicas: 1}).js, keeltest.Context(t)
	require.NoError(t, errors.Join(createStream(ctx, js, "old"), publishBlock(ctx, js)))
	old, err := js.Stream(ctx, "old")
	require.NoError(t, err)
	marks := d.readMarks()

	require.NoError(t, write(ctx, js, old))
	before = usersStreams(t, listen)
	d.cutPower(runtime)
	require.NoError(t, d.loseUnflushed())
	assert.Equal(t, marks, d.readMarks())
	runtime.start()
	tr.mustBeClean()
	return before, usersStreams(t, listen)
}

func TestAPowerCutLosesNothingThatWasAcknowledged(t *testing.T) {
	for name, write := range acknowledgedWrites {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			before, after := cutAfterWrite(t, runtimeBinary, write)
			assert.Equal(t, before, after)
		})
	}
}

// readMarks returns the small files beside the server's folder.
func (d *disk) readMarks() map[string]string {
	marks := map[string]string{}
	for _, name := range []string{"keel-format", ".gitignore", "token"} {
		mark, err := os.ReadFile(filepath.Join(d.root, "var", "keel", name))
		assert.NoError(d.trial.t, err)
		marks[name] = string(mark)
	}
	return marks
}

// usersStreams describes each stream that is not Keel's.
func usersStreams(t *testing.T, address string) map[string]string {
	nc := keeltest.NATS{URL: address}.Connect(t)
	defer nc.Close()
	js, err := jetstream.New(nc)
	require.NoError(t, err)
	streams, list := map[string]string{}, js.ListStreams(keeltest.Context(t))
	for info := range list.Info() {
		if state := info.State; !strings.Contains(info.Config.Name, "KEEL") {
			streams[info.Config.Name] = fmt.Sprintf("%d messages up to %d, %d consumers", state.Msgs, state.LastSeq, state.Consumers)
		}
	}
	require.NoError(t, list.Err())
	return streams
}
