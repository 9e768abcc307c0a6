package embedded_test

import (
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus/embedded"
)

func TestAStoreHasOneServerAtATime(t *testing.T) {
	opts := embedded.Options{Dir: t.TempDir()}
	first, err := embedded.Start(opts)
	require.NoError(t, err)
	assert.Empty(t, first.URL())
	_, err = embedded.Start(opts)
	require.ErrorIs(t, err, embedded.ErrLocked)

	require.NoError(t, first.Close())
	second, err := embedded.Start(opts)
	require.NoError(t, err)
	require.NoError(t, second.Close())
}

func TestListening(t *testing.T) {
	s, err := embedded.Start(embedded.Options{Dir: t.TempDir(), Listen: "127.0.0.1:0", Token: "secret"})
	require.NoError(t, err)
	defer s.Close()
	_, err = nats.Connect(s.URL())
	require.ErrorIs(t, err, nats.ErrAuthorization)
	nc, err := s.Connect()
	require.NoError(t, err)
	defer nc.Close()
	assert.EqualValues(t, 8<<20, nc.MaxPayload())

	for listen, want := range map[string]error{
		strings.TrimPrefix(s.URL(), "nats://"): embedded.ErrListen, "4222": embedded.ErrListen, "192.0.2.1:0": embedded.ErrNeedsToken,
	} {
		_, err = embedded.Start(embedded.Options{Dir: t.TempDir(), Listen: listen})
		assert.ErrorIs(t, err, want, listen)
	}
}
