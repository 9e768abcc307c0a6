package embedded_test

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus/embedded"
)

// storeWithBucket returns a closed store whose bucket has the keys a, b and c, and the file that holds them.
func storeWithBucket(t *testing.T) (dir, block string) {
	dir = t.TempDir()
	js, closeServer := open(t, dir)
	defer closeServer()
	bucket, err := js.CreateKeyValue(t.Context(), jetstream.KeyValueConfig{Bucket: "KEEL_X"})
	require.NoError(t, err)
	for _, key := range []string{"a", "b", "c"} {
		_, err := bucket.Create(t.Context(), key, []byte(strings.Repeat(key, 2000)))
		require.NoError(t, err)
	}
	return dir, filepath.Join(dir, "jetstream", "$G", "streams", "KV_KEEL_X", "msgs", "1.blk")
}

// harm changes a block file, given the bytes from b's value on.
func harm(t *testing.T, block string, change func(value []byte)) {
	data, err := os.ReadFile(block)
	require.NoError(t, err)
	at := bytes.Index(data, []byte("bbbbbbbb"))
	require.Positive(t, at)
	change(data[at:])
	require.NoError(t, os.WriteFile(block, data, 0o600))
}

func flipBit(value []byte) { value[0] ^= 0x10 }

func TestACorruptRecordCostsNoOther(t *testing.T) {
	for _, stop := range []string{"closed", "killed"} {
		t.Run(stop, func(t *testing.T) {
			dir, block := storeWithBucket(t)
			harm(t, block, flipBit)
			if stop == "killed" {
				require.NoError(t, os.Remove(filepath.Join(filepath.Dir(block), "index.db")))
			}
			js, closeServer := open(t, dir)
			defer closeServer()
			bucket, err := js.KeyValue(t.Context(), "KEEL_X")
			require.NoError(t, err)
			for key, want := range map[string]string{"a": "aaaa", "b": "\xc1\xc1\xc1\xc1", "c": "cccc"} {
				entry, err := bucket.Get(t.Context(), key)
				require.NoError(t, err, key)
				assert.Equal(t, want, string(entry.Value()[:4]))
				_, err = bucket.Update(t.Context(), key, []byte("new"), entry.Revision())
				require.NoError(t, err, key)
			}
		})
	}
}

func TestAFlippedBitOfALengthSequenceOrSubjectIsRestored(t *testing.T) {
	dir, block := storeWithBucket(t)
	want, err := os.ReadFile(block)
	require.NoError(t, err)
	const subject, fixedFields = "$KV.KEEL_X.b", 22
	start := bytes.Index(want, []byte(subject)) - fixedFields
	for i := range fixedFields + len(subject) {
		flipped := bytes.Clone(want)
		flipped[start+i] ^= 0x80
		require.NoError(t, os.WriteFile(block, flipped, 0o600))
		s, err := embedded.Start(embedded.Options{Dir: dir, Sync: time.Minute})
		require.NoError(t, err)
		require.NoError(t, s.Close())
		require.Equal(t, []embedded.CorruptRecord{{Stream: "KV_KEEL_X", Seq: 2, Subject: subject, Restored: true}}, s.Scrubbed(), "byte %d", i)
		got, err := os.ReadFile(block)
		require.NoError(t, err)
		require.Equal(t, want, got, "byte %d", i)
	}
}

func TestAKeyWhoseSubjectWasGarbledKeepsItsNextValue(t *testing.T) {
	dir, block := storeWithBucket(t)
	data, err := os.ReadFile(block)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(block, bytes.Replace(data, []byte("KEEL_X.b"), []byte("KEEL_X.y"), 1), 0o600))
	js, closeServer := open(t, dir)
	defer closeServer()
	bucket, err := js.KeyValue(t.Context(), "KEEL_X")
	require.NoError(t, err)
	_, err = bucket.Put(t.Context(), "b", []byte("new"))
	require.NoError(t, err)
	entry, err := bucket.Get(t.Context(), "b")
	require.NoError(t, err)
	assert.Equal(t, "new", string(entry.Value()))
}

func TestOnlyACorruptRecordIsOverwritten(t *testing.T) {
	for name, change := range map[string]func([]byte){
		"a healthy store":            func([]byte) {},
		"a write that was torn":      func(value []byte) { clear(value[:1024]) },
		"damage to the next as well": func(value []byte) { flipBit(value); flipBit(value[3000:]) },
	} {
		t.Run(name, func(t *testing.T) {
			dir, block := storeWithBucket(t)
			harm(t, block, change)
			before, err := os.ReadFile(block)
			require.NoError(t, err)
			s, err := embedded.Start(embedded.Options{Dir: dir})
			require.NoError(t, err)
			require.NoError(t, s.Close())
			after, err := os.ReadFile(block)
			require.NoError(t, err)
			assert.Empty(t, s.Scrubbed())
			assert.Equal(t, before, after)
		})
	}
}

func TestARecordThatGoesBadUnderARunningServerStopsNothing(t *testing.T) {
	dir, block := storeWithBucket(t)
	failed := make(chan error, 1)
	s, err := embedded.Start(embedded.Options{Dir: dir, OnFailure: func(err error) { failed <- err }})
	require.NoError(t, err)
	defer func() { require.NoError(t, s.Close()) }()
	harm(t, block, flipBit) // The server has not read the block yet.
	nc, err := s.Connect(nats.ReconnectWait(10*time.Millisecond), nats.MaxReconnects(-1))
	require.NoError(t, err)
	defer nc.Close()
	js, err := jetstream.New(nc)
	require.NoError(t, err)

	require.Eventually(t, func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := js.Publish(ctx, "$KV.KEEL_X.b", []byte("new"))
		return err == nil
	}, 20*time.Second, 10*time.Millisecond)
	bucket, err := js.KeyValue(t.Context(), "KEEL_X")
	require.NoError(t, err)
	keys, err := bucket.Keys(t.Context())
	require.NoError(t, err)
	assert.Equal(t, []string{"a", "b", "c"}, keys)
	assert.Positive(t, nc.Stats().Reconnects)
	assert.Empty(t, failed)
}

func TestTheDirectoryAndTheNewestVolumeAreScrubbed(t *testing.T) {
	dir, streams := t.TempDir(), []string{"KEEL_ARCHIVE", "KEEL_ARCHIVE_2", "KEEL_DIRECTORY"}
	js, closeServer := open(t, dir)
	for _, name := range streams {
		_, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: name})
		require.NoError(t, err)
		for _, letter := range []string{"a", "b", "c"} {
			_, err := js.Publish(t.Context(), name, []byte(strings.Repeat(letter, 2000)))
			require.NoError(t, err)
		}
	}
	closeServer()
	for _, name := range streams {
		harm(t, filepath.Join(dir, "jetstream", "$G", "streams", name, "msgs", "1.blk"), flipBit)
	}

	s, err := embedded.Start(embedded.Options{Dir: dir})
	require.NoError(t, err)
	require.NoError(t, s.Close())
	assert.Equal(t, []embedded.CorruptRecord{
		{Stream: streams[1], Seq: 2, Subject: streams[1]}, {Stream: streams[2], Seq: 2, Subject: streams[2]},
	}, s.Scrubbed())
}
