package bus_test

import (
	"fmt"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
)

func (a archived) volumes() []string {
	names, err := a.Archive.Volumes(a.t.Context())
	require.NoError(a.t, err)
	return names
}

func TestAVolumeThatWasEmptiedIsDeleted(t *testing.T) {
	a := embeddedArchive(t)
	a.LimitVolumes(1)
	for i := range 3 {
		a.writer(fmt.Sprint("r", i)).append(events.RunStarted{}, events.RunEnded{})
		a.sealAll()
	}
	require.Equal(t, []string{"KEEL_ARCHIVE", "KEEL_ARCHIVE_1", "KEEL_ARCHIVE_2", "KEEL_ARCHIVE_3"}, a.volumes())
	for _, run := range []string{"r0", "r1"} {
		require.NoError(t, a.Runs.Erase(t.Context(), run, 0))
	}
	require.NoError(t, a.Sessions.Erase(t.Context(), theSession, 0))

	a.sealer = a.NewSealer()
	a.pass()
	assert.Equal(t, []string{"KEEL_ARCHIVE", "KEEL_ARCHIVE_2", "KEEL_ARCHIVE_3"}, a.volumes())
	assert.Equal(t, []string{"r2"}, a.starts("", ""))
	history, err := keeltest.Items(a.Runs.History(t.Context(), bus.Msg{}))
	require.NoError(t, err)
	assert.Len(t, history, 2)
	require.NoError(t, a.Archive.Realign(t.Context()))
	reports, err := a.Damage.List(t.Context())
	require.NoError(t, err)
	assert.Empty(t, reports)
}

func TestAHoldKeepsBothStreamsFromBeingTrimmed(t *testing.T) {
	onEveryServer(t, func(t *testing.T, a archived) {
		release, err := a.Archive.Hold(keeltest.Context(t))
		require.NoError(t, err)
		a.writer("r").append(events.RunStarted{}, events.RunEnded{})
		require.NoError(t, kv.New(a.Bus).SaveHead(t.Context(), theSession, &kv.Head{}))
		keeltest.Eventually(t, "both to be sealed", func() bool { a.pass(); return a.held(bus.ArchiveStream) >= 2 })
		for range 3 {
			a.pass()
		}
		assert.EqualValues(t, 2, a.held(bus.RunStream))
		assert.EqualValues(t, 1, a.held(sessionStream))
		require.NoError(t, release())
		a.sealAll()
		assert.ErrorContains(t, release(), "try again", "a hold that has lapsed says so")
	})
}

func TestARestoreDropsAVolumeThatItsDirectoryDoesNotKnow(t *testing.T) {
	a := embeddedArchive(t)
	a.writer("r").append(events.RunStarted{}, events.RunEnded{})
	a.sealAll()
	require.NoError(t, a.Store.EnsureStream(t.Context(), jetstream.StreamConfig{Name: "KEEL_ARCHIVE_1", Subjects: []string{"keel.archive.1.>"}}))
	require.NoError(t, a.Archive.Restored(t.Context()))
	assert.Equal(t, []string{"KEEL_ARCHIVE"}, a.volumes())
	assert.Len(t, a.log("r"), 2)
}
