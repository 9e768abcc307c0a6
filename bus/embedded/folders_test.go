//go:build unix

package embedded

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestChangedFoldersAreFoundWithAndWithoutANotifier(t *testing.T) {
	refused := newNotifier()
	refused.close()
	for name, n := range map[string]*notifier{"notified": newNotifier(), "polled": refused} {
		t.Run(name, func(t *testing.T) {
			root := t.TempDir()
			f := watchFolders(root, n)
			defer f.close()
			blocks := filepath.Join(root, "S", blocksDir)
			// The second time, the folder has the name of one that was watched.
			for range 2 {
				require.NoError(t, os.RemoveAll(filepath.Dir(blocks)))
				require.NoError(t, os.MkdirAll(blocks, 0o700))
				require.NoError(t, f.flush())
				require.NoError(t, os.WriteFile(filepath.Join(blocks, "2.blk"), nil, 0o600))
				assert.Contains(t, f.changed(), blocks)
			}
		})
	}
}
