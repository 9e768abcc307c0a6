//go:build unix

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestDoctor(t *testing.T) {
	r := newRig(t, config, dutiful)
	said, _ := r.do(1, "kctl", "doctor")
	assert.Regexp(t, `ok +config +keel.yaml; agents: default\nfail +server +no server answers.*\n +fix: Start one`, said)
	r.write("bad.yaml", "agents:\n  a:\n    modl: x\n")
	said, _ = r.do(1, "kctl", "doctor", "--config", "bad.yaml")
	assert.Regexp(t, `fail +config +bad.yaml:3`, said)
	r.write("down.yaml", strings.ReplaceAll(config, "$MODEL", fmt.Sprint("http://127.0.0.1:", keeltest.FreePort(t)))+"mcp: {gone: {command: no-such-program}}")
	said, _ = r.do(1, "kctl", "doctor", "--config", "down.yaml")
	assert.Regexp(t, `(?s)fail +providers +main/m: .*refused.*fail +mcp +gone`, said)

	r.serve("--sync", "1s", "--roles", "agents")
	said, _ = r.do(0, "kctl", "doctor")
	assert.Regexp(t, `(?s)warn +runtimes +none has the role tools.*warn +flush .*every 1s.*ok +space`, said)
	assert.Empty(t, r.model.Requests())
	said, _ = r.do(0, "kctl", "doctor", "--call-models", "--json")
	assert.Contains(t, said, `{"check":"providers","status":"ok","detail":"main/m answers"}`)
	assert.Len(t, r.model.Requests(), 1)

	stuck, waiting := r.prompt("pay {}"), r.prompt(`sleep {"ms":600000}`)
	for _, run := range []string{stuck, waiting} {
		keeltest.Await[events.ToolCall](t, r.follow(run))
	}
	said, _ = r.do(1, "kctl", "doctor", "--stuck-after", "1ms")
	assert.Contains(t, said, "kctl cancel "+stuck)
	assert.NotContains(t, said, waiting)

	require.NoError(t, r.nc.Publish("keel.log.r_x.default.s.timer.fired", []byte("nonsense")))
	keeltest.Eventually(t, "a report", func() bool {
		p := r.spawn("kctl", "doctor")
		return r.exitCode(p) == 1 && strings.Contains(p.stdout.String(), "keel.log.r_x")
	})
	r.do(0, "kctl", "doctor", "--clear")
}

func TestTotalsAndCancelByFilter(t *testing.T) {
	r := newRig(t, strings.Replace(config, "model: main/m", "model: priced", 1)+"models: {priced: {provider: main, id: m, price: {input: 10000, output: 0}}}", dutiful)
	r.serve("--sync", "1s")
	for range 3 {
		r.say("done", "hello")
	}
	table, note := r.do(0, "kctl", "runs", "--session", "done")
	assert.Len(t, strings.Split(strings.TrimSpace(table), "\n"), 4)
	assert.Contains(t, note, "3 runs, 300 tokens in, 30 out, $3.0000")
	total, _ := r.do(0, "kctl", "runs", "--session", "done", "--total", "--json")
	assert.Contains(t, total, `"dollars":3`)

	var runs []string
	for _, session := range []string{"a", "a", "b"} {
		ref, err := r.client.Prompt(r.ctx, "", keel.Prompt{Session: session, Text: `sleep {"ms":600000}`})
		require.NoError(t, err)
		runs = append(runs, ref.Run)
	}
	keeltest.Await[events.ToolCall](t, r.follow(runs[0]))
	keeltest.Await[events.ToolCall](t, r.follow(runs[2]))
	r.do(2, "kctl", "cancel")
	said, _ := r.do(0, "kctl", "cancel", "--agent", "default", "--dry-run")
	assert.Equal(t, 3, strings.Count(said, "would cancel"))
	said, _ = r.do(0, "kctl", "cancel", "--session", "a")
	assert.Equal(t, fmt.Sprintf("cancelled %s\ncancelled %s\n", runs[1], runs[0]), said)
	assert.NotContains(t, r.collect(runs[1]).Types(), "step.start")
	assert.Equal(t, events.StatusCancelled, r.collect(runs[0]).Ended().Status)
	other, err := r.client.Run(r.ctx, runs[2])
	require.NoError(t, err)
	assert.Equal(t, events.StatusWaiting, other.Status)
}
