package walls

import (
	"net"
	"net/netip"
	"slices"
)

// IsServer reports whether a TCP connection to an address would reach one of Keel's servers.
// A server of this machine is kept under all of the machine's addresses. Its port on another machine is not.
func (r Rule) IsServer(to netip.AddrPort) bool {
	return slices.ContainsFunc(r.Servers, func(server netip.AddrPort) bool {
		a, b := plain(server.Addr()), plain(to.Addr())
		return server.Port() == to.Port() && (a == b || isLocal(a) && isLocal(b))
	})
}

func plain(addr netip.Addr) netip.Addr { return addr.Unmap().WithZone("") }

// isLocal errs towards true.
func isLocal(addr netip.Addr) bool {
	if addr.IsLoopback() || addr.IsUnspecified() {
		return true
	}
	own, err := net.InterfaceAddrs()
	return err != nil || slices.ContainsFunc(own, func(a net.Addr) bool {
		prefix, err := netip.ParsePrefix(a.String())
		return err == nil && plain(prefix.Addr()) == addr
	})
}
