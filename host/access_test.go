package host_test

import (
	"bytes"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/host/hosttest"
)

func statusOfRuns(t *testing.T, url, token string) int {
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url+"/v1/runs", nil)
	require.NoError(t, err)
	req.Header.Set("Authorization", "Bearer "+token)
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	return resp.StatusCode
}

func connectError(url, token string) error {
	nc, err := nats.Connect(url, nats.Token(token), nats.Timeout(time.Minute))
	nc.Close()
	return err
}

func TestAHostsPortsAskForATokenThatLasts(t *testing.T) {
	t.Parallel()
	var log bytes.Buffer
	opts := host.Options{
		Data: t.TempDir(), Listen: "127.0.0.1:0", HTTP: "127.0.0.1:0",
		Logger: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug})),
	}
	h := hosttest.Start(t, opts)
	token := h.Token()
	assert.ErrorIs(t, connectError(h.URL(), ""), nats.ErrAuthorization)
	assert.NoError(t, connectError(h.URL(), token))
	assert.Equal(t, http.StatusUnauthorized, statusOfRuns(t, h.HTTPURL(), ""))
	assert.Equal(t, http.StatusOK, statusOfRuns(t, h.HTTPURL(), h.HTTPToken()))
	require.NoError(t, h.Close())
	assert.NotContains(t, log.String(), token)
	if info, err := os.Stat(filepath.Join(opts.Data, "token")); assert.NoError(t, err) && runtime.GOOS != "windows" {
		assert.EqualValues(t, 0o600, info.Mode().Perm())
	}

	opts.Logger = nil
	assert.Equal(t, token, hosttest.Start(t, opts).Token())
	opts.Data = t.TempDir()
	assert.NotEqual(t, token, hosttest.Start(t, opts).Token())
}

func TestGivingOneTokenLeavesNoOtherDoorOpen(t *testing.T) {
	t.Parallel()
	h := hosttest.Start(t, host.Options{Listen: "127.0.0.1:0", HTTP: "127.0.0.1:0", Token: "for-nats"})
	assert.NoError(t, connectError(h.URL(), "for-nats"))
	assert.Equal(t, http.StatusUnauthorized, statusOfRuns(t, h.HTTPURL(), ""))

	h = hosttest.Start(t, host.Options{Listen: "127.0.0.1:0", HTTP: "127.0.0.1:0", HTTPToken: "for-http"})
	assert.Equal(t, http.StatusOK, statusOfRuns(t, h.HTTPURL(), "for-http"))
	assert.ErrorIs(t, connectError(h.URL(), ""), nats.ErrAuthorization)
	assert.ErrorIs(t, connectError(h.URL(), "for-http"), nats.ErrAuthorization)
}

func TestAHandlerOnTheProgramsOwnServerAsksForTheToken(t *testing.T) {
	t.Parallel()
	h := hosttest.Start(t, host.Options{})
	server := httptest.NewServer(h.Handler())
	defer server.Close()
	assert.Equal(t, http.StatusUnauthorized, statusOfRuns(t, server.URL, ""))
	assert.Equal(t, http.StatusOK, statusOfRuns(t, server.URL, h.HTTPToken()))
}

func TestAnOpenHostIsOnlyForLoopback(t *testing.T) {
	t.Parallel()
	h := hosttest.Start(t, host.Options{Listen: "127.0.0.1:0", HTTP: "127.0.0.1:0", Open: true})
	assert.NoError(t, connectError(h.URL(), ""))
	assert.Equal(t, http.StatusOK, statusOfRuns(t, h.HTTPURL(), ""))
	for _, opts := range []host.Options{{Listen: "0.0.0.0:0"}, {HTTP: ":0"}} {
		opts.Data, opts.Open = t.TempDir(), true
		_, err := host.Start(t.Context(), opts)
		assert.ErrorContains(t, err, "needs a token")
	}
}
