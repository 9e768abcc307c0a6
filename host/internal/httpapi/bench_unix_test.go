//go:build unix

package httpapi_test

import (
	"fmt"
	"io"
	"net/http"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/scripted"
)

// BenchmarkTenantsAgainstTheOperator prompts over HTTP and follows each run to its end, in turns as the
// operator and as users with 10,000 keys in 1,000 tenants. It counts the whole process's CPU. No key
// is used twice until all have been, so the first 10,000 runs each pay for reading theirs.
func BenchmarkTenantsAgainstTheOperator(b *testing.B) {
	const keys, tenants, runsInATurn = 10_000, 1_000, 250
	model := scripted.React(func(scripted.Turn) scripted.Step { return scripted.Say("It has shipped.") })
	r := newRigWith(b, "agents: {default: {model: fake/m}}",
		host.Options{HTTPToken: operatorToken, Sync: keeltest.Patience, Providers: []providers.Service{{Name: "fake", Provider: model}}}, obey)
	r.ctx = b.Context()
	r.http = &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 64}}
	b.Cleanup(r.http.CloseIdleConnections)
	users := make([]as, keys)
	inParallel(keys, func(i int) {
		users[i] = r.addKey(keel.Key{Name: fmt.Sprint("user-", i), Tenant: fmt.Sprint("tenant-", i%tenants), Role: events.CallerUser})
	})

	turn := func(who func(i int) as) time.Duration {
		before := cpuTime(b)
		inParallel(runsInATurn, func(i int) {
			resp := r.send("POST /v1/agents/default/runs", "Where is my parcel?", who(i)...)
			defer resp.Body.Close()
			accepted, err := io.ReadAll(resp.Body)
			require.NoError(b, err)
			require.Contains(b, r.raw(who(i), eventsOf(gjson.GetBytes(accepted, "run").Str)), `"status":"completed"`)
		})
		return cpuTime(b) - before
	}
	asOperator := func(int) as { return root }
	turn(asOperator) // To warm up.

	var operatorCPU, usersCPU time.Duration
	runs := 0
	for b.Loop() {
		operatorCPU += turn(asOperator)
		usersCPU += turn(func(i int) as { return users[(runs+i)%keys] })
		runs += runsInATurn
	}
	b.ReportMetric(float64(operatorCPU.Microseconds())/float64(runs), "operator-µs/run")
	b.ReportMetric(float64(usersCPU.Microseconds())/float64(runs), "tenant-µs/run")
	b.ReportMetric(float64(usersCPU)/float64(operatorCPU), "ratio")
}

func cpuTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	require.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
