package files

import (
	"fmt"
	"net/netip"
	"slices"
)

var (
	globalIPv6 = netip.MustParsePrefix("2000::/3")
	nat64      = netip.MustParsePrefix("64:ff9b::/96")
	sixToFour  = netip.MustParsePrefix("2002::/16")

	// reserved is what netip takes for global, and is not on the internet.
	reserved = []netip.Prefix{
		netip.MustParsePrefix("0.0.0.0/8"),        // This network.
		netip.MustParsePrefix("100.64.0.0/10"),    // Carrier-grade NAT.
		netip.MustParsePrefix("168.63.129.16/32"), // Azure's host services.
		netip.MustParsePrefix("192.0.0.0/24"),     // Protocol assignments.
		netip.MustParsePrefix("198.18.0.0/15"),    // Benchmarking.
		netip.MustParsePrefix("240.0.0.0/4"),      // Future use.
		netip.MustParsePrefix("2001::/32"),        // Teredo tunnels.
	}
)

// allowList is the addresses that a download may reach besides the public ones.
type allowList []netip.Prefix

func parseAllowed(entries []string) (allowList, error) {
	var allowed allowList
	for _, entry := range entries {
		prefix, err := netip.ParsePrefix(entry)
		if addr, addrErr := netip.ParseAddr(entry); addrErr == nil {
			prefix, err = addr.Unmap().Prefix(addr.Unmap().BitLen())
		}
		if err != nil {
			return nil, fmt.Errorf("allow has %q, which is not an address or a range such as 10.0.0.0/8", entry)
		}
		allowed = append(allowed, prefix)
	}
	return allowed, nil
}

func (allowed allowList) check(addr netip.Addr) error {
	addr = innermost(addr.WithZone("")) // No prefix contains an address with a zone.
	if isPublic(addr) || inAny(allowed, addr) {
		return nil
	}
	return fmt.Errorf("%s is not a public address, and the agent's download.allow does not have it", addr)
}

func isPublic(addr netip.Addr) bool {
	return addr.IsGlobalUnicast() && !addr.IsPrivate() && !inAny(reserved, addr) && (addr.Is4() || globalIPv6.Contains(addr))
}

// innermost returns the IPv4 address that an IPv6 one stands for, if there is one.
func innermost(addr netip.Addr) netip.Addr {
	switch raw := addr.As16(); {
	case nat64.Contains(addr):
		return netip.AddrFrom4([4]byte(raw[12:]))
	case sixToFour.Contains(addr):
		return netip.AddrFrom4([4]byte(raw[2:]))
	}
	return addr.Unmap()
}

func inAny(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(addr) })
}
