package backup

import (
	"bytes"
	"crypto/rand"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
)

// interrupted is a file that calls a function once it has a copy of the archive's first volume.
type interrupted struct {
	bytes.Buffer
	meanwhile func()
}

func (f *interrupted) Write(p []byte) (int, error) {
	if bytes.Contains(f.Bytes(), []byte(bus.ArchiveStream+snapshotEntry)) {
		f.meanwhile()
	}
	return f.Buffer.Write(p)
}

func onNewServer(t *testing.T) (*bus.Bus, *keel.Client) {
	nc := keeltest.Server(t).Connect(t)
	b, err := bus.New(nc)
	require.NoError(t, err)
	client, err := keel.New(nc)
	require.NoError(t, err)
	return b, client
}

func TestASessionThatIsDeletedDuringABackupDoesNotComeBack(t *testing.T) {
	ctx := keeltest.Context(t)
	b, client := onNewServer(t)
	require.NoError(t, b.Store.Provision(ctx, 1))
	require.NoError(t, kv.New(b).Provision(ctx, 1))
	ann := events.Caller{Tenant: "acme", User: "ann"}
	for _, name := range []string{"deleted", "kept"} {
		var noise strings.Builder // So the zip's buffer cannot hold the volume.
		for noise.Len() < 32<<10 {
			noise.WriteString(rand.Text())
		}
		turn := kv.Turn{ID: "t", Messages: []events.Message{{Text: noise.String()}}}
		require.NoError(t, kv.New(b).CreateSession(ctx, ann.Owner().RefOf("default", name, "1"), []kv.Turn{turn}))
	}
	sealer := b.NewSealer()
	keeltest.Eventually(t, "the sessions to be sealed", func() bool {
		_, err := sealer.Pass(ctx, bus.SealPolicy{})
		require.NoError(t, err)
		info, err := b.Streams.Info(ctx, sessionStream)
		return err == nil && info.State.Msgs == 0
	})

	file := &interrupted{meanwhile: sync.OnceFunc(func() {
		assert.NoError(t, client.For(ann).DeleteSession(ctx, "default", "deleted"))
	})}
	_, err := Write(ctx, b, file)
	require.NoError(t, err)
	archive, err := Open(bytes.NewReader(file.Bytes()), int64(file.Len()))
	require.NoError(t, err)
	b, client = onNewServer(t)
	_, err = archive.Restore(ctx, b, 0)
	require.NoError(t, err)

	_, err = client.For(ann).Session(ctx, "default", "deleted")
	require.ErrorIs(t, err, keel.ErrUnknownSession)
	kept, err := client.For(ann).Session(ctx, "default", "kept")
	require.NoError(t, err)
	assert.Len(t, kept.Turns, 1)
}
