package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/skills/triggers"
)

func TestABatchIsShownBacktestedAndRestored(t *testing.T) {
	r := newRig(t, strings.Replace(config, "permissions: {", `permissions: {skills: {allow: ["*"]}, `, 1), callsOrCounts)
	const skill = "---\nname: storm\ndescription: Sees to alerts.\n" +
		"trigger: {type: event, event: alerts, batch: {key: '{{ data.service }}', quiet: 1d, max: %d}}\n---\nSee to them.\n"
	require.NoError(t, os.MkdirAll(filepath.Join(r.dir, "skills/storm"), 0o700))
	r.write("skills/storm/SKILL.md", fmt.Sprintf(skill, 3))
	first := r.serve("--sync", "1s")
	emit := func(id, data string) {
		_, err := r.client.Emit(r.ctx, "alerts", keel.Emission{ID: id, Data: []byte(data)})
		require.NoError(t, err)
	}
	emit("a1", `{"service":"a"}`)
	emit("odd", `{}`)
	emit("a2", `{"service":"a"}`)
	emit("b1", `{"service":"b"}`)
	keeltest.Eventually(t, "the events to wait", func() bool {
		all, err := r.client.Triggers(r.ctx)
		return err == nil && all[0].Waiting == 3
	})
	said, _ := r.do(0, "kctl", "triggers")
	assert.Contains(t, said, "3 in 2 batches")
	r.do(0, "kctl", "backup", "keel.backup")

	said, _ = r.do(1, "kctl", "backtest", "--trigger", "storm", "--since", "7d")
	assert.Regexp(t, `(?s)storm would have started 2 runs from 4 events on alerts.*HOUR.*1 event failed with .*no such key: service.* odd `, said)
	r.do(0, "kctl", "backtest", "--trigger", "storm", "--until", "1d") // No event fails in that time.
	_, complaint := r.do(2, "kctl", "backtest", "--trigger", "storm", "--ask")
	assert.Contains(t, complaint, "--ask is for a backtest of runs")
	_, complaint = r.do(1, "kctl", "backtest", "--trigger", "strom")
	assert.Contains(t, complaint, `"storm"`)
	js, err := jetstream.New(r.nc)
	require.NoError(t, err)
	stream, err := js.Stream(r.ctx, "KEEL_EVENTS")
	require.NoError(t, err)
	assert.Equal(t, 1, stream.CachedInfo().State.Consumers)
	r.stop(first)

	r.do(0, "kctl", "restore", "--data", "new", "keel.backup")
	r.serve("--data", "new", "--sync", "1s")
	emit("a3", `{"service":"a"}`)
	r.do(0, "kctl", "triggers", "resume", "storm")
	keeltest.Eventually(t, "the batch's run", func() bool { return len(r.model.Requests()) > 0 })
	assert.Regexp(t, `(?s)3 in all.*"a1".*"a2".*"a3"`, r.model.Requests()[0].Prompt())

	// The candidate is in a folder that the runtime does not read.
	require.NoError(t, os.MkdirAll(filepath.Join(r.dir, "next/skills/storm"), 0o700))
	r.write("next/keel.yaml", r.read("keel.yaml"))
	r.write("next/skills/storm/SKILL.md", fmt.Sprintf(skill, 1))
	said, _ = r.do(1, "kctl", "backtest", "--trigger", "storm", "--config", "next/keel.yaml", "--json")
	var report triggers.Report
	require.NoError(t, json.Unmarshal([]byte(said), &report))
	assert.Equal(t, []int{5, 4, 1}, []int{report.Events, report.Runs, report.Errors})
}
