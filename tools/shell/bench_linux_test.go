package shell_test

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/tools/shell"
)

// BenchmarkGigabyte reports the peak memory of this process, which also holds the NATS server.
func BenchmarkGigabyte(b *testing.B) {
	const command, limitMB = "yes 'a line of output' | head -c 1000000000", 200
	for name, run := range map[string]func(*rig){
		"exec": func(r *rig) { r.run(command) },
		"exec_async": func(r *rig) {
			out := r.ok("task_output", args{TaskID: r.begin(command), WaitMS: 600000})
			require.Contains(r.t, out, "of 1000000000 bytes")
		},
	} {
		b.Run(name, func(b *testing.B) {
			r := newRig(b, shell.Options{})
			b.SetBytes(1e9)
			for b.Loop() {
				run(r)
			}
			var usage syscall.Rusage
			require.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
			peakMB := float64(usage.Maxrss) * 1024 / 1e6
			b.ReportMetric(peakMB, "peak-MB")
			require.Less(b, peakMB, float64(limitMB))
		})
	}
}

func BenchmarkExec(b *testing.B) {
	repeat(b, newRig(b, shell.Options{}), "true")
}

// repeat also reports the processor time of a command and its supervisor, which other load changes little.
func repeat(b *testing.B, r *rig, command string) {
	spent := func() float64 {
		var usage syscall.Rusage
		require.NoError(b, syscall.Getrusage(syscall.RUSAGE_CHILDREN, &usage))
		return float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e6
	}
	r.run(command)
	before := spent()
	for b.Loop() {
		r.run(command)
	}
	b.ReportMetric((spent()-before)/float64(b.N), "cpu-ms/op")
}

// BenchmarkOpen is a command that does nothing but open a file, a thousand times.
func BenchmarkOpen(b *testing.B) {
	for name, sandbox := range map[string]bool{"sandbox": true, "none": false} {
		b.Run(name, func(b *testing.B) {
			r := newRig(b, shell.Options{})
			r.call.Spec.Exec.Sandbox = &sandbox
			repeat(b, r, ": > file; for i in {1..1000}; do : < file; done")
		})
	}
}

// BenchmarkStat is a command that does nothing but ask about a file, a thousand times.
func BenchmarkStat(b *testing.B) {
	for name, sandbox := range map[string]bool{"sandbox": true, "none": false} {
		b.Run(name, func(b *testing.B) {
			r := newRig(b, shell.Options{})
			r.call.Spec.Exec.Sandbox = &sandbox
			repeat(b, r, ": > file; for i in {1..1000}; do [ -f file ]; done")
		})
	}
}
