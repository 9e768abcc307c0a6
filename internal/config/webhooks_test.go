package config_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/config"
)

func TestAWebhooksSecretIsWrittenOutOrAVariable(t *testing.T) {
	for _, secret := range []string{"hush", "${HOOK}"} {
		path := filepath.Join(t.TempDir(), "keel.yaml")
		require.NoError(t, os.WriteFile(path, []byte("webhooks:\n  a:\n    secret: "+secret), 0o600))
		file, err := config.Load(path, config.Env{"HOOK": "hush"})
		require.NoError(t, err)
		assert.Equal(t, "hush", file.Webhooks["a"].Secret)
	}
}
