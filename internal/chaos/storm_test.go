//go:build linux

package chaos

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/keel-agents/keel/bus"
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
	// harmsIndexes has [trial.harmIndexes] run beside the faults.
	harmsIndexes bool
}

// struckFault is a fault, and when it struck.
type struckFault struct {
	fault
	at time.Time
	// alone says that nothing was wrong with NATS meanwhile.
	alone bool
}

// outcome is what a storm did.
type outcome struct {
	*users
	runs   map[string]*storedRun
	struck []struckFault
}

// runStorm strikes faults for as long as prompts are being sent, and then judges the runs.
func (u *users) runStorm(s storm) outcome {
	u.auditor.rests.Store(u.seals)
	var sent atomic.Bool
	var striking sync.WaitGroup
	var struck []struckFault
	stormy, calm := context.WithCancel(u.ctx)
	if s.harmsIndexes {
		striking.Go(func() { u.harmIndexes(stormy) })
	}
	striking.Go(func() {
		defer calm()
		defer u.auditor.rests.Store(false)
		for u.ctx.Err() == nil && (!sent.Load() || len(struck) < s.faults) {
			round := s.next()
			alone := !slices.ContainsFunc(round, func(f fault) bool { return f.onServers })
			var inRound sync.WaitGroup
			for _, f := range round {
				time.Sleep(f.after + time.Duration(s.rng.Int64N(int64(callLatency))))
				if f.silences {
					u.world.ledger.awaitPayment(f.target) // The worst moment.
				}
				struck = append(struck, struckFault{f, time.Now(), alone})
				u.note(f.kind + ": " + f.target)
				inRound.Go(func() { f.strike(); u.note("recovered: " + f.target) })
			}
			inRound.Wait()
		}
	})
	u.play(s.plan, time.Duration(s.faults)*s.every/time.Duration(len(s.plan)), func() { sent.Store(true) })
	striking.Wait()
	runs := u.judge(s.plan)
	u.judgeLists(runs)
	u.judgeUsage(runs, false)
	return outcome{u, runs, struck}
}

// takeovers returns how long after a worker was killed or frozen each call that it
// was making was made again, shortest first.
func (o outcome) takeovers(alone bool) []time.Duration {
	var took []time.Duration
	for _, tries := range o.world.ledger.byKey() {
		for i, again := range tries[1:] {
			lost := tries[i]
			at := slices.IndexFunc(o.struck, func(b struckFault) bool {
				return b.silences && b.target == lost.worker && b.at.After(lost.at) && b.at.Before(again.at)
			})
			if at >= 0 && !lost.failed && o.struck[at].alone == alone {
				took = append(took, again.at.Sub(o.struck[at].at).Round(10*time.Millisecond))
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
	for _, b := range o.struck {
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
		if notIdempotent(tries[0].tool) {
			payments += len(tries)
		}
	}
	var out strings.Builder
	fmt.Fprintf(&out, "%d runs, sub-agents' included, and %d events in %s: %s\n", len(o.runs), logged, time.Since(o.began).Round(time.Second), tally(endings))
	fmt.Fprintf(&out, "%d faults: %s\n", len(o.struck), tally(kinds))
	fmt.Fprintf(&out, "%d calls that are not idempotent were made; %d ended as unknown with no cancel\n", payments, o.unknown())
	fmt.Fprintf(&out, "%d model calls were tried again, and %d summaries written\n",
		types[events.TypeLLMRetry], types[events.TypeContextCompacted])
	fmt.Fprintf(&out, "runs went on after they were trimmed, with: %s\n", tally(o.auditor.resumed()))
	fmt.Fprintf(&out, "%d indexes were removed or corrupted\n", o.harmedIndexes.Load())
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

const (
	// faultLasts outlasts the ack wait, so that others take over from a worker.
	faultLasts = bus.AckWait + 1500*time.Millisecond
	// outageLasts outlasts the 4 to 9 s after which NATS elects other leaders.
	outageLasts = 10 * time.Second
)

// fault is one thing going wrong. Its strike returns once that is over.
type fault struct {
	kind, target string
	strike       func()
	// after is how long it comes after the fault before it in its round.
	after time.Duration
	// silences says that it stops a worker dead, and onServers that it disturbs NATS.
	silences, onServers bool
}

func kill(p *process, down time.Duration) func() {
	return func() {
		p.stop(syscall.SIGKILL)
		time.Sleep(down)
		p.start()
	}
}

func freeze(p *process, lasts time.Duration) func() {
	return func() {
		p.signal(syscall.SIGSTOP)
		time.Sleep(lasts)
		p.signal(syscall.SIGCONT)
	}
}

func restart(p *process) fault {
	return fault{kind: "SIGTERM", target: p.name, strike: func() {
		p.stop(syscall.SIGTERM)
		if !p.cmd.ProcessState.Success() {
			p.trial.find(died, "%s ended with %s on SIGTERM", p.name, p.cmd.ProcessState)
		}
		p.start()
	}}
}

// cut closes a node's connections, and refuses new ones.
func (n node) cut(lasts time.Duration) func() {
	return func() {
		for _, link := range n.links {
			link.Stop()
		}
		time.Sleep(lasts)
		for _, link := range n.links {
			if err := link.Start(); err != nil {
				n.trial.find(harnessFailed, "restore a link of %s: %v", n.name, err)
			}
		}
	}
}

// addToxic puts one of toxiproxy's toxics on a node's connections, in the given directions.
func (n node) addToxic(toxic, attributes string, directions ...string) func() {
	return func() {
		for _, link := range n.links {
			for _, direction := range directions {
				spec := fmt.Sprintf(`{"name":%q,"type":%q,"stream":%q,"attributes":%s}`, n.name+direction, toxic, direction, attributes)
				if _, err := link.Toxics.AddToxicJson(strings.NewReader(spec)); err != nil {
					n.trial.find(harnessFailed, "add a toxic to a link of %s: %v", n.name, err)
				}
			}
		}
		time.Sleep(faultLasts)
		for _, link := range n.links {
			for _, direction := range directions {
				_ = link.Toxics.RemoveToxic(context.Background(), n.name+direction) // It fails only if adding it did.
			}
		}
	}
}

func (n node) slow() func() {
	return n.addToxic("latency", `{"latency":150,"jitter":100}`, "upstream", "downstream")
}

func (w *world) providerErrors() fault {
	return fault{kind: "provider errors", target: "the model", strike: func() {
		w.failing.Add(1)
		time.Sleep(faultLasts)
		w.failing.Add(-1)
	}}
}

// changeLeaders has the leader of every stream and every consumer step down.
func (u *users) changeLeaders() {
	ctx, cancel := context.WithTimeout(u.ctx, faultLasts)
	defer cancel()
	// A step-down that fails, because a leader has yet to be chosen, is one fewer.
	for name := range u.js.StreamNames(ctx).Name() {
		if stream, err := u.js.Stream(ctx, name); err == nil {
			for consumer := range stream.ConsumerNames(ctx).Name() {
				_ = u.js.Conn().PublishRequest("$JS.API.CONSUMER.LEADER.STEPDOWN."+name+"."+consumer, "_INBOX.unheard", nil)
			}
		}
		_ = u.js.Conn().PublishRequest("$JS.API.STREAM.LEADER.STEPDOWN."+name, "_INBOX.unheard", nil)
	}
	<-ctx.Done()
}

// deck deals each of its cards once, in a random order, before it deals any again.
func deck(rng *rand.Rand, cards int) func() int {
	var left []int
	return func() int {
		if len(left) == 0 {
			left = rng.Perm(cards)
		}
		card := left[0]
		left = left[1:]
		return card
	}
}

// rounds returns the faults to strike together next. By turns, it stops two workers,
// which shows takeover alone, and takes a server out while three lesser faults strike.
func (c *cluster) rounds(rng *rand.Rand, u *users) func() []fault {
	outages := func(n node) []fault {
		return []fault{
			{kind: "kill -9 a server", target: n.name, strike: kill(n.process, outageLasts-time.Second), onServers: true},
			{kind: "freeze a server", target: n.name, strike: freeze(n.process, outageLasts), onServers: true},
			{kind: "cut a server off", target: n.name, strike: n.cut(outageLasts), onServers: true},
		}
	}
	lesser := func(n, server node) []fault {
		return []fault{
			{kind: "kill -9 a worker", target: n.name, strike: kill(n.process, faultLasts-time.Second), silences: true},
			{kind: "freeze a worker", target: n.name, strike: freeze(n.process, faultLasts), silences: true},
			{kind: "cut a worker off", target: n.name, strike: n.cut(faultLasts)},
			{kind: "slow a worker's link", target: n.name, strike: n.slow()},
			// Its writes are stored, and it never hears so.
			{kind: "deafen a worker", target: n.name, strike: n.addToxic("timeout", `{"timeout":0}`, "downstream")},
			{kind: "slow a server's routes", target: server.name, strike: server.slow()},
			{kind: "change all leaders", target: "the cluster", strike: u.changeLeaders},
			c.world.providerErrors(),
		}
	}
	outage, trouble := deck(rng, len(outages(c.servers[0]))), deck(rng, len(lesser(c.workers[0], c.servers[0])))
	workersOnly := false
	return func() []fault {
		c.awaitHealth()
		order := rng.Perm(clusterSize)
		at := func(i int) []fault { return lesser(c.workers[order[i]], c.servers[order[i]]) }
		workersOnly = !workersOnly
		if workersOnly {
			return []fault{at(0)[0], at(1)[1]}
		}
		round := []fault{outages(pick(rng, c.servers...))[outage()]}
		for i := range clusterSize {
			f := at(i)[trouble()]
			f.after = (outageLasts - faultLasts) / clusterSize
			round = append(round, f)
		}
		return round
	}
}
