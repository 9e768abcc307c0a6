package host_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestTheIndexGivesWayOnANearlyFullDisk(t *testing.T) {
	onSmallDisk(t, "size=64m", func(d *smallDisk) {
		t := d.t
		d.start()
		isReady := func() bool { return d.host.IndexStatus().Ready }
		found := func() int {
			total, err := d.host.Client().Total(d.ctx, keel.Filter{Search: "parcel"})
			require.NoError(t, err)
			return total.Runs
		}
		keeltest.Eventually(t, "the index to be ready", isReady)
		d.fill(16 * megabyte)
		keeltest.Eventually(t, "its file to go", func() bool {
			_, err := os.Stat(filepath.Join(d.dir, "store", "keel-index", "runs-0.db"))
			return os.IsNotExist(err)
		})
		var err error
		keeltest.Eventually(t, "the inbox to open, if it saw the moment at which fill had all of the disk", func() bool {
			_, err = d.host.Client().Ask(d.ctx, "", keel.Prompt{Text: "Where is my parcel?"})
			return !errors.Is(err, keel.ErrFull)
		})
		require.NoError(t, err)
		assert.Equal(t, 1, found())

		require.NoError(t, os.Remove(d.fillerPath()))
		keeltest.Eventually(t, "it to be built again", isReady)
		assert.Equal(t, 1, found())
	})
}
