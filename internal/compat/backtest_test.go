package compat

import (
	"archive/zip"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/backtest"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/regress"
	"github.com/keel-agents/keel/kv"
)

func TestTheRunsOfAFormat1StoreCanBeBacktested(t *testing.T) {
	archive, err := zip.OpenReader("testdata/store-1.zip")
	require.NoError(t, err)
	defer archive.Close()
	dir := t.TempDir()
	require.NoError(t, os.CopyFS(dir, archive))
	onStore(t, filepath.Join(dir, "store"), func(b *bus.Bus) {
		client, err := keel.New(b.JetStream().Conn())
		require.NoError(t, err)
		store := kv.New(b)
		require.NoError(t, store.SaveBacktest(t.Context(), backtest.Report{ID: "bt_1"}))
		for _, persona := range []string{"", "Be kind."} {
			opts := shop("")
			for i := range opts.Agents {
				opts.Agents[i].Persona = persona
			}
			sources := config.Sources{Tools: opts.Tools, Providers: opts.Providers, Agents: opts.Agents}
			test := &regress.Backtest{}
			test.Candidate, err = config.LoadCandidate(sources)
			require.NoError(t, err)
			test.Models, err = config.LoadModels(sources, nil)
			require.NoError(t, err)
			tested := 0
			for result, err := range test.Run(t.Context(), regress.NewStored(client, store, "c").Runs(t.Context(), keel.Filter{}, func() {})) {
				require.NoError(t, err)
				tested++
				assert.Equal(t, backtest.Same, result.Outcome, "%s: %v %s", result.Input[:min(len(result.Input), 40)], result.Causes, result.Error)
				assert.Equal(t, persona != "", result.Paid.Input > 0, "the model is asked only if its request differs")
			}
			assert.Greater(t, tested, 3)
		}
	})
}
