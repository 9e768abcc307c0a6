package shell

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAHomeExpiresOnlyWhenIdle(t *testing.T) {
	h := newHomes(t.TempDir())
	defer h.close()
	key := sessionKey{"agent", "session"}
	dir, release, err := h.acquire(key.agent, key.session)
	require.NoError(t, err)

	h.expire(key, h.sessions[key])
	assert.DirExists(t, dir)
	release()
	h.expire(key, h.sessions[key])
	assert.NoDirExists(t, dir)
	assert.Empty(t, h.sessions)
}
