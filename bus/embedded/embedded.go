// Package embedded runs a NATS server with JetStream inside the process.
package embedded

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gofrs/flock"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/bus"
)

// Errors that a different option can mend.
var (
	ErrLocked     = errors.New("the store is in use by another process")
	ErrListen     = errors.New("cannot listen")
	ErrNeedsToken = errors.New("an address that is not loopback needs a token")
)

const (
	maxPayload = 8 << 20
	// compactEvery is how soon a delete gives its space back. The server compacts at each sync interval.
	compactEvery = 2 * time.Second
)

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
	// OnListen is told the HOST:PORT once it is open, before any client is let in.
	OnListen func(address string)
	// OnFailure is told the reason if the server can no longer store anything.
	OnFailure func(error)
}

// Server is a running NATS server that has its store to itself.
type Server struct {
	opts Options
	// nats is replaced by a restart.
	nats     atomic.Pointer[server.Server]
	local    *bus.Local
	disk     *disk
	folders  *folders
	listener *listener

	failed chan error
	stop   chan struct{}
	upkeep sync.WaitGroup
	// cleanups follow the shutdown, the last first.
	cleanups []func() error
}

// Start returns once the server takes connections.
func Start(opts Options) (*Server, error) {
	if err := opts.checkListen(); err != nil {
		return nil, err
	}
	lock, err := lockStore(opts.Dir)
	if err != nil {
		return nil, err
	}
	opts.Logger = cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	s := &Server{opts: opts, failed: make(chan error, 1), stop: make(chan struct{}), cleanups: []func() error{lock.Unlock}}
	s.disk = openDisk(accountPath(opts.Dir), s.account)
	s.local = &bus.Local{InProcessConnProvider: connector{s}, Disk: s.disk}
	s.cleanups = append(s.cleanups, s.disk.close)
	for _, step := range []func() error{s.startNATS, s.startFlushing, s.listen} {
		if err := step(); err != nil {
			return nil, errors.Join(err, s.Close())
		}
	}
	s.every(diskPoll, s.disk.balance)
	if opts.OnFailure != nil {
		s.upkeep.Go(func() { s.watchHealth(opts.OnFailure) })
	}
	return s, nil
}

func (o Options) checkListen() error {
	if o.Listen == "" {
		return nil
	}
	host, port, err := net.SplitHostPort(o.Listen)
	_, portErr := strconv.ParseUint(port, 10, 16)
	if err != nil || portErr != nil {
		return fmt.Errorf("%w on %q, which is not HOST:PORT", ErrListen, o.Listen)
	}
	if o.Token == "" && !IsLoopback(host) {
		return fmt.Errorf("listen on %s: %w", o.Listen, ErrNeedsToken)
	}
	return nil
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

// startNATS opens the store.
func (s *Server) startNATS() error {
	s.disk.prepareStart()
	if err := repair(s.opts.Dir); err != nil {
		return fmt.Errorf("repair the store: %w", err)
	}
	ns, err := server.NewServer(&server.Options{
		ServerName: "keel", JetStream: true, StoreDir: s.opts.Dir,
		SyncAlways: s.opts.Sync == 0, SyncInterval: s.syncInterval(),
		MaxPayload: maxPayload, Authorization: s.opts.Token, NoSigs: true,
		// The server's own limit is fixed at the start, and could keep a store from opening. See [disk].
		JetStreamMaxStore: math.MaxInt64 / 2,
		// Every client must come through a [conn].
		DontListen: true,
	})
	if err != nil {
		return fmt.Errorf("configure the NATS server: %w", err)
	}
	ns.SetLoggerV2(logger{log: s.opts.Logger, fatal: s.fail}, false, false, false)
	ns.Start()
	s.nats.Store(ns)
	select {
	case err := <-s.failed:
		return fmt.Errorf("start the NATS server: %w", err)
	default:
	}
	// This can be brief: the store is already open when the server's Start returns.
	if !ns.ReadyForConnections(10 * time.Second) {
		return errors.New("the NATS server did not become ready")
	}
	s.disk.balance()
	return nil
}

// syncInterval also says when the server compacts. A compaction that finds no room stops its stream, deletes
// included, so on such a disk it is put off. Deletes then make room by emptying whole blocks.
func (s *Server) syncInterval() time.Duration {
	if s.opts.Sync > 0 {
		return s.opts.Sync
	}
	if free, _ := diskSpace(s.opts.Dir); free < compactionRoom {
		return 2 * time.Minute
	}
	return compactEvery
}

func (s *Server) stopNATS() {
	if ns := s.nats.Load(); ns != nil {
		ns.Shutdown()
		ns.WaitForShutdown()
	}
}

// every calls f at each interval until the server is closed.
func (s *Server) every(interval time.Duration, f func()) {
	s.upkeep.Go(func() {
		ticker := time.NewTicker(interval)
		defer ticker.Stop()
		for {
			select {
			case <-s.stop:
				return
			case <-ticker.C:
				f()
			}
		}
	})
}

func (s *Server) account() *server.Account { return s.nats.Load().GlobalAccount() }

// ExplainFull adds the cause and the fix to an error from a store that has no room at all, which the server's does not give.
func (s *Server) ExplainFull(err error) error {
	if free, _ := diskSpace(s.opts.Dir); err == nil || free >= headroom {
		return err
	}
	return fmt.Errorf("%w: the disk of %s is full, and the store has no reserve left; free 5 MB of it", err, s.opts.Dir)
}

// URL returns the address for clients, or "" if the server opened no port.
func (s *Server) URL() string {
	if s.listener == nil {
		return ""
	}
	return "nats://" + s.listener.Addr().String()
}

// Connect connects from inside the process, without a port.
func (s *Server) Connect(opts ...nats.Option) (*nats.Conn, error) {
	return nats.Connect("", append(opts, nats.InProcessServer(s.local), nats.Token(s.opts.Token))...)
}

// Close flushes the store, stops the server and frees the lock.
func (s *Server) Close() (err error) {
	close(s.stop)
	s.upkeep.Wait()
	s.local.Close()
	if s.listener != nil {
		err = s.listener.Close()
	}
	s.stopNATS()
	for _, cleanup := range slices.Backward(s.cleanups) {
		err = errors.Join(err, cleanup())
	}
	return err
}
