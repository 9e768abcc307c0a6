//go:build linux

package chaos

import (
	"flag"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

var stride = flag.Uint64("stride", 8, "crash at one write in so many, from one that the seed chooses; 1 is every write")

// crashesAtOnce is many, since a case mostly waits for its delivery to expire.
const crashesAtOnce = 12

// mixedPlan has each kind of call, each way in, a cancel, and a prompt that must queue.
func mixedPlan() plan {
	return plan{
		{name: "busy", agent: events.DefaultAgent, door: byPublish, jobs: []*job{
			{name: "job-1", steps: [][]action{{look, pay, nap}, {refund, delegate, await}}, shipAt: events.TypeApprovalRequested},
			{name: "job-2"},
		}},
		{name: "ordered", agent: events.DefaultAgent, door: byTrigger, jobs: []*job{{name: "job-3"}}},
		{name: "cancelled", agent: "limited", door: byClient, jobs: []*job{
			{name: "job-4", steps: [][]action{{hang}}, cancelAt: events.TypeToolCall},
		}},
	}
}

// crash plays the mixed plan, kills the worker at a point, and starts another. It
// returns the first one's writes, and whether it got to that point.
func crash(t *testing.T, runtime string, at crashPoint) (tr *trial, writes []string, crashed bool) {
	p, server := mixedPlan(), keeltest.Server(t)
	tr = newTrial(t, runtime, p, 0)
	u := tr.arrive(server)
	wire := tr.tripwire(strings.TrimPrefix(server.URL, "nats://"), at)
	victim, successor := tr.worker("victim", "--nats", wire.address), tr.worker("successor", "--nats", server.URL)
	victim.start()
	wire.armed.Store(true)

	over := make(chan struct{})
	var replacing sync.WaitGroup
	replacing.Go(func() {
		select {
		case <-wire.tripped:
			crashed = true
			victim.stop(syscall.SIGKILL)
			successor.start()
		case <-over:
		}
	})
	defer replacing.Wait()
	defer close(over)
	u.play(p, 0, func() {})
	u.judge(p)
	return tr, wire.list(), crashed
}

// sweep crashes a worker on each side of each write that an undisturbed one makes,
// for as long as check returns true. It returns the points that were never reached.
func sweep(t *testing.T, runtime string, stride uint64, check func(*trial) bool) (points int, missed []string) {
	var writes []string
	var done atomic.Bool
	require.True(t, t.Run("no crash", func(t *testing.T) {
		var tr *trial
		tr, writes, _ = crash(t, runtime, crashPoint{})
		done.Store(!check(tr))
	}))

	var mu sync.Mutex
	var cases sync.WaitGroup
	places := make(chan struct{}, crashesAtOnce)
	for i, write := range writes {
		if (uint64(i)+*seed)%stride != 0 {
			continue
		}
		for _, at := range []crashPoint{{write, false}, {write, true}} {
			if places <- struct{}{}; done.Load() {
				cases.Wait()
				return points, missed
			}
			cases.Go(func() {
				defer func() { <-places }()
				t.Run(at.String(), func(t *testing.T) {
					tr, _, crashed := crash(t, runtime, at)
					if !check(tr) {
						done.Store(true)
					}
					mu.Lock()
					defer mu.Unlock()
					if points++; !crashed {
						missed = append(missed, at.String())
					}
				})
			})
		}
	}
	cases.Wait()
	return points, missed
}

func TestACrashAtEveryWrite(t *testing.T) {
	t.Parallel()
	points, missed := sweep(t, runtimeBinary, max(*stride, 1), func(tr *trial) bool { tr.mustBeClean(); return true })
	t.Logf("crashed at %d points; not reached: %q", points-len(missed), missed)
	// A write that lost a race in one play, and so was made twice, need not be in the next.
	assert.LessOrEqual(t, len(missed), 6+points/20)
}
