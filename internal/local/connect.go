package local

import (
	"errors"
	"net"
	"net/netip"
	"net/url"
	"strings"
	"sync/atomic"

	"github.com/nats-io/nats.go"
)

// Authenticate gives a connection to urls the token of this user's runtime, if that is
// what it reaches. It must be the last option, and yields to a token from the others or the URL.
func Authenticate(urls string) nats.Option {
	return func(o *nats.Options) error {
		if o.Token != "" || o.TokenHandler != nil || o.CustomDialer != nil || strings.Contains(urls, "@") {
			return nil
		}
		d := &peerDialer{dialer: net.Dialer{Timeout: o.Timeout}}
		if o.Dialer != nil {
			d.dialer = *o.Dialer
		}
		o.CustomDialer, o.TokenHandler = d, d.token
		return nil
	}
}

// peerDialer goes by the address that it reached, and not by the URL: localhost
// is also ::1, where another user may listen on the runtime's port.
type peerDialer struct {
	dialer net.Dialer
	peer   atomic.Pointer[string]
}

func (d *peerDialer) Dial(network, address string) (net.Conn, error) {
	conn, err := d.dialer.Dial(network, address)
	if err == nil {
		d.peer.Store(new(conn.RemoteAddr().String()))
	}
	return conn, err
}

func (d *peerDialer) token() string {
	peer := d.peer.Load()
	for _, runtime := range Running() {
		if peer != nil && runtime.Embedded && Serves(runtime.NATS, *peer) {
			return runtime.Token
		}
	}
	return ""
}

// Serves reports whether a listener gets the connections to an address. Both are IP:PORT.
func Serves(listener, address string) bool {
	own, ownErr := netip.ParseAddrPort(listener)
	other, otherErr := netip.ParseAddrPort(address)
	if ownErr != nil || otherErr != nil || own.Port() != other.Port() {
		return false
	}
	return own.Addr().Unmap() == other.Addr().Unmap() || own.Addr().IsUnspecified() && other.Addr().IsLoopback()
}

// ErrBadURL stands for a parser's error, which would quote the credentials in the URL.
var ErrBadURL = errors.New("the NATS URL is malformed; write it as nats://HOST:PORT, and percent-encode a token or password in it")

// Connect is [nats.Connect] with [Authenticate]. No error of it holds a credential.
func Connect(urls string, options ...nats.Option) (*nats.Conn, error) {
	nc, err := nats.Connect(urls, append(options, Authenticate(urls))...)
	if _, malformed := errors.AsType[*url.Error](err); malformed {
		return nil, ErrBadURL
	}
	return nc, err
}
