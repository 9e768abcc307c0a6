package bus_test

import (
	"bytes"
	"sync"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/keeltest"
)

const blobStream = "OBJ_KEEL_BLOBS"

// chunked returns how many payloads have chunks in the object store, with a name or without.
func chunked(t *testing.T, js jetstream.JetStream) int {
	stream, err := js.Stream(t.Context(), blobStream)
	require.NoError(t, err)
	info, err := stream.Info(t.Context(), jetstream.WithSubjectFilter("$O.KEEL_BLOBS.C.>"))
	require.NoError(t, err)
	return len(info.State.Subjects)
}

func withBlobs(t *testing.T, test func(*testing.T, *bus.Blobs, jetstream.JetStream)) {
	keeltest.OnBoth(t, func(t *testing.T, server keeltest.NATS) {
		js, err := jetstream.New(server.Connect(t))
		require.NoError(t, err)
		test(t, provisioned(t, server).Blobs, js)
	})
}

// A store that is nearly full refuses a payload's chunks, and still takes its name.
func TestAPayloadThatWasRefusedIsStoredWholeWhenRepeated(t *testing.T) {
	withBlobs(t, func(t *testing.T, blobs *bus.Blobs, js jetstream.JetStream) {
		ctx, payload := keeltest.Context(t), bytes.Repeat([]byte("word "), 20_000)
		limit := func(size int32) {
			stream, err := js.Stream(ctx, blobStream)
			require.NoError(t, err)
			config := stream.CachedInfo().Config
			config.MaxMsgSize = size
			_, err = js.UpdateStream(ctx, config)
			require.NoError(t, err)
		}
		limit(4096)
		_, err := blobs.Put(ctx, theSession, payload)
		require.Error(t, err)
		names, err := blobs.List(ctx, theSession)
		require.NoError(t, err)
		require.Empty(t, names)

		limit(-1)
		ref, err := blobs.Put(ctx, theSession, payload)
		require.NoError(t, err)
		stored, err := blobs.Get(ctx, ref)
		require.NoError(t, err)
		assert.Equal(t, payload, stored)
	})
}

func TestAPayloadThatSeveralStoreAtOnceGoesWithOneDelete(t *testing.T) {
	withBlobs(t, func(t *testing.T, blobs *bus.Blobs, js jetstream.JetStream) {
		ctx, payload := keeltest.Context(t), bytes.Repeat([]byte("word "), 60_000)
		for range 2 { // The second time, its name has a delete marker.
			var workers sync.WaitGroup
			for range 4 {
				workers.Go(func() {
					ref, err := blobs.Put(ctx, theSession, payload)
					if assert.NoError(t, err) {
						stored, err := blobs.Get(ctx, ref)
						assert.NoError(t, err)
						assert.True(t, bytes.Equal(payload, stored))
					}
				})
			}
			workers.Wait()
			names, err := blobs.List(ctx, theSession)
			require.NoError(t, err)
			require.Len(t, names, 1)
			require.NoError(t, blobs.Remove(ctx, names))
			require.Zero(t, chunked(t, js))
		}
	})
}

func TestChunksWithNoNameAreRemovedOnceNobodyCanBeWritingThem(t *testing.T) {
	withBlobs(t, func(t *testing.T, blobs *bus.Blobs, js jetstream.JetStream) {
		ctx := keeltest.Context(t)
		ref, err := blobs.Put(ctx, theSession, []byte("kept"))
		require.NoError(t, err)
		_, err = js.Publish(ctx, "$O.KEEL_BLOBS.C.killed", []byte("left"))
		require.NoError(t, err)

		require.NoError(t, blobs.RemoveUnfinished(ctx))
		assert.Equal(t, 2, chunked(t, js))
		require.NoError(t, blobs.RemoveUnfinishedAfter(ctx, 0))
		assert.Equal(t, 1, chunked(t, js))
		stored, err := blobs.Get(ctx, ref)
		require.NoError(t, err)
		assert.Equal(t, "kept", string(stored))
	})
}
