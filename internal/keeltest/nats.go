package keeltest

import (
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/internal/local"
)

// NATS is a server or a cluster on loopback.
type NATS struct {
	URL      string
	Replicas int
}

// Server starts one server.
func Server(t testing.TB) NATS {
	s, err := embedded.Start(embedded.Options{Dir: StoreDir(t), Listen: "127.0.0.1:0", Sync: time.Minute, Shared: true})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return NATS{URL: s.URL(), Replicas: 1}
}

// Cluster starts three servers, and waits until they have a leader.
func Cluster(t testing.TB) NATS {
	ports := []int{FreePort(t), FreePort(t), FreePort(t)}
	routes := server.RoutesFromStr(fmt.Sprintf("nats://127.0.0.1:%d,nats://127.0.0.1:%d,nats://127.0.0.1:%d", ports[0], ports[1], ports[2]))
	var servers []*server.Server
	var urls []string
	for i, port := range ports {
		s, err := server.NewServer(&server.Options{
			ServerName: fmt.Sprint("n", i), Host: "127.0.0.1", Port: server.RANDOM_PORT, JetStream: true, StoreDir: StoreDir(t),
			Cluster: server.ClusterOpts{Name: "test", Host: "127.0.0.1", Port: port}, Routes: routes, NoSigs: true, NoLog: true,
		})
		require.NoError(t, err)
		s.Start()
		t.Cleanup(func() { s.Shutdown(); s.WaitForShutdown() })
		require.True(t, s.ReadyForConnections(Patience))
		servers, urls = append(servers, s), append(urls, s.ClientURL())
	}
	Eventually(t, "a leader that knows its peers", func() bool {
		known := 0
		for _, s := range servers {
			known += len(s.JetStreamClusterPeers())
			if !s.JetStreamIsCurrent() {
				return false
			}
		}
		return known == len(servers)
	})
	return NATS{URL: strings.Join(urls, ","), Replicas: len(servers)}
}

// OnBoth runs a test on one server and on a cluster, where some faults only show.
func OnBoth(t *testing.T, test func(*testing.T, NATS)) {
	t.Run("one server", func(t *testing.T) { test(t, Server(t)) })
	t.Run("three servers", func(t *testing.T) { test(t, Cluster(t)) })
}

// Connect returns a connection that lasts as long as the test.
func (n NATS) Connect(t testing.TB) *nats.Conn {
	nc, err := nats.Connect(n.URL, nats.MaxReconnects(-1), nats.ReconnectWait(20*time.Millisecond),
		nats.ErrorHandler(func(*nats.Conn, *nats.Subscription, error) {}), local.Authenticate(n.URL))
	require.NoError(t, err)
	t.Cleanup(nc.Close)
	return nc
}

// FreePort returns a loopback port that nothing listens on. It is below the range
// that the system hands out, so it stays free while a server restarts.
func FreePort(t testing.TB) int {
	for range 100 {
		port := 10_000 + rand.IntN(22_000)
		if listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port)); err == nil {
			require.NoError(t, listener.Close())
			return port
		}
	}
	require.FailNow(t, "no port is free")
	return 0
}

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

// AwaitSealed waits until all runs and sessions are only in the archive. A runtime must be sealing them.
func AwaitSealed(t testing.TB, nc *nats.Conn) {
	t.Helper()
	js, err := jetstream.New(nc)
	require.NoError(t, err)
	Eventually(t, "the log and the sessions to be sealed and trimmed", func() bool {
		for _, name := range []string{"KEEL_RUNS", "KV_KEEL_SESSIONS"} {
			stream, err := js.Stream(t.Context(), name)
			if err != nil || stream.CachedInfo().State.Msgs > 0 {
				return false
			}
		}
		return true
	})
}
