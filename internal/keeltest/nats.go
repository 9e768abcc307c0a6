// Package keeltest has the real parts that Keel's tests share: NATS servers, a
// model server, and checks of what every log and history must be.
package keeltest

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/internal/local"
)

// Patience is how long a test waits for something that should happen at once.
const Patience = 60 * time.Second

// Context ends with the test, or when patience does.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	t.Cleanup(cancel)
	return ctx
}

// Heavy marks a test of large volumes. -short skips it, as under the race detector, which is too slow for it.
func Heavy(t testing.TB) {
	if testing.Short() {
		t.Skip("it moves large volumes, and runs without -short")
	}
}

// Eventually waits for a condition.
func Eventually(t testing.TB, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !condition(); time.Sleep(10 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "still waiting for %s", what)
	}
}

// Receive waits for a value.
func Receive[T any](t testing.TB, what string, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(Patience):
		require.FailNow(t, "still waiting for "+what)
	}
	return value
}

// NATS is a server or a cluster on loopback.
type NATS struct {
	URL      string
	Replicas int
}

// StoreDir is [testing.TB.TempDir] for a store, in [MemoryRoot]. A new store creates and flushes hundreds
// of files, which on a disk is half of a short test's CPU time. A benchmark gets a folder on the disk.
func StoreDir(t testing.TB) string {
	if _, measuring := t.(*testing.B); measuring {
		return t.TempDir()
	}
	dir, err := os.MkdirTemp(MemoryRoot(), "keel-test")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
	return dir
}

// Server starts one server.
func Server(t testing.TB) NATS {
	s, err := embedded.Start(embedded.Options{Dir: StoreDir(t), Listen: "127.0.0.1:0", Sync: time.Minute})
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
			if known += len(s.JetStreamClusterPeers()); !s.JetStreamIsCurrent() {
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
