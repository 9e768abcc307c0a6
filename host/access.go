package host

import (
	"cmp"
	"context"
	"crypto/rand"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/local"
	"github.com/keel-agents/keel/tools/protect"
)

// access is the tokens that the host asks for, and how the user's other programs find them.
type access struct {
	nats, http string
	// save keeps a token that the host made, once something asks for it.
	save         func()
	registration *local.Registration
}

// Token returns what the embedded server asks of clients, for [nats.Token]. It is ""
// with [Options.Open] or [Options.NATS].
func (h *Host) Token() string { return h.access.nats }

// HTTPToken returns the bearer token that the HTTP API asks for. It is "" with [Options.Open].
func (h *Host) HTTPToken() string {
	h.access.save()
	return h.access.http
}

// chooseTokens writes nothing, since the store may be another process's, or of a newer format.
func (h *Host) chooseTokens(context.Context) error {
	opts := h.opts
	embeds := opts.NATS == ""
	made := ""
	if !opts.Open && (opts.HTTPToken == "" || embeds && opts.Token == "") {
		var err error
		made, err = h.loadToken()
		if err != nil {
			return err
		}
	}
	h.access.http = cmp.Or(opts.HTTPToken, made)
	if embeds {
		h.access.nats = cmp.Or(opts.Token, made)
	}
	return nil
}

// loadToken returns the token in the store, or with no store the user's, and makes one that is missing.
func (h *Host) loadToken() (string, error) {
	warn := func(err error) {
		h.log.Warn("the token cannot be kept, and will change at the next start; give one of your own", "error", err)
	}
	dir := h.opts.Data
	if h.opts.NATS != "" {
		var err error
		dir, err = local.Dir()
		if err != nil {
			h.access.save = sync.OnceFunc(func() { warn(err) })
			return rand.Text(), nil
		}
	}
	token, saved, err := local.LoadToken(dir)
	if err == nil && !saved {
		h.access.save = sync.OnceFunc(func() {
			if err := local.SaveToken(dir, token); err != nil {
				warn(err)
			}
		})
	}
	return token, err
}

// register lets kctl and other workers find the host's ports and tokens, once it is ready.
func (h *Host) register(context.Context) error {
	runtime := local.Runtime{
		NATS: strings.TrimPrefix(h.URL(), "nats://"), Embedded: h.server != nil, Token: h.access.nats,
		HTTP: strings.TrimPrefix(h.HTTPURL(), "http://"), HTTPToken: h.access.http, Ready: true,
	}
	if runtime.Embedded {
		runtime.Store = config.Absolute(h.opts.Data)
	}
	if runtime.HTTP != "" || runtime.Embedded && runtime.NATS != "" {
		h.announce(runtime)
	}
	return nil
}

// announce records the runtime for kctl to find. It only warns if it fails,
// since the host still works for whoever is given the token.
func (h *Host) announce(runtime local.Runtime) {
	h.access.save()
	var err error
	if h.access.registration == nil {
		h.access.registration, err = local.Register(runtime)
	} else {
		err = h.access.registration.Update(runtime)
	}
	if err != nil && runtime.Ready {
		h.log.Warn("kctl cannot find this runtime's token by itself, and needs KEEL_TOKEN", "error", err)
	}
}

func (a *access) unregister() {
	if a.registration != nil {
		_ = a.registration.Close() // The end of the process frees the lock too.
	}
}

// basePolicy returns the part of the policy that changes only with the config. It has the config
// and the store even if there are none, or an agent could write those of the next start.
func (h *Host) basePolicy(ctx context.Context) protect.Policy {
	policy := protect.Policy{
		Config:  config.Absolute(h.opts.configPath()),
		Store:   local.OuterStore(config.Absolute(h.opts.Data)),
		Secrets: []string{config.Absolute(config.EnvFile(h.opts.Config))},
	}
	if tokens, err := local.Dir(); err == nil {
		policy.Secrets = append(policy.Secrets, tokens)
	}
	policy.Secrets = append(policy.Secrets, h.current.KeyFiles()...)
	// The key file of a config that has been replaced stays secret, since its key may still be valid.
	if before := h.base.Load(); before != nil {
		policy.Secrets = append(policy.Secrets, before.Secrets...)
	}
	slices.Sort(policy.Secrets)
	policy.Secrets = slices.Compact(policy.Secrets)
	for _, server := range h.nc.Servers() {
		if h.server == nil {
			policy.Servers = append(policy.Servers, addressesOf(ctx, server)...)
		}
	}
	return policy
}

// policy returns what agents are kept from now. That includes the servers of the user's other runtimes.
func (h *Host) policy() protect.Policy {
	policy := *h.base.Load()
	policy.Skills, policy.Servers = h.skills.SourcePaths(), slices.Clone(policy.Servers)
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
			policy.Servers = append(policy.Servers, address)
		}
	}
	return policy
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
