package embedded

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/bus/internal/inproc"
)

// Errors of [Start] that a different option can avoid.
var (
	// ErrLocked means that another server has the store in Dir.
	ErrLocked = errors.New("the store is in use by another process")
	// ErrListen means that Listen is malformed, or cannot be opened.
	ErrListen = errors.New("cannot listen")
	// ErrNeedsToken means that other machines could reach Listen, and Token is empty.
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
	// Token is what clients must present. It may be empty unless other machines can reach Listen.
	Token string
	// Sync is how often the store is flushed, and so what a power cut may lose.
	// If it is 0, each write is flushed before it is acknowledged.
	Sync time.Duration
	// Shared lets the runtimes that connect to Listen seal the store, as they would on any NATS.
	// By default only this process may, which spares each new run two reads of the archive.
	Shared bool
	// Logger takes the server's log. By default that is discarded.
	Logger *slog.Logger
	// OnListen, if set, is told the HOST:PORT once it is open, before any client is let in.
	OnListen func(address string)
	// OnFailure is told the reason if the server can no longer store anything. If it is nil,
	// nothing watches the server's health, or restarts it after a full disk.
	OnFailure func(error)
}

// Server is a running NATS server that has its store to itself.
type Server struct {
	opts Options
	// nats is replaced by a restart.
	nats atomic.Pointer[server.Server]
	// stopped is the last that was told to shut down.
	stopped  atomic.Pointer[server.Server]
	link     *inproc.Link
	disk     *disk
	folders  *folders
	listener *listener
	scrubbed []CorruptRecord

	// diskFull is the write error, if any, with which a full disk has stopped a stream since the store was opened.
	diskFull atomic.Pointer[string]

	// restarting is held while the server is stopped and started again, or judged. wiping is held by [Server.Wipe].
	restarting, wiping sync.Mutex

	failed chan error
	stop   chan struct{}
	upkeep sync.WaitGroup
	// cleanups follow the shutdown, the last first.
	cleanups []func() error
}

// Start opens the store, and returns once the server takes connections. Besides the errors of
// this package, it returns bus.ErrNewerFormat for a store that a later Keel wrote.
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
	s.link = &inproc.Link{
		InProcessConnProvider: connector{s}, Disk: s.disk, Shared: opts.Shared, Requests: inproc.NewRequests(),
		RaiseFormat: func() error { return writeFormat(opts.Dir) },
	}
	s.cleanups = append(s.cleanups, s.disk.close)
	_ = os.RemoveAll(filepath.Join(accountPath(opts.Dir), stagingDir)) // A kill left it, and the next wipe removes it too.
	s.scrubbed = s.scrub()
	for _, step := range []func() error{s.startNATS, s.startFlushing, s.connectBulk, s.listen} {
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
	if o.Token == "" && !isLoopback(host) {
		return fmt.Errorf("listen on %s: %w", o.Listen, ErrNeedsToken)
	}
	return nil
}

// isLoopback reports whether only this machine can reach a listener on host.
func isLoopback(host string) bool { return host == "localhost" || net.ParseIP(host).IsLoopback() }

// startNATS opens the store.
func (s *Server) startNATS() error {
	s.diskFull.Store(nil)
	s.disk.prepareStart()
	if err := repair(s.opts.Dir); err != nil {
		return fmt.Errorf("repair the store: %w", err)
	}
	ns, err := server.NewServer(&server.Options{
		ServerName: s.name(), JetStream: true, StoreDir: s.opts.Dir,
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
	ns.SetLoggerV2(logger{log: s.opts.Logger, fatal: s.fail, diskFull: s.diskFull.Store}, false, false, false)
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

func (s *Server) name() string {
	if s.opts.Shared {
		return "keel"
	}
	return inproc.ServerName
}

func (s *Server) connectBulk() (err error) {
	s.link.Bulk, err = s.Connect(nats.Name("keel archive"), bus.StayConnected, nats.PingInterval(0))
	return err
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
		s.stopped.Store(ns)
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

// ExplainFull adds the cause and the fix to an error if the store's disk is completely full,
// which the server's own errors do not say. Otherwise it returns err unchanged.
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

// Connect connects from inside the process, without a port, and presents the token.
func (s *Server) Connect(opts ...nats.Option) (*nats.Conn, error) {
	return nats.Connect("", append(opts, nats.InProcessServer(s.link), nats.Token(s.opts.Token))...)
}

// Close flushes the store, stops the server and frees the lock. Call it only once.
func (s *Server) Close() (err error) {
	close(s.stop)
	s.upkeep.Wait()
	s.restarting.Lock()
	defer s.restarting.Unlock()
	s.link.Close()
	if s.listener != nil {
		err = s.listener.Close()
	}
	s.stopNATS()
	for _, cleanup := range slices.Backward(s.cleanups) {
		err = errors.Join(err, cleanup())
	}
	return err
}
