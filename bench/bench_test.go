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
		"-rows compare,scale -systems keel,keel-request,floor -samples 1 -at-once 2 -warm 0 -lone 0 -load 0 "+
			"-streams 3 -stream-for 100ms -few 2 -many 4 -steps 10 -profiles "+profiles), &report, io.Discard)
	require.NoError(t, err)

	assert.Equal(t, len(rows)+1, strings.Count(report.String(), "\n### "), "a table for each row, and the targets")
	assert.Regexp(t, `\| Bare JetStream( \| [\d.]+){5} \| 21 \| 21 \|`, report.String(), "a prompt and 20 events, each flushed")
	assert.Regexp(t, `\| 4 runs waiting for approval: memory \| under 400 MB \| [\d.]+ MB \|`, report.String())
	assert.FileExists(t, filepath.Join(profiles, "keel-flushed.cpu.pprof"))
	assert.FileExists(t, filepath.Join(profiles, "keel-stream.heap.pprof"))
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
	}
	b.cell("slow", "keel").rate = series{240}
	b.judgeComparison()

	require.Len(t, b.targets, 2, "what was not measured is not judged")
	assert.Contains(t, b.targets[0][0], "Restate")
	assert.Equal(t, []string{"at least 1.25×", "1.20×", "**missed**"}, b.targets[0][1:])
	assert.Equal(t, []string{"at least 0.5×", "0.50×", "met"}, b.targets[1][1:])
}
