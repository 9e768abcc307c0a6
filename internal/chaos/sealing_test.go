//go:build linux

package chaos

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
)

// sealingPlan has runs that are trimmed while they wait for a person and for a timer, a session
// that goes on once it is trimmed, and prompts that are sent again and again meanwhile.
func sealingPlan() plan {
	return plan{
		{name: "approved", agent: events.DefaultAgent, jobs: []*job{{name: "job-1", steps: [][]action{{refund}}, late: true}}},
		{name: "dozing", agent: events.DefaultAgent, jobs: []*job{{name: "job-2", steps: [][]action{{doze}}}}},
		{name: "idle", agent: events.DefaultAgent, jobs: []*job{{name: "job-3"}, {name: "job-4", late: true}}},
		{name: "repeated", agent: events.DefaultAgent, repeats: true, jobs: []*job{{name: "job-5", steps: [][]action{{pay}}}}},
		{agent: events.DefaultAgent, repeats: true, jobs: []*job{{name: "job-6", steps: [][]action{{pay}}}}},
	}
}

// sealingStep matches the first write of each step. The very first checkpoint is an empty one.
var sealingStep = regexp.MustCompile(`^(keel\.archive #1|keel\.directory\.page #1|keel\.directory\.checkpoint #2|\$JS\.API\.STREAM\.PURGE\.(KEEL_RUNS|KV_KEEL_SESSIONS) #1)$`)

func sealingScenario(stride uint64) scenario {
	return scenario{plan: sealingPlan, seals: true, stride: stride, always: sealingStep}
}

func TestACrashAtEveryStepOfSealing(t *testing.T) {
	t.Parallel()
	var steps, timers atomic.Int32
	// A case lasts several seconds, so by default there are fewer than in the other crash test.
	points, missed := sweep(t, runtimeBinary, sealingScenario(max(chosenStride()*chosenStride()/4, 1)), func(u *users, at crashPoint) bool {
		u.mustBeClean()
		resumed := u.auditor.resumed()
		assert.NotEmpty(u.t, resumed, "runs that went on after they were trimmed")
		timers.Add(int32(resumed[string(events.TypeToolResult)])) // Only a sleep ends so.
		if sealingStep.MatchString(at.write) {
			steps.Add(1)
		}
		return true
	})
	t.Logf("crashed at %d points; not reached: %q", points-len(missed), missed)
	assert.EqualValues(t, 2*5, steps.Load(), "crashes on each side of a step of sealing")
	assert.Positive(t, timers.Load(), "timers of runs that had been trimmed")
	for _, at := range missed { // Others may be, since the number of repeats and passes goes by the clock.
		_, write, _ := strings.Cut(at, " ")
		assert.NotRegexp(t, sealingStep, write)
	}
}

// oldRuns is enough that their records, and their pages, take two batches.
const oldRuns = 300

func oldEvent(run, number int) events.Event {
	e := events.Event{Ref: events.RefOf(events.DefaultAgent, "", fmt.Sprint(run)), Sequence: events.Sequence{Number: number}, Data: events.RunStarted{}}
	if number > 1 {
		e.Data = events.RunEnded{Status: events.StatusCompleted}
	}
	return e
}

// storeOfFormat1 leaves a store as an earlier release would, with ended runs that its workers have handled.
func (u *users) storeOfFormat1() {
	ctx := keeltest.Context(u.t)
	require.NoError(u.t, u.bus.Store.Provision(ctx, 1))
	for run := range oldRuns {
		start, err := u.bus.Runs.Append(ctx, oldEvent(run, 1), 0)
		require.NoError(u.t, err)
		_, err = u.bus.Runs.Append(ctx, oldEvent(run, 2), start.Seq)
		require.NoError(u.t, err)
	}
	_, err := u.js.CreateConsumer(ctx, bus.RunStream, jetstream.ConsumerConfig{Durable: "keel-agents", DeliverPolicy: jetstream.DeliverNewPolicy})
	require.NoError(u.t, err)
	log, err := u.bus.Streams.Info(ctx, bus.RunStream)
	require.NoError(u.t, err)
	log.Config.Metadata[bus.FormatKey] = "1"
	_, err = u.js.UpdateStream(ctx, log.Config)
	require.NoError(u.t, err)
	require.NoError(u.t, u.js.DeleteStream(ctx, bus.ArchiveStream))
	require.NoError(u.t, u.js.DeleteStream(ctx, bus.DirectoryStream))
}

// crashInMigration kills the first worker of this release at a point, and lets another finish.
func crashInMigration(t *testing.T, runtime string, at crashPoint) *users {
	server := keeltest.Server(t)
	tr := newTrial(t, runtime, nil, 0)
	u := tr.connectUsers(server)
	u.storeOfFormat1()
	u.audit()
	u.awaitAge(oldEvent(oldRuns-1, 2).Run) // So that one pass takes them all.

	wire := tr.seal().crashProxy(strings.TrimPrefix(server.URL, "nats://"), at)
	wire.armed.Store(true)
	victim := tr.worker("victim", "--nats", wire.address)
	require.NoError(t, victim.spawn())
	select {
	case <-wire.tripped:
	case <-keeltest.Context(t).Done():
		require.FailNow(t, "the point was not reached", "%q", wire.list())
	}
	victim.stop(syscall.SIGKILL)
	tr.worker("successor", "--nats", server.URL).start()

	u.awaitAllTrimmed()
	u.judgeAudit(u.readHistory())
	for run := range oldRuns {
		if _, err := u.bus.Runs.Append(u.ctx, oldEvent(run, 1), 0); !errors.Is(err, bus.ErrConflict) {
			u.find(notOnce, "old run %d can start again (%v)", run, err)
		}
	}
	log, err := u.bus.Streams.Info(u.ctx, bus.RunStream)
	require.NoError(t, err)
	assert.Equal(t, fmt.Sprint(bus.Format), log.Config.Metadata[bus.FormatKey])
	return u
}

// awaitAge returns once a run's last event is old enough to be sealed.
func (u *users) awaitAge(run string) {
	last, err := u.bus.Streams.Last(u.ctx, bus.RunStream, logFilter(run))
	require.NoError(u.t, err)
	time.Sleep(time.Until(last.Time.Add(time.Second)))
}

// somePagesWritten is between the two batches of pages.
var somePagesWritten = crashPoint{write: "keel.directory.page #2"}

func TestACrashAtEveryStepOfAMigration(t *testing.T) {
	t.Parallel()
	var cases sync.WaitGroup
	defer cases.Wait()
	for i, write := range []string{
		"$JS.API.STREAM.UPDATE.KEEL_RUNS #1", "$JS.API.STREAM.CREATE.KEEL_ARCHIVE #1", "$JS.API.STREAM.CREATE.KEEL_DIRECTORY #1",
		"keel.directory.checkpoint #1", "keel.archive #1", "keel.archive #2", "keel.directory.page #1", "keel.directory.page #2",
		"keel.directory.checkpoint #2", "$JS.API.STREAM.PURGE.KEEL_RUNS #1",
	} {
		for _, at := range []crashPoint{{write, false}, {write, true}} {
			sampled := at.stored && (uint64(i)+*seed)%max(chosenStride()/4, 1) == 0
			if sampled || at == somePagesWritten || chosenStride() == 1 {
				cases.Go(func() {
					t.Run(at.String(), func(t *testing.T) { crashInMigration(t, runtimeBinary, at).mustBeClean() })
				})
			}
		}
	}
}

// A client is cut off at each write of a deletion of a sealed session, and the deletion is made again.
func TestACrashAtEveryWriteOfAnErasure(t *testing.T) {
	t.Parallel()
	const sessions = 80 // More than twice the writes.
	var p plan
	for i := range sessions {
		p = append(p, session{name: fmt.Sprint("session-", i), agent: events.DefaultAgent, jobs: []*job{{name: fmt.Sprint("job-", i)}}})
	}
	server := keeltest.Server(t)
	tr := newTrial(t, runtimeBinary, p, 0).seal()
	u := tr.connectUsers(server)
	tr.worker("worker", "--nats", server.URL).start()
	u.play(p, 0, func() {})
	u.judge(p)

	erased := 0
	for crashed := true; crashed; erased++ {
		require.Less(t, erased, sessions)
		s := p[erased]
		crashed = u.deleteUntil(server, s, crashPoint{write: fmt.Sprint("#", erased/2+1), stored: erased%2 == 1})
		require.NoError(t, except(u.client.DeleteSession(u.ctx, s.agent, s.name), keel.ErrUnknownSession))
	}
	t.Logf("crashed at %d points", erased-1)
	assert.Greater(t, erased, 10)

	u.awaitAllTrimmed() // A sealer brings nothing back.
	left := map[string]bool{}
	for _, msg := range u.readHistory() {
		left[bus.RefOfLogged(msg).Session] = true
	}
	for i, s := range p {
		head, err := kv.New(u.bus).Head(u.ctx, events.Ref{Agent: s.agent, Session: s.name})
		require.NoError(t, err)
		assert.Equal(t, i >= erased, head.Exists(), "the head of %s", s.name)
		assert.Equal(t, i >= erased, left[s.name], "the run of %s", s.name)
	}
	tr.mustBeClean()
}

// deleteUntil deletes a session with a client that ends at a point, and reports whether it got there.
func (u *users) deleteUntil(server keeltest.NATS, s session, at crashPoint) (crashed bool) {
	wire := u.crashProxy(strings.TrimPrefix(server.URL, "nats://"), at)
	wire.armed.Store(true)
	nc := keeltest.NATS{URL: wire.address}.Connect(u.t)
	defer nc.Close()
	client, err := keel.New(nc)
	require.NoError(u.t, err)
	ctx, cancel := context.WithCancel(u.ctx)
	defer cancel()
	deleted := make(chan error, 1)
	go func() { deleted <- client.DeleteSession(ctx, s.agent, s.name) }()
	select {
	case <-wire.tripped:
		return true
	case err := <-deleted:
		require.NoError(u.t, err)
		return false
	}
}
