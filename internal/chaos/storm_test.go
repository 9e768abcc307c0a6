//go:build linux

package chaos

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// callLatency is the longest that the model or a tool takes, so that faults meet calls in flight.
const callLatency = 400 * time.Millisecond

// storm is a plan played under faults.
type storm struct {
	plan plan
	rng  *rand.Rand
	// faults is the fewest to strike. The prompts are spread over every times that.
	faults int
	every  time.Duration
	next   func() []fault
}

// blow is a fault that was struck.
type blow struct {
	fault
	at time.Time
	// alone says that nothing was wrong with NATS meanwhile.
	alone bool
}

// outcome is what a storm did.
type outcome struct {
	*trial
	runs  map[string]*storedRun
	blows []blow
}

// weather strikes faults for as long as prompts are being sent, and then judges the runs.
func (u *users) weather(s storm) outcome {
	var sent atomic.Bool
	var striking sync.WaitGroup
	var blows []blow
	striking.Go(func() {
		for u.ctx.Err() == nil && (!sent.Load() || len(blows) < s.faults) {
			round := s.next()
			alone := !slices.ContainsFunc(round, func(f fault) bool { return f.onServers })
			var struck sync.WaitGroup
			for _, f := range round {
				time.Sleep(f.after + time.Duration(s.rng.Int64N(int64(callLatency))))
				if f.silences {
					u.world.ledger.awaitPayment(f.target) // The worst moment.
				}
				blows = append(blows, blow{f, time.Now(), alone})
				u.note(f.kind + ": " + f.target)
				struck.Go(func() { f.strike(); u.note("mended: " + f.target) })
			}
			struck.Wait()
		}
	})
	u.play(s.plan, time.Duration(s.faults)*s.every/time.Duration(len(s.plan)), func() { sent.Store(true) })
	striking.Wait()
	return outcome{u.trial, u.judge(s.plan), blows}
}

// takeovers returns how long after a worker was killed or frozen each call that it
// was making was made again, shortest first.
func (o outcome) takeovers(alone bool) []time.Duration {
	var took []time.Duration
	for _, tries := range o.world.ledger.byKey() {
		for i, again := range tries[1:] {
			lost := tries[i]
			at := slices.IndexFunc(o.blows, func(b blow) bool {
				return b.silences && b.target == lost.worker && b.at.After(lost.at) && b.at.Before(again.at)
			})
			if at >= 0 && !lost.failed && o.blows[at].alone == alone {
				took = append(took, again.at.Sub(o.blows[at].at).Round(10*time.Millisecond))
			}
		}
	}
	slices.Sort(took)
	return took
}

// unknown counts the calls that ended as unknown, in runs that nobody cancelled.
func (o outcome) unknown() (calls int) {
	for _, run := range o.runs {
		for _, ended := range keeltest.All[events.RunEnded](run.Log) {
			if ended.Status != events.StatusCancelled {
				calls += ended.UnknownCalls
			}
		}
	}
	return calls
}

func (o outcome) String() string {
	kinds, endings, types := map[string]int{}, map[string]int{}, map[events.Type]int{}
	logged, payments := 0, 0
	for _, b := range o.blows {
		kinds[b.kind]++
	}
	for _, run := range o.runs {
		for _, e := range run.Log {
			logged++
			types[e.Type()]++
		}
		for _, ended := range keeltest.All[events.RunEnded](run.Log) {
			endings[string(ended.Status)]++
		}
	}
	for _, tries := range o.world.ledger.byKey() {
		if once(tries[0].tool) {
			payments += len(tries)
		}
	}
	var out strings.Builder
	fmt.Fprintf(&out, "%d runs, sub-agents' included, and %d events in %s: %s\n", len(o.runs), logged, time.Since(o.began).Round(time.Second), tally(endings))
	fmt.Fprintf(&out, "%d faults: %s\n", len(o.blows), tally(kinds))
	fmt.Fprintf(&out, "%d calls that are not idempotent were made; %d ended as unknown with no cancel\n", payments, o.unknown())
	fmt.Fprintf(&out, "%d model calls were tried again, and %d summaries written\n",
		types[events.TypeLLMRetry], types[events.TypeContextCompacted])
	for i, when := range []string{"takeover", "takeover during a fault of NATS"} {
		if took := o.takeovers(i == 0); len(took) > 0 {
			fmt.Fprintf(&out, "%s, of %d calls: p50 %s, p99 %s, longest %s\n", when, len(took), took[len(took)/2], took[len(took)*99/100], took[len(took)-1])
		}
	}
	return out.String()
}

func tally(counts map[string]int) string {
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%s (%d)", name, counts[name]))
	}
	return strings.Join(parts, ", ")
}
