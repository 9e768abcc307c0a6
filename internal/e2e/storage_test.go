//go:build unix

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestAWriteErrorStopsTheRuntimeWithItsReason(t *testing.T) {
	r := newRig(t, config, echo)
	limited := r.spawn("sh", "-c", "ulimit -f 512 && exec runtime")
	r.await(&limited.stdout, "Keel is ready")
	client, err := keel.New(keeltest.NATS{URL: r.url}.Connect(t))
	require.NoError(t, err)
	var accepted []string
	for i := range 5 {
		ref, err := client.Prompt(r.ctx, "", keel.Prompt{Text: strings.Repeat(fmt.Sprint(i), 40<<10)})
		if err != nil {
			break
		}
		accepted = append(accepted, ref.Run)
	}
	require.NotEmpty(t, accepted)
	assert.Equal(t, 1, r.exitCode(limited))
	lines := strings.Split(strings.TrimSpace(limited.stderr.String()), "\n")
	assert.Regexp(t, "^runtime: .*file too large", lines[len(lines)-1])

	r.serve()
	for _, run := range accepted {
		assert.Equal(t, events.StatusCompleted, r.collect(run).Ended().Status)
	}
}

func TestAFullStoreTakesPromptsAgainOnceASessionIsDeleted(t *testing.T) {
	r := newRig(t, config, echo)
	require.NoError(t, os.MkdirAll(filepath.Join(r.dir, ".keel"), 0o755))
	r.serve("--max-store", "2MB", "--sync", "1s")
	folder, err := os.Stat(filepath.Join(r.dir, ".keel"))
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o700), folder.Mode().Perm())

	keeltest.Eventually(t, "the store to fill", func() bool {
		answer, err := r.client.Ask(r.ctx, "", keel.Prompt{Session: "big", Text: strings.Repeat("word ", 8000)})
		if err == nil {
			require.Equal(t, events.StatusCompleted, answer.Status)
		} else {
			require.ErrorIs(t, err, keel.ErrFull)
		}
		return err != nil
	})
	_, complaint := r.do(1, "kctl", "ask", "hello")
	assert.Contains(t, complaint, "--max-store")
	findings, _ := r.do(1, "kctl", "doctor")
	assert.Regexp(t, "fail +space", findings)

	r.do(0, "kctl", "session", "delete", "big")
	keeltest.Eventually(t, "room", func() bool { _, err := r.client.Prompt(r.ctx, "", keel.Prompt{Text: "hello"}); return err == nil })
}
