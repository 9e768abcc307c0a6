package config

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"strconv"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
)

// Auth is the entry auth.
type Auth struct {
	// OIDC has the HTTP API take an identity provider's JWTs, beside its keys.
	OIDC *OIDC `yaml:"oidc"`
}

// OIDC is an OpenID Connect provider, and how its tokens name a caller.
type OIDC struct {
	// Issuer is the provider's URL, exactly as its tokens have it in iss.
	Issuer string `yaml:"issuer"`
	// Audience must be in a token's aud. Give Keel one of its own.
	Audience string `yaml:"audience"`
	// Tenant is CEL over claims, such as claims.org. Without it, callers have none.
	Tenant string `yaml:"tenant"`
	// User is CEL over claims. It is claims.sub by default.
	User string `yaml:"user"`
	// Role is CEL over claims that gives user, viewer, approver or operator. By default it gives user.
	Role string `yaml:"role"`
}

// Issuer is a checked [OIDC] entry. It is safe for concurrent use.
type Issuer struct {
	OIDC
	// tenant is nil if the entry has none.
	tenant, user, role *expr.Expr
}

// Issuer checks auth.oidc, without contacting the provider. It returns nil if the config has none.
func (c Config) Issuer() (*Issuer, error) {
	entry := c.File.Auth.OIDC
	if entry == nil {
		return nil, nil
	}
	errs := []error{c.File.At("auth.oidc.issuer", checkIssuerURL(entry.Issuer))}
	if entry.Audience == "" {
		errs = append(errs, c.File.At("auth.oidc.audience", errors.New("it is missing, so a token for any other application would do; give Keel's own")))
	}
	compile := func(key, source string) *expr.Expr {
		compiled, err := expr.Compile(source, "claims")
		if err != nil {
			errs = append(errs, c.File.At("auth.oidc."+key, fmt.Errorf(`%w; write a claim as claims.name, and fixed text in two kinds of quotes, as '"text"'`, err)))
		}
		return compiled
	}
	issuer := &Issuer{OIDC: *entry, user: compile("user", cmp.Or(entry.User, "claims.sub")), role: compile("role", cmp.Or(entry.Role, `"user"`))}
	// A tenant that is written and empty, as from a variable, must not put every caller in one.
	if _, written := c.File.lines["auth.oidc.tenant"]; written || entry.Tenant != "" {
		issuer.tenant = compile("tenant", entry.Tenant)
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	return issuer, nil
}

// checkIssuerURL refuses plain HTTP off this machine, where anyone on the way could swap the signing keys.
func checkIssuerURL(issuer string) error {
	u, err := url.Parse(issuer)
	if err != nil || u.Host == "" || u.User != nil || u.RawQuery != "" || u.Fragment != "" {
		return errors.New("it must be the provider's URL, such as https://login.example.com, with no credentials or query")
	}
	addr, _ := netip.ParseAddr(u.Hostname()) // A name gives the zero address, which is not loopback.
	if u.Scheme != "https" && (u.Scheme != "http" || u.Hostname() != "localhost" && !addr.IsLoopback()) {
		return errors.New("it must begin with https://, unless the provider is on this machine")
	}
	return nil
}

// Caller returns the caller that a verified token's claims name. It fails if an expression
// does, or gives nothing, so a missing claim never stands for a role or for no tenant.
func (i *Issuer) Caller(claims json.RawMessage) (events.Caller, error) {
	scope := expr.NewScope(func(string) json.RawMessage { return claims })
	tenant, tenantErr := nameFrom("tenant", i.tenant, scope)
	user, userErr := nameFrom("user", i.user, scope)
	role, roleErr := nameFrom("role", i.role, scope)
	caller := events.Caller{Tenant: tenant, User: user, Role: events.CallerRole(role)}
	if err := cmp.Or(tenantErr, userErr, roleErr, caller.Check()); err != nil {
		return events.Caller{}, err
	}
	return caller, nil
}

// nameFrom takes text, or a whole number, which is how some providers write ids.
func nameFrom(key string, e *expr.Expr, claims expr.Input) (string, error) {
	if e == nil {
		return "", nil
	}
	value, err := e.JSON(claims)
	if err != nil {
		return "", fmt.Errorf("its %s: %w", key, err)
	}
	if _, err := strconv.ParseUint(string(value), 10, 64); err == nil {
		return string(value), nil
	}
	var name string
	if err := json.Unmarshal(value, &name); err != nil || name == "" {
		return "", fmt.Errorf("its %s is empty, or is not text", key)
	}
	return name, nil
}
