// Package embedded runs a NATS server with JetStream inside the process.
package embedded

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/gofrs/flock"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/internal/bus"
)

// Errors that a different option can mend.
var (
	ErrLocked     = errors.New("the store is in use by another process")
	ErrListen     = errors.New("cannot listen")
	ErrNeedsToken = errors.New("an address that is not loopback needs a token")
)

const maxPayload = 8 << 20

// Options configures a [Server].
type Options struct {
	// Dir is the store. It is created if it is missing.
	Dir string
	// Listen is the HOST:PORT for clients. Port 0 picks a free one. If it is
	// empty, the server opens no port.
	Listen string
	// Token is what clients must present.
	Token string
	// Sync is how often the store is flushed, and so what a power cut may lose.
	// If it is 0, each write is flushed before it is acknowledged.
	Sync   time.Duration
	Logger *slog.Logger
	// OnFailure is told the reason if the server can no longer store anything.
	OnFailure func(error)
}

// Server is a running NATS server that has its store to itself.
type Server struct {
	nats    *server.Server
	local   *bus.Local
	dir     string
	token   string
	failed  chan error
	stop    chan struct{}
	watch   sync.WaitGroup
	staging string
	// cleanups follow the shutdown, the last first.
	cleanups []func() error
}

// Start returns once the server takes connections.
func Start(opts Options) (*Server, error) {
	config, err := opts.serverOptions()
	if err != nil {
		return nil, err
	}
	lock, err := lockStore(opts.Dir)
	if err != nil {
		return nil, err
	}
	ns, err := server.NewServer(config)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("configure the NATS server: %w", err), lock.Unlock())
	}
	s := &Server{
		nats: ns, local: &bus.Local{InProcessConnProvider: ns}, dir: opts.Dir, token: opts.Token,
		failed: make(chan error, 1), stop: make(chan struct{}), cleanups: []func() error{lock.Unlock},
	}
	ns.SetLoggerV2(logger{log: opts.Logger, fatal: s.fail}, false, false, false)

	ns.Start()
	if err := s.awaitReady(opts.Listen); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	if opts.OnFailure != nil {
		s.watch.Go(func() { s.watchHealth(opts.OnFailure) })
	}
	return s, nil
}

func (o Options) serverOptions() (*server.Options, error) {
	// The server caps the store at three quarters of the free space by itself.
	config := &server.Options{
		ServerName: "keel", JetStream: true, StoreDir: o.Dir,
		SyncAlways: o.Sync == 0, SyncInterval: o.Sync,
		MaxPayload: maxPayload, Authorization: o.Token,
		DontListen: o.Listen == "", NoSigs: true,
	}
	if o.Listen == "" {
		return config, nil
	}
	host, port, err := net.SplitHostPort(o.Listen)
	number, portErr := strconv.ParseUint(port, 10, 16)
	if err != nil || portErr != nil {
		return nil, fmt.Errorf("%w on %q, which is not HOST:PORT", ErrListen, o.Listen)
	}
	if o.Token == "" && !IsLoopback(host) {
		return nil, fmt.Errorf("listen on %s: %w", o.Listen, ErrNeedsToken)
	}
	if config.Host, config.Port = host, int(number); number == 0 {
		config.Port = server.RANDOM_PORT
	}
	return config, nil
}

// IsLoopback reports whether only this machine can reach a listener on host.
func IsLoopback(host string) bool { return host == "localhost" || net.ParseIP(host).IsLoopback() }

// lockStore takes the lock that the server lacks: two servers on one store
// silently lose writes. The system frees it however the process ends.
func lockStore(dir string) (*flock.Flock, error) {
	if _, err := checkFormat(dir); err != nil {
		return nil, err
	}
	if err := makePrivate(dir); err != nil {
		return nil, err
	}
	lock := flock.New(filepath.Join(dir, lockFile))
	locked, err := lock.TryLock()
	if err != nil {
		return nil, fmt.Errorf("lock the store: %w", err)
	}
	if !locked {
		return nil, fmt.Errorf("%s: %w", dir, ErrLocked)
	}
	if err := markFormat(dir); err != nil {
		return nil, errors.Join(err, lock.Unlock())
	}
	return lock, nil
}

// awaitReady can be brief: the store is already open when the server's Start returns.
func (s *Server) awaitReady(listen string) error {
	select {
	case err := <-s.failed:
		if s.nats.JetStreamEnabled() {
			return fmt.Errorf("%w on %s: %w", ErrListen, listen, err)
		}
		return fmt.Errorf("start the NATS server: %w", err)
	default:
	}
	if !s.nats.ReadyForConnections(10 * time.Second) {
		return errors.New("the NATS server did not become ready")
	}
	return nil
}

// watchHealth looks for write errors, after which the server lets publishes
// hang until it is restarted.
func (s *Server) watchHealth(onFailure func(error)) {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	for previous := ""; ; {
		select {
		case <-s.stop:
			return
		case err := <-s.failed:
			onFailure(err)
			return
		case <-ticker.C:
		}
		// Twice, because a stream that is being created looks unhealthy for a moment.
		reason := s.nats.Healthz(nil).Error
		if reason != "" && reason == previous {
			s.fail(fmt.Errorf("the store has failed: %s", reason))
		}
		previous = reason
	}
}

func (s *Server) fail(err error) {
	select {
	case s.failed <- err:
	default:
	}
}

func (s *Server) dataPath(names ...string) string {
	return filepath.Join(s.dir, server.JetStreamStoreDir, filepath.Join(names...))
}

// MaxStore returns the most bytes that the server will store.
func (s *Server) MaxStore() int64 { return s.nats.JetStreamConfig().MaxStore }

// URL returns the address for clients, or "" if the server opened no port.
func (s *Server) URL() string {
	if s.nats.Addr() == nil {
		return ""
	}
	return "nats://" + s.nats.Addr().String()
}

// Connect connects from inside the process, without a port.
func (s *Server) Connect(opts ...nats.Option) (*nats.Conn, error) {
	return nats.Connect("", append(opts, nats.InProcessServer(s.local), nats.Token(s.token))...)
}

// Close flushes the store, stops the server and frees the lock.
func (s *Server) Close() (err error) {
	close(s.stop)
	s.watch.Wait()
	s.nats.Shutdown()
	s.nats.WaitForShutdown()
	for _, cleanup := range slices.Backward(s.cleanups) {
		err = errors.Join(err, cleanup())
	}
	return err
}
