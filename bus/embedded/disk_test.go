package embedded

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// It also tells of a version of the server that stages its batches elsewhere.
func TestABatchUsesThePreparedFolderAndOneCutShortLeavesItsPrefix(t *testing.T) {
	dir := t.TempDir()
	open := func() (*Server, *nats.Conn, jetstream.Stream) {
		s, err := Start(Options{Dir: dir})
		require.NoError(t, err)
		nc, err := s.Connect(nats.NoReconnect())
		require.NoError(t, err)
		js, err := jetstream.New(nc)
		require.NoError(t, err)
		stream, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "S", AllowAtomicPublish: true})
		require.NoError(t, err)
		return s, nc, stream
	}

	s, nc, _ := open()
	s.disk.Stage("S", "b")
	for n := 1; n <= 4; n++ {
		header := nats.Header{"Nats-Batch-Id": {"b"}, "Nats-Batch-Sequence": {fmt.Sprint(n)}}
		if n == 4 {
			staged := subdirs(filepath.Join(streamsPath(dir), "S", batchesDir))
			require.Len(t, staged, 1)
			assert.DirExists(t, filepath.Join(staged[0], blocksDir))
			assert.NoFileExists(t, filepath.Join(staged[0], "meta.sum"), "the server has flushed a config of its own")
			header.Set("Nats-Batch-Commit", "1")
		}
		_, err := nc.RequestMsg(&nats.Msg{Subject: "S", Header: header, Data: make([]byte, 1000)}, time.Minute)
		require.NoError(t, err)
	}
	require.NoError(t, s.Close())

	messages := filepath.Join(streamsPath(dir), "S", blocksDir)
	require.NoError(t, os.Truncate(filepath.Join(messages, "1.blk"), 2500))
	require.NoError(t, os.Remove(filepath.Join(messages, "index.db")))
	s, _, stream := open()
	defer s.Close()
	assert.EqualValues(t, 2, stream.CachedInfo().State.Msgs)
}
