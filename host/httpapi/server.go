package httpapi

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// Errors that a different option can mend.
var (
	ErrListen     = errors.New("cannot serve HTTP")
	ErrNeedsToken = errors.New("HTTP on an address that is not loopback needs a token")
)

// shutdownGrace is how long requests have to finish. A reader that has stalled takes all of it.
const shutdownGrace = 2 * time.Second

// Listen opens HOST:PORT, unless that would let other machines in without a token.
func Listen(address, token string) (net.Listener, error) {
	host, port, err := net.SplitHostPort(address)
	if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil {
		return nil, fmt.Errorf("%w on %q, which is not HOST:PORT", ErrListen, address)
	}
	if token == "" && !isLoopback(host) {
		return nil, fmt.Errorf("listen on %s: %w", address, ErrNeedsToken)
	}
	if strings.ContainsFunc(token, func(c rune) bool { return c <= ' ' || c > '~' }) {
		return nil, errors.New("the HTTP token goes in a header, so it must be ASCII with no spaces or line breaks")
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrListen, err)
	}
	return listener, nil
}

// Serve answers on a listener until stop is called, and tells onFailure if it cannot go on.
func (a *API) Serve(listener net.Listener, onFailure func(error)) (stop func()) {
	server := &http.Server{
		Handler:           a,
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       time.Minute,
		WriteTimeout:      2 * time.Minute, // A stream sets its own, for each message.
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    32 << 10, // A webhook's headers are stored, and JetStream takes 64 KiB of them.
		ErrorLog:          slog.NewLogLogger(a.opts.Logger.Handler(), slog.LevelWarn),
	}
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			onFailure(fmt.Errorf("serve HTTP: %w", err))
		}
	}()
	return func() {
		a.EndStreams()
		ctx, cancel := context.WithTimeout(context.Background(), shutdownGrace)
		defer cancel()
		if server.Shutdown(ctx) != nil {
			_ = server.Close()
		}
	}
}
