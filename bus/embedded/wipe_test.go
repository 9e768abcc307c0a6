package embedded

import (
	"bytes"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
)

func TestWipeOverwritesRemovedMessagesAndKeepsTheRest(t *testing.T) {
	ctx, dir := t.Context(), t.TempDir()
	var warnings bytes.Buffer
	var s *Server
	var js jetstream.JetStream
	open := func() {
		var err error
		s, err = Start(Options{Dir: dir, Sync: time.Hour, Logger: slog.New(slog.NewTextHandler(&warnings, &slog.HandlerOptions{Level: slog.LevelWarn}))})
		require.NoError(t, err)
		nc, err := s.Connect(bus.StayConnected)
		require.NoError(t, err)
		t.Cleanup(nc.Close)
		js, err = jetstream.New(nc)
		require.NoError(t, err)
	}
	onDisk := func(marker string) (found bool) {
		require.NoError(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
			data, _ := os.ReadFile(path) // A folder has none.
			found = found || bytes.Contains(data, []byte(marker))
			return err
		}))
		return found
	}
	open()
	// The limit makes the blocks small.
	stream, err := js.CreateStream(ctx, jetstream.StreamConfig{Name: "KEEL_TEST", Subjects: []string{"t.>"}, MaxMsgsPerSubject: 1, MaxBytes: 120_000})
	require.NoError(t, err)
	put := func(subject, text string) uint64 {
		ack, err := js.Publish(ctx, subject, []byte(text+strings.Repeat(".", 600)), jetstream.WithMsgID(subject+text))
		require.NoError(t, err)
		return ack.Sequence
	}
	require.NoError(t, stream.Purge(ctx, jetstream.WithPurgeSequence(put("t.first", "SECRET trimmed")+1)))
	want := map[uint64]string{}
	for i := range 40 {
		put(fmt.Sprint("t.kept.", i), "SECRET replaced")
		put(fmt.Sprint("t.SECRET.", i), "purged")
		want[put(fmt.Sprint("t.kept.", i), "kept")] = fmt.Sprint("t.kept.", i)
	}
	require.NoError(t, stream.Purge(ctx, jetstream.WithPurgeSubject("t.SECRET.*")))
	require.NoError(t, stream.DeleteMsg(ctx, put("t.deleted", "SECRET deleted")))
	require.True(t, onDisk("SECRET"))

	// A kill after only the first block was replaced.
	w := &wipe{staging: filepath.Join(accountPath(dir), stagingDir), blocks: map[string]wipedBlock{}}
	w.streams, err = s.removedMessages(ctx)
	require.NoError(t, err)
	done, err := w.prepare(ctx, 0)
	require.NoError(t, err)
	require.False(t, done)
	require.NoError(t, s.Close())
	require.NoError(t, w.commit(false))
	open()

	unreadable, err := s.Wipe(ctx)
	require.NoError(t, err)
	assert.Empty(t, unreadable)
	assert.False(t, onDisk("SECRET"))

	for _, withIndex := range []bool{true, false} {
		require.NoError(t, s.Close())
		assert.Empty(t, warnings.String(), "the server's index must still fit")
		if !withIndex {
			require.NoError(t, os.Remove(filepath.Join(streamsPath(dir), "KEEL_TEST", blocksDir, indexFile)))
		}
		open()
		stream, err := js.Stream(ctx, "KEEL_TEST")
		require.NoError(t, err)
		assert.EqualValues(t, len(want), stream.CachedInfo().State.Msgs)
		last := stream.CachedInfo().State.LastSeq
		for seq, subject := range want {
			msg, err := stream.GetMsg(ctx, seq)
			require.NoError(t, err)
			assert.Equal(t, subject, msg.Subject)
		}
		subject := fmt.Sprint("t.later.", withIndex)
		want[last+1] = subject
		assert.Equal(t, last+1, put(subject, "kept"))
	}
	require.NoError(t, s.Close())
}
