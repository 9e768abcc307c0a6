//go:build linux

package chaos

import (
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/keeltest"
)

var (
	seed    = flag.Uint64("seed", 1, "chooses the workload and the faults; 0 takes a new one")
	prompts = flag.Int("prompts", 0, "how many prompts to send (default 120, or 250 in a long pass)")
	faults  = flag.Int("faults", 0, "the fewest faults to strike (default 9, or 18 in a long pass)")
)

// forPass returns one of two defaults. The long pass strikes every kind of fault on the
// cluster. .ci/run asks for it, and a mutant needs it to be sure of being caught.
func forPass[T any](short, long T) T {
	if *mutants || os.Getenv("KEEL_TEST_LONG") != "" {
		return long
	}
	return short
}

// newStorm draws a plan from the seed. The processes' timing is not the seed's to choose.
func newStorm(t *testing.T, every time.Duration) storm {
	chosen := *seed
	if chosen == 0 {
		chosen = rand.Uint64()
	}
	prompts, faults := cmp.Or(*prompts, forPass(120, 250)), cmp.Or(*faults, forPass(9, 18))
	t.Logf("-seed %d -prompts %d -faults %d", chosen, prompts, faults)
	return storm{plan: randomPlan(rand.New(rand.NewPCG(chosen, 0)), prompts), rng: rand.New(rand.NewPCG(chosen, 1)), faults: faults, every: every}
}

func stormOnCluster(t *testing.T, runtime string) outcome {
	s := newStorm(t, 4*time.Second)
	c := newTrialOnDisk(t, runtime, s.plan, callLatency).seal().startCluster()
	u := c.connectUsers(c.nats())
	for _, worker := range c.workers {
		worker.start()
	}
	s.next, s.harmsIndexes = c.rounds(s.rng, u), true
	return u.runStorm(s)
}

func TestClusterUnderFaults(t *testing.T) {
	t.Parallel()
	o := stormOnCluster(t, runtimeBinary)
	t.Log("\n", o)
	o.mustBeClean()
	assert.Positive(t, o.harmedIndexes.Load(), "indexes that were harmed")
}

// startEmbedded starts a runtime on its own server. The shop's stream must be there
// before the triggers are, so the first start is without them.
func (tr *trial) startEmbedded() (*process, *users) {
	return tr.startEmbeddedBy(func(flags ...string) *process { return tr.worker("runtime", flags...) })
}

func (tr *trial) startEmbeddedBy(newRuntime func(flags ...string) *process) (*process, *users) {
	listen := tr.address()
	first := newRuntime("--listen", listen, "--roles", "tools")
	first.start()
	u := tr.connectUsers(keeltest.NATS{URL: listen, Replicas: 1})
	first.kill()
	runtime := newRuntime("--listen", listen)
	runtime.start()
	return runtime, u
}

func stormOnEmbedded(t *testing.T, binary string) outcome {
	s := newStorm(t, 2*time.Second)
	runtime, u := newTrialOnDisk(t, binary, s.plan, callLatency).seal().startEmbedded()
	s.harmsIndexes = true
	s.next = func() []fault {
		// Some kills land while it is still recovering from the last.
		time.Sleep(pick(s.rng, 0, time.Second, faultLasts))
		return []fault{{kind: "kill -9", target: runtime.name, strike: kill(runtime, 0), silences: true}}
	}
	return u.runStorm(s)
}

func TestEmbeddedServerUnderKills(t *testing.T) {
	t.Parallel()
	o := stormOnEmbedded(t, runtimeBinary)
	t.Log("\n", o)
	o.mustBeClean()
	assert.Positive(t, o.harmedIndexes.Load(), "indexes that were harmed")
}

func TestARollingRestartLeavesNothingUnknown(t *testing.T) {
	for name, deploy := range map[string]func(*trial) ([]*process, *users){
		"three workers": func(tr *trial) (workers []*process, u *users) {
			server := keeltest.Server(tr.t)
			u = tr.connectUsers(server)
			for i := range 3 {
				workers = append(workers, tr.worker(fmt.Sprint("worker-", i), "--nats", server.URL))
				workers[i].start()
			}
			return workers, u
		},
		"the embedded server": func(tr *trial) ([]*process, *users) {
			runtime, u := tr.startEmbedded()
			return []*process{runtime}, u
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newStorm(t, 700*time.Millisecond)
			workers, u := deploy(newTrial(t, runtimeBinary, s.plan, callLatency))
			turn := 0
			s.next = func() []fault {
				time.Sleep(callLatency)
				turn++
				return []fault{restart(workers[turn%len(workers)])}
			}
			o := u.runStorm(s)
			t.Log("\n", o)
			o.mustBeClean()
			assert.Zero(t, o.unknown(), "calls that ended as unknown")
		})
	}
}

// A machine that loses power closes no connection. With the pings that nats.go
// sends by default, its workers would wait on it for up to six minutes.
func TestAWorkerLeavesAServerThatGoesSilent(t *testing.T) {
	t.Parallel()
	p, server := mixedPlan(), keeltest.Server(t)
	tr := newTrial(t, runtimeBinary, p, 0)
	u := tr.connectUsers(server)
	lost, other := tr.proxy(strings.TrimPrefix(server.URL, "nats://")), tr.proxy(strings.TrimPrefix(server.URL, "nats://"))
	other.Stop()
	tr.worker("worker", "--nats", lost.Listen+","+other.Listen).start()

	require.NoError(t, other.Start())
	for _, direction := range []string{"upstream", "downstream"} {
		_, err := lost.Toxics.AddToxicJson(strings.NewReader(`{"type":"timeout","stream":"` + direction + `"}`))
		require.NoError(t, err)
	}
	u.play(p, 0, func() {})
	u.judge(p)
	tr.mustBeClean()
}
