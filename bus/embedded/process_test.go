package embedded

import (
	"math/bits"
	"os"
	"os/exec"
	"runtime"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// inOwnProcess reports whether the test runs in a process of its own. If not, it runs it in one, with env.
func inOwnProcess(t *testing.T, env ...string) bool {
	const marker = "KEEL_TEST_OWN_PROCESS"
	if os.Getenv(marker) != "" {
		return true
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = append(append(os.Environ(), marker+"=1", "GOGC=", "GOMEMLIMIT="), env...)
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	return false
}

func readMetric(name string) float64 {
	samples := []metrics.Sample{{Name: name}}
	metrics.Read(samples)
	return float64(samples[0].Value.Uint64())
}

func TestTheHeapGrowsByWhatIsScannedButAtLeastByTheFloor(t *testing.T) {
	t.Parallel()
	if !inOwnProcess(t) {
		return
	}
	PaceCollector()
	for _, step := range []struct{ bufferMiB, pointerMiB, growthMiB int }{{0, 0, 64}, {200, 0, 64}, {800, 0, 100}, {160, 100, 120}, {0, 0, 64}} {
		buffers, pointers := make([]byte, step.bufferMiB<<20), make([]*int, step.pointerMiB<<20/(bits.UintSize/8))
		runtime.GC()
		require.EventuallyWithT(t, func(t *assert.CollectT) {
			growth := readMetric("/gc/heap/goal:bytes") - readMetric("/gc/heap/live:bytes")
			assert.InDelta(t, step.growthMiB, growth/(1<<20), 8)
		}, time.Minute, paceInterval/10, "with %+v", step)
		runtime.KeepAlive(buffers)
		runtime.KeepAlive(pointers)
	}
}

func TestTheUsersCollectorSettingsAreLeftAlone(t *testing.T) {
	t.Parallel()
	for _, setting := range []string{"GOGC=100", "GOMEMLIMIT=1GiB"} {
		t.Run(setting, func(t *testing.T) {
			if !inOwnProcess(t, setting) {
				return
			}
			PaceCollector()
			assert.Never(t, func() bool { return readMetric("/gc/gogc:percent") != 100 }, 3*paceInterval, paceInterval/10)
		})
	}
}
