package embedded

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/nats-io/nats-server/v2/server"
)

// conn is the client's end of a connection to the server. The server has no hooks around
// its writes to disk, so what must come before a write or before its acknowledgement is done here.
type conn struct {
	net.Conn
	server *Server
	// peer is the NATS server at the other end, which a restart replaces.
	peer *server.Server
}

// connector makes a [conn] for each client.
type connector struct{ server *Server }

func (c connector) InProcessConn() (net.Conn, error) {
	peer := c.server.nats.Load()
	pipe, err := peer.InProcessConn()
	if err != nil {
		return nil, err
	}
	return conn{pipe, c.server, peer}, nil
}

// Read holds back what the server sends until the files that it has created can survive a power cut.
func (c conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n == 0 || c.server.folders == nil {
		return n, err
	}
	if err := c.server.folders.flush(); err != nil {
		c.server.fail(err)
		return 0, err
	}
	return n, err
}

// Write first makes sure that the disk has room for what the client sends.
func (c conn) Write(p []byte) (int, error) {
	c.server.disk.prepareWrite(p)
	return c.Conn.Write(p)
}

// Close also tells this process's readers if a restart has lost their replies.
func (c conn) Close() error {
	if c.peer == c.server.stopped.Load() {
		c.server.link.Disconnected()
	}
	return c.Conn.Close()
}

const (
	relayBuffer = 32 << 10
	// writeTimeout ends a client that has stopped reading. The server has given it up by then.
	writeTimeout = 15 * time.Second
)

// listener takes the clients of other processes, and relays each through a [conn].
type listener struct {
	net.Listener
	server *Server
	relays sync.WaitGroup
}

func (s *Server) listen() error {
	if s.opts.Listen == "" {
		return nil
	}
	port, err := net.Listen("tcp", s.opts.Listen)
	if err != nil {
		return fmt.Errorf("%w on %s: %w", ErrListen, s.opts.Listen, err)
	}
	if s.opts.OnListen != nil {
		s.opts.OnListen(port.Addr().String())
	}
	l := &listener{Listener: port, server: s}
	ctx, hangUp := context.WithCancel(context.Background())
	l.relays.Go(func() { l.accept(ctx) })
	s.listener, s.cleanups = l, append(s.cleanups, func() error {
		// A relay has a moment to pass on what the server sent as it shut down.
		defer time.AfterFunc(time.Second, hangUp).Stop()
		defer hangUp()
		l.relays.Wait()
		return nil
	})
	return nil
}

func (l *listener) accept(ctx context.Context) {
	for {
		client, err := l.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // The process is out of descriptors, for now.
			l.server.opts.Logger.Warn("cannot accept a NATS client", "error", err)
			time.Sleep(time.Second / 4)
			continue
		}
		l.relays.Go(func() { l.relay(ctx, client) })
	}
}

// relay carries one connection until either side ends it, or ctx does.
func (l *listener) relay(ctx context.Context, client net.Conn) {
	defer client.Close()
	defer context.AfterFunc(ctx, func() { _ = client.Close() })()
	pipe, err := l.server.link.InProcessConn()
	if err != nil {
		return // The server is restarting, and the client tries again.
	}
	defer pipe.Close()
	l.relays.Go(func() {
		// The client's side stays open, so that it gets the error for which the server has hung up.
		defer pipe.Close()
		pump(client, func(p []byte) (int, error) {
			sent := l.server.link.Admit(len(p))
			defer sent()
			return pipe.Write(p)
		})
	})
	pump(pipe, func(p []byte) (int, error) {
		_ = client.SetWriteDeadline(time.Now().Add(writeTimeout))
		return client.Write(p)
	})
}

// pump passes what it reads to write, until either fails.
func pump(from net.Conn, write func([]byte) (int, error)) {
	buf := make([]byte, relayBuffer)
	for {
		n, err := from.Read(buf)
		if err != nil {
			return
		}
		if _, err := write(buf[:n]); err != nil {
			return
		}
	}
}
