package embedded

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"
)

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
		// A relay has a moment to pass on the server's last words.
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
	server, err := l.server.local.InProcessConn()
	if err != nil {
		return // The server is restarting, and the client tries again.
	}
	defer server.Close()
	l.relays.Go(func() {
		// The client's side stays open, so that it gets the error for which the server has hung up.
		defer server.Close()
		pump(server, client, l.server.local.Admit)
	})
	pump(client, server, func(int) { _ = client.SetWriteDeadline(time.Now().Add(writeTimeout)) })
}

// pump copies until either side fails, and tells before of the size of each write.
func pump(to, from net.Conn, before func(bytes int)) {
	buf := make([]byte, relayBuffer)
	for {
		n, err := from.Read(buf)
		if err != nil {
			return
		}
		before(n)
		if _, err := to.Write(buf[:n]); err != nil {
			return
		}
	}
}
