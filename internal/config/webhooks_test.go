package config_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/config"
)

func TestAWebhooksSecretCountsIfItIsWrittenOut(t *testing.T) {
	for secret, want := range map[string]bool{"hush": true, "${HOOK}": false} {
		path := filepath.Join(t.TempDir(), "keel.yaml")
		require.NoError(t, os.WriteFile(path, []byte("webhooks:\n  a:\n    secret: "+secret), 0o600))
		file, err := config.Load(path, config.Env{"HOOK": "hush"})
		require.NoError(t, err)
		assert.Equal(t, "hush", file.Webhooks["a"].Secret)
		assert.Equal(t, want, file.HoldsSecret, secret)
	}
}
