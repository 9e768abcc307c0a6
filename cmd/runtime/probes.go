package main

import (
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/bus/embedded"
)

const httpOff = "off"

func checkHTTP(address string) error {
	if name, _, err := net.SplitHostPort(address); address != httpOff && (err != nil || !embedded.IsLoopback(name)) {
		return fmt.Errorf("--http takes off, or a loopback address such as 127.0.0.1:8420, and not %q", address)
	}
	return nil
}

// serveProbes answers a supervisor's health checks, and returns their URL.
func serveProbes(address string, h *host.Host) (url string, stop func(), err error) {
	if address == httpOff {
		return "", func() {}, nil
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return "", nil, fmt.Errorf("%w; choose another address with --http, or set it to off", err)
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if !h.Conn().IsConnected() {
			http.Error(w, "not connected to NATS", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 5 * time.Second}
	go func() { _ = server.Serve(listener) }() // It returns when stop closes it.
	return "http://" + listener.Addr().String(), func() { _ = server.Close() }, nil
}
