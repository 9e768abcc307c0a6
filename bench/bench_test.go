package main

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEveryRowMeasuresKeel(t *testing.T) {
	var report strings.Builder
	profiles := t.TempDir()
	err := measure(t.Context(), strings.Fields(
		"-rows compare,sustained,scale -systems keel,keel-request,floor -samples 1 -at-once 2 -warm 0 -lone 0 -load 0 "+
			"-streams 3 -stream-for 100ms -sustain 5ms -stored 4 -waiting 4 -steps 10 -profiles "+profiles), &report, io.Discard)
	require.NoError(t, err)

	assert.Equal(t, len(rows)+2, strings.Count(report.String(), "\n### "), "a table for each row but fill, two more for stored, and the targets")
	assert.Regexp(t, `\| Bare JetStream( \| [\d.]+){5} \| 21 \| 21 \|`, report.String(), "a prompt and 20 events, each flushed")
	for _, target := range []string{
		`4 ended runs \(the target is for 1000000\): memory under load \| at most 350 MB`,
		`disk for each \| at most 3 kB`,
		`ready after kill -9 \| at most 3 s`,
		`runs/s against an empty store \| at least 0.9×`,
		`an old run read \| at most 15 ms`,
		`the slowest list \(.+\) \| at most 100 ms`,
		`the slowest search \(.+\) \| at most 100 ms`,
		`4 runs waiting for approval \(the target is for 100000\): memory \| at most 300 MB`,
		`listing them all \| at most 3 s`,
		`memory in the last fifth against the second \| at most 1.1×`,
		`Flushes for a run alone \| at most 18`,
		`delay at p99 \| at most 50 ms`,
	} {
		assert.Regexp(t, target+` \| [\d.]+\D* \| (met|\*\*missed\*\*) \|`, report.String())
	}
	assert.FileExists(t, filepath.Join(profiles, "keel-flushed.cpu.pprof"))
	assert.FileExists(t, filepath.Join(profiles, "keel-stream.heap.pprof"))
}

func TestAKeptStoreIsToppedUpAndMeasuredAsItIs(t *testing.T) {
	dir := t.TempDir()
	bench := func(args string) string {
		var report strings.Builder
		require.NoError(t, measure(t.Context(), strings.Fields("-samples 1 -at-once 2 -warm 0 -load 0 -store "+dir+" "+args), &report, io.Discard))
		return report.String()
	}
	assert.Contains(t, bench("-rows fill -stored 3"), "\n| 3 |")

	// An interrupted fill leaves runs that the count does not have yet.
	require.NoError(t, (&store{dir: dir, Numbered: 1}).save())
	assert.Contains(t, bench("-rows fill -stored 5"), "\n| 5 |")
	assert.Contains(t, bench("-rows stored -fill-for 0"), "| 5 ended runs (the target is for 1000000): ready after kill -9 |")

	st, err := openStore(dir)
	require.NoError(t, err)
	assert.Equal(t, store{dir: dir, Numbered: 5, Others: 3}, *st, "the warm-up, the load and the restart each made a run")
}

func TestAPeerThatCannotBeInstalledIsSkipped(t *testing.T) {
	var report strings.Builder
	t.Setenv("PATH", t.TempDir())
	require.NoError(t, measure(t.Context(), []string{"-rows", "flushed", "-systems", "langgraph,restate", "-cache", t.TempDir()}, &report, io.Discard))
	assert.Contains(t, report.String(), "LangGraph.js on SQLite was skipped:** install Node.js")
	assert.Contains(t, report.String(), "Restate was skipped")
}

func TestRestateIsNotStartedOnTheMachinesNetwork(t *testing.T) {
	dir := t.TempDir()
	server := filepath.Join(dir, "server")
	require.NoError(t, os.WriteFile(server, []byte("#!/bin/sh\ntouch started\n"), 0o700))
	worker := exec.CommandContext(t.Context(), "go", "run", "./workers/restate")
	worker.Stdin = strings.NewReader(`{"Dir": "` + dir + `", "Server": "` + server + `"}`)
	out, err := worker.CombinedOutput()
	require.Error(t, err)
	assert.Contains(t, string(out), "must be started in a new network namespace")
	assert.NoFileExists(t, filepath.Join(dir, "started"))
}

func TestTargetsAreJudgedAgainstTheFastestPeer(t *testing.T) {
	b := &bench{systems: options{}.allSystems(), compared: map[[2]string]*cell{}}
	b.keel = b.systems[0]
	for system, rates := range map[string]series{"keel": {480, 10, 500}, "dbos-sqlite": {100, 900, 110}, "restate": {400}, "floor": {5000}} {
		b.cell("flushed", system).rate = rates
		b.cell("unflushed", system).rate = rates
	}
	b.cell("sustained", "keel").rate, b.cell("sustained", "restate").rate = series{300}, series{400}
	b.cell("slow", "keel").rate = series{240}
	b.judgeComparison()

	require.Len(t, b.targets, 4, "what was not measured is not judged")
	assert.Contains(t, b.targets[0][0], "Restate")
	assert.Equal(t, []string{"at least 1.15×", "1.20×", "met"}, b.targets[0][1:])
	assert.Contains(t, b.targets[1][0], "Restate, the fastest")
	assert.Equal(t, []string{"at least 2.5×", "1.20×", "**missed**"}, b.targets[1][1:])
	assert.Equal(t, []string{"at least 0.5×", "0.50×", "met"}, b.targets[2][1:])
	assert.Equal(t, []string{"none", "0.75×", "reported"}, b.targets[3][1:])
}
