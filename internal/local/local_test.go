package local_test

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/local"
)

func newUser(t *testing.T) (dir string) {
	for _, name := range []string{"HOME", "XDG_CONFIG_HOME", "AppData"} {
		t.Setenv(name, t.TempDir())
	}
	dir, err := local.Dir()
	require.NoError(t, err)
	return dir
}

// greetingTo returns what a client says first to a server that asks for credentials.
func greetingTo(t *testing.T, listener net.Listener, url string, options ...nats.Option) string {
	heard := make(chan string, 1)
	go func() {
		conn, err := listener.Accept()
		if !assert.NoError(t, err) {
			heard <- ""
			return
		}
		defer conn.Close()
		fmt.Fprint(conn, "INFO {\"auth_required\":true}\r\n")
		line, _ := bufio.NewReader(conn).ReadString('\n')
		heard <- line
	}()
	_, err := nats.Connect(url, append(options, local.Authenticate(url))...)
	require.Error(t, err)
	greeting := <-heard
	require.Contains(t, greeting, "CONNECT")
	return greeting
}

func TestATokenGoesOnlyToItsOwnLiveRuntime(t *testing.T) {
	dir := newUser(t)
	listen := func() net.Listener {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		return listener
	}
	own, other := listen(), listen()
	url := own.Addr().String()
	registration, err := local.Register(local.Runtime{NATS: url, Embedded: true, Token: "s3cret"})
	require.NoError(t, err)

	assert.Contains(t, greetingTo(t, own, url), "s3cret")
	assert.NotContains(t, greetingTo(t, other, other.Addr().String()), "s3cret")
	assert.Contains(t, greetingTo(t, own, url, nats.Token("given")), "given")
	assert.Contains(t, greetingTo(t, own, "nats://given@"+url), "given")

	// A kill leaves the file, and frees the lock.
	files, err := filepath.Glob(filepath.Join(dir, "running", "*.json"))
	require.NoError(t, err)
	left, err := os.ReadFile(files[0])
	require.NoError(t, err)
	require.NoError(t, registration.Close())
	require.NoError(t, os.WriteFile(files[0], left, 0o600))
	assert.NotContains(t, greetingTo(t, own, url), "s3cret")
	entries, err := os.ReadDir(filepath.Join(dir, "running"))
	require.NoError(t, err)
	assert.Empty(t, entries)
}

func TestAListenerServesOnlyItsOwnAddresses(t *testing.T) {
	assert.True(t, local.Serves("127.0.0.1:4222", "127.0.0.1:4222"))
	assert.True(t, local.Serves("[::]:4222", "127.0.0.1:4222"))
	assert.False(t, local.Serves("127.0.0.1:4222", "[::1]:4222"))
	assert.False(t, local.Serves("127.0.0.1:4222", "127.0.0.1:4223"))
	assert.False(t, local.Serves("[::]:4222", "192.0.2.1:4222"))
	assert.False(t, local.Serves("", ""))
}

func TestATokenThatAnEditorSavedIsRead(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, local.TokenFile), []byte("mine\r\n"), 0o600))
	token, saved, err := local.LoadToken(dir)
	require.NoError(t, err)
	assert.True(t, saved)
	assert.Equal(t, "mine", token)
}

func TestAMalformedURLIsNotQuoted(t *testing.T) {
	_, err := local.Connect("nats://s3cret %@127.0.0.1:1")
	require.ErrorIs(t, err, local.ErrBadURL)
	assert.NotContains(t, err.Error(), "s3cret")
}
