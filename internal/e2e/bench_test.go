//go:build unix

package e2e

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// BenchmarkStart is the time from starting the binary on a new store until it
// answers a ping, and its memory once it has idled for two seconds.
func BenchmarkStart(b *testing.B) {
	r := newRig(b, "", echo)
	var p *process
	for b.Loop() {
		if p != nil {
			p.kill()
		}
		p = r.serve("--data", b.TempDir())
	}
	time.Sleep(2 * time.Second)
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid))
	if err != nil {
		return // Only Linux has it.
	}
	for field, unit := range map[string]string{"VmRSS": "resident-MB", "RssAnon": "private-MB"} {
		kB, err := strconv.Atoi(string(regexp.MustCompile(field + `:\s+(\d+)`).FindSubmatch(status)[1]))
		require.NoError(b, err)
		b.ReportMetric(float64(kB)/1024, unit)
	}
}

// BenchmarkResume is the time from restarting the binary, after kill -9 in a
// model stream, until the run has ended.
func BenchmarkResume(b *testing.B) {
	var calls atomic.Int32
	r := newRig(b, config, func(_ keeltest.Request, reply *keeltest.Reply) {
		reply.Text("a")
		if calls.Add(1)%2 == 1 {
			<-reply.Done()
		}
		reply.Say("b")
	})
	p := r.serve()
	for b.Loop() {
		b.StopTimer()
		run := r.prompt("go")
		keeltest.Await[events.LLMChunk](b, r.follow(run))
		time.Sleep(time.Second) // So that the server has stored the delivery, and waits out its ack.
		p.kill()
		b.StartTimer()
		p = r.serve()
		require.Equal(b, "ab", r.collect(run).Ended().Output)
	}
}
