package keeltest

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/stretchr/testify/require"
)

// Configured starts a server as an operator would, from the text of a config file.
// It listens on a loopback port, and $STORE in the text is a folder for JetStream.
func Configured(t testing.TB, port int, config string) NATS {
	dir := StoreDir(t)
	config = strings.ReplaceAll(config, "$STORE", strconv.Quote(dir))
	path := filepath.Join(dir, "nats.conf")
	require.NoError(t, os.WriteFile(path, fmt.Appendf(nil, "listen: \"127.0.0.1:%d\"\n%s", port, config), 0o600))
	opts, err := server.ProcessConfigFile(path)
	require.NoError(t, err)
	opts.NoSigs, opts.NoLog = true, true
	s, err := server.NewServer(opts)
	require.NoError(t, err)
	s.Start()
	t.Cleanup(func() { s.Shutdown(); s.WaitForShutdown() })
	require.True(t, s.ReadyForConnections(Patience))
	return NATS{URL: fmt.Sprint("nats://127.0.0.1:", port), Replicas: 1}
}
