package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAKeyFileIsReadHoweverItWasSaved(t *testing.T) {
	path := filepath.Join(t.TempDir(), "key")
	read := func(content string) (string, error) {
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		return readKey(path)
	}
	for _, content := range []string{"key\n", "\ufeffkey\r\n", "\xff\xfek\x00e\x00y\x00"} {
		key, err := read(content)
		require.NoError(t, err)
		assert.Equal(t, "key", key)
	}
	for _, content := range []string{"", "hunter2\nhunter2", strings.Repeat("hunter2", maxKeyFile)} {
		_, err := read(content)
		require.ErrorContains(t, err, path)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}
