// Package auth decides who is calling over HTTP, and what that caller may do and see.
//
// Begin with [Authenticator.Admit], which turns a request's credentials into a [Client]. That is
// all that a handler gets of Keel: each of its methods checks the caller's role, keeps to the
// caller's own runs and sessions, and removes what the caller may not see. So a new route or
// protocol has no check of its own to forget.
//
//   - keys.go and oidc.go check the two kinds of credential beside the runtime's token.
//   - identity.go has the roles, and what each reaches.
//   - client.go has the operations, and prompt.go what a prompt may set.
//   - delegate.go lets an operator make keys that reach no more than it does.
//   - subagents.go extends a key for some agents to the runs that those call.
//   - view.go is what the role user sees, and failures.go what it is told of an error.
package auth

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents/quota"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/kv"
)

// The kinds of refusal, for [errors.Is]. The error's own text says why, and is fit for the caller to read.
var (
	// ErrUnauthenticated means that the credentials are missing, wrong, expired or revoked.
	ErrUnauthenticated = errors.New("unauthenticated")
	// ErrForbidden means that the caller is known, and may not do this.
	ErrForbidden = errors.New("forbidden")
	// ErrInvalid means that the request names a caller wrongly.
	ErrInvalid = errors.New("invalid")
	// ErrUnavailable means that the credentials cannot be checked now.
	ErrUnavailable = errors.New("unavailable")
)

type refusal struct {
	kind error
	why  string
}

func (r refusal) Error() string { return r.why }
func (r refusal) Unwrap() error { return r.kind }

func refuse(kind error, format string, args ...any) error {
	return refusal{kind: kind, why: fmt.Sprintf(format, args...)}
}

// Options is what an [Authenticator] checks credentials against.
type Options struct {
	Client *keel.Client
	// Store has the keys.
	Store *kv.Store
	// Quotas, if set, refuses the prompts that are past a quota.
	Quotas *quota.Gate
	// Token is the operator's. Without one, a request with no credentials is the operator's, until
	// there is a key or an issuer.
	Token string
	// HTTP is for requests to the issuer.
	HTTP   *http.Client
	Logger *slog.Logger
}

// Authenticator checks the runtime's token, keys and JWTs. It is safe for concurrent use.
type Authenticator struct {
	opts Options
	keys *keyring
	// provider is nil if the config has no issuer.
	provider atomic.Pointer[provider]
}

// NewAuthenticator returns one that has no issuer. It does no I/O.
func NewAuthenticator(opts Options) *Authenticator {
	return &Authenticator{opts: opts, keys: newKeyring(opts.Store, opts.Logger)}
}

// SetIssuer replaces the identity provider, which may be nil. If the entry has changed, the requests
// that the old one let in are ended. It does no I/O, so a provider that is down stops nothing.
func (a *Authenticator) SetIssuer(issuer *config.Issuer) {
	switch current := a.provider.Load(); {
	case issuer == nil:
		a.provider.Store(nil)
	case current == nil || current.issuer.OIDC != issuer.OIDC:
		a.provider.Store(newProvider(issuer, a.opts.HTTP, a.opts.Logger))
	}
}

// Admit checks a request's headers, and returns its caller's client. The context ends within 2 s
// once the credentials are revoked, expire or cannot be checked, with a refusal as its cause.
// Call done when the request is over.
func (a *Authenticator) Admit(ctx context.Context, header http.Header) (_ context.Context, c *Client, done func(), err error) {
	id, err := a.identify(ctx, Bearer(header))
	if err == nil {
		id, err = id.forUser(header)
	}
	if err != nil {
		return nil, nil, nil, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	if id.recheck != nil {
		go enforce(ctx, id.recheck, cancel)
	}
	return ctx, &Client{id: id, keel: a.opts.Client, store: a.opts.Store, quotas: a.opts.Quotas}, func() { cancel(nil) }, nil
}

// HasToken reports whether there is an operator's token. Without one, only this machine may be served.
func (a *Authenticator) HasToken() bool { return a.opts.Token != "" }

// Bearer returns a request's bearer token, or "".
func Bearer(header http.Header) string {
	scheme, token, _ := strings.Cut(header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return ""
	}
	return strings.TrimSpace(token)
}

func (a *Authenticator) identify(ctx context.Context, bearer string) (identity, error) {
	// Hashed, so that the time taken does not even tell the length.
	got, want := sha256.Sum256([]byte(bearer)), sha256.Sum256([]byte(a.opts.Token))
	switch p := a.provider.Load(); {
	case bearer != "" && subtle.ConstantTimeCompare(got[:], want[:]) == 1:
		return operator(), nil
	case strings.HasPrefix(bearer, kv.APIKeyPrefix):
		return a.keys.identify(ctx, bearer)
	case p != nil && strings.Count(bearer, ".") == 2:
		return a.identifyJWT(ctx, p, bearer)
	case a.opts.Token == "":
		id := operator()
		id.recheck = func(ctx context.Context) error {
			// Nothing was revoked, so an outage of the store need not end a stream that outlives one.
			if err := a.checkOpen(ctx); !errors.Is(err, ErrUnavailable) {
				return err
			}
			return nil
		}
		return id, a.checkOpen(ctx)
	case bearer == "":
		return identity{}, refuse(ErrUnauthenticated,
			"send the header Authorization: Bearer TOKEN; kctl env prints the token, and kctl console a link for the browser")
	}
	return identity{}, refuse(ErrUnauthenticated, "the token is wrong; kctl env prints the right one")
}

// checkOpen closes a port that has no token once there are callers, since any of them could
// otherwise be the operator by sending nothing. Revoking the last key does not open it again.
func (a *Authenticator) checkOpen(ctx context.Context) error {
	if a.provider.Load() == nil {
		changed, err := a.keys.lastChange(ctx)
		if err != nil || changed.IsZero() {
			return err
		}
	}
	return refuse(ErrUnauthenticated, "this runtime has keys or an identity provider, so --open no longer lets everyone in; "+
		"send Authorization: Bearer KEY, and make the operator's with: kctl keys add NAME --role operator")
}

func (a *Authenticator) identifyJWT(ctx context.Context, p *provider, jwt string) (identity, error) {
	caller, expires, err := p.verify(ctx, jwt)
	if err != nil {
		return identity{}, err
	}
	recheck := func(ctx context.Context) error {
		switch {
		case time.Now().After(expires):
			return errExpiredJWT
		case a.provider.Load() != p:
			return refuse(ErrUnavailable, "the identity provider's settings have changed; send the request again")
		}
		return a.keys.checkNotReserved(ctx, caller)
	}
	return identity{Caller: caller, expires: expires, recheck: recheck}, recheck(ctx)
}

// These three add up to less than the 2 s within which a revoked key must stop.
const (
	// keysMaxAge is how long a process relies on having seen no change to the keys.
	keysMaxAge = 400 * time.Millisecond
	// recheckEvery is how often a request under way has its credentials checked again.
	recheckEvery = 300 * time.Millisecond
	// recheckTimeout is how long it goes on without an answer.
	recheckTimeout = 1200 * time.Millisecond
)

// enforce ends a request once its credentials no longer pass.
func enforce(ctx context.Context, recheck func(context.Context) error, end context.CancelCauseFunc) {
	tick := time.Tick(recheckEvery)
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		attempt, cancel := context.WithTimeout(ctx, recheckTimeout)
		err := recheck(attempt)
		cancel()
		if err != nil {
			end(err)
			return
		}
	}
}
