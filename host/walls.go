package host

import (
	"context"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/local"
	"github.com/keel-agents/keel/internal/walls"
)

// ruleFor returns the part of the walls that changes only with the assembly. It has the config
// and the store even if there are none, or an agent could write those of the next start.
func (h *Host) ruleFor(ctx context.Context) walls.Rule {
	rule := walls.Rule{
		Config:  config.Absolute(h.opts.configPath()),
		Store:   config.Absolute(h.opts.Data),
		Secrets: []string{config.Absolute(config.EnvFile(h.opts.Config))},
	}
	if tokens, err := local.Dir(); err == nil {
		rule.Secrets = append(rule.Secrets, tokens)
	}
	for _, server := range h.nc.Servers() {
		if h.server == nil {
			rule.Servers = append(rule.Servers, addressesOf(ctx, server)...)
		}
	}
	return rule
}

// walls returns what agents are kept from now. That includes the servers of the user's other runtimes.
func (h *Host) walls() walls.Rule {
	rule := *h.rule.Load()
	rule.Skills, rule.Servers = h.skills.Places(), slices.Clone(rule.Servers)
	servers := slices.Concat([]string{h.URL(), h.HTTPURL()}, h.nc.DiscoveredServers())
	for _, runtime := range local.Running() {
		servers = append(servers, runtime.NATS, runtime.HTTP)
	}
	for _, server := range servers {
		_, bare, hasScheme := strings.Cut(server, "://")
		if hasScheme {
			server = bare
		}
		if address, err := netip.ParseAddrPort(server); err == nil { // A port that is not open has none.
			rule.Servers = append(rule.Servers, address)
		}
	}
	return rule
}

// addressesOf returns none for a server whose name does not resolve, which no command can then reach by it.
func addressesOf(ctx context.Context, server string) (addresses []netip.AddrPort) {
	u, err := url.Parse(server)
	if err != nil {
		return nil
	}
	port, _ := strconv.ParseUint(u.Port(), 10, 16) // The client has checked it, or filled it in.
	found, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", u.Hostname())
	for _, addr := range found {
		addresses = append(addresses, netip.AddrPortFrom(addr, uint16(port)))
	}
	return addresses
}
