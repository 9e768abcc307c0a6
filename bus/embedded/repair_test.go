package embedded_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus/embedded"
)

// open returns a server on a store, and a function that closes it.
func open(t *testing.T, dir string) (js jetstream.JetStream, closeServer func()) {
	s, err := embedded.Start(embedded.Options{Dir: dir})
	require.NoError(t, err)
	nc, err := s.Connect(nats.NoReconnect())
	require.NoError(t, err)
	js, err = jetstream.New(nc)
	require.NoError(t, err)
	return js, func() { nc.Close(); require.NoError(t, s.Close()) }
}

// storeWithStream returns a closed store, and the folder of its stream S, which has a message and a consumer C.
func storeWithStream(t *testing.T) (dir, stream string) {
	dir = t.TempDir()
	js, closeServer := open(t, dir)
	defer closeServer()
	s, err := js.CreateStream(t.Context(), jetstream.StreamConfig{Name: "S", AllowAtomicPublish: true})
	require.NoError(t, err)
	_, err = s.CreateConsumer(t.Context(), jetstream.ConsumerConfig{Durable: "C"})
	require.NoError(t, err)
	_, err = js.Publish(t.Context(), "S", nil)
	require.NoError(t, err)
	return dir, filepath.Join(dir, "jetstream", "$G", "streams", "S")
}

func TestAConfigThatWasWrittenWithoutItsChecksumIsRepaired(t *testing.T) {
	dir, stream := storeWithStream(t)
	streamSum, consumerSum := filepath.Join(stream, "meta.sum"), filepath.Join(stream, "obs", "C", "meta.sum")
	want, err := os.ReadFile(consumerSum)
	require.NoError(t, err)
	require.NoError(t, os.Remove(consumerSum))
	require.NoError(t, os.WriteFile(streamSum, []byte("of the config before"), 0o600))
	require.NoError(t, os.Chtimes(streamSum, time.Time{}, time.Now().Add(-time.Hour)))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "jetstream", "_test_123"), nil, 0o600))

	js, closeServer := open(t, dir)
	defer closeServer()
	s, err := js.Stream(t.Context(), "S")
	require.NoError(t, err)
	assert.EqualValues(t, 1, s.CachedInfo().State.Msgs)
	assert.Equal(t, 1, s.CachedInfo().State.Consumers)
	got, err := os.ReadFile(consumerSum)
	require.NoError(t, err)
	assert.Equal(t, want, got)
	assert.NoFileExists(t, filepath.Join(dir, "jetstream", "_test_123"))
}

func TestADamagedConfigGetsNoNewChecksum(t *testing.T) {
	dir, stream := storeWithStream(t)
	config := filepath.Join(stream, "meta.inf")
	require.NoError(t, os.WriteFile(config, []byte(`{"name":"S","storage":"file","max_age":1000000000}`), 0o600))
	require.NoError(t, os.Chtimes(config, time.Time{}, time.Now().Add(-time.Hour)))

	js, closeServer := open(t, dir)
	defer closeServer()
	_, err := js.Stream(t.Context(), "S")
	assert.ErrorIs(t, err, jetstream.ErrStreamNotFound)
}
