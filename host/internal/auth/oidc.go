package auth

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"
	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/config"
	"github.com/keel-agents/keel/internal/text"
)

const (
	// issuerTimeout bounds each request to the issuer.
	issuerTimeout = 5 * time.Second
	// renewEvery is how long a signing key is trusted after the issuer has withdrawn it. The
	// library fetches the keys only for a token that they do not fit, and might keep it for ever.
	renewEvery = 5 * time.Minute
	// renewRetry is how long the known keys serve on when the issuer is down, before the next try.
	renewRetry = 30 * time.Second
)

var (
	errExpiredJWT = refuse(ErrUnauthenticated, "the token has expired; get a new one from the identity provider")
	errIssuerDown = refuse(ErrUnavailable, "the token cannot be checked, because the identity provider does not answer as it should; try again")
)

// provider verifies one issuer's JWTs. It first contacts the issuer when a token comes.
type provider struct {
	issuer      *config.Issuer
	http        *http.Client
	log         *slog.Logger
	current     atomic.Pointer[discovery]
	discovering singleflight.Group
}

type discovery struct {
	verifier *oidc.IDTokenVerifier
	renewAt  time.Time
}

func newProvider(issuer *config.Issuer, client *http.Client, log *slog.Logger) *provider {
	paced := pacedTransport{next: client.Transport, limit: rate.NewLimiter(1, 10)}
	if paced.next == nil {
		paced.next = http.DefaultTransport
	}
	return &provider{issuer: issuer, log: log, http: &http.Client{Transport: paced, Timeout: issuerTimeout}}
}

// verify checks a JWT's signature, issuer, audience and times, and returns its caller and its expiry.
func (p *provider) verify(ctx context.Context, jwt string) (events.Caller, time.Time, error) {
	verifier, err := p.verifier(ctx)
	if err != nil {
		return events.Caller{}, time.Time{}, err
	}
	token, err := verifier.Verify(ctx, jwt)
	if err != nil {
		return events.Caller{}, time.Time{}, p.explain(err)
	}
	var claims json.RawMessage
	if err := token.Claims(&claims); err != nil {
		return events.Caller{}, time.Time{}, p.explain(err)
	}
	caller, err := p.issuer.Caller(claims)
	if err != nil {
		return events.Caller{}, time.Time{}, refuse(ErrUnauthenticated, "the token names no caller: %s", text.Line(err.Error(), 300))
	}
	return caller, token.Expiry, nil
}

// explain tells a bad token from an issuer that is down, after which a client should not sign in again.
func (p *provider) explain(err error) error {
	if _, expired := errors.AsType[*oidc.TokenExpiredError](err); expired {
		return errExpiredJWT
	}
	// The library keeps only the text of this error.
	if strings.HasPrefix(err.Error(), "failed to verify signature: fetching keys") {
		p.log.Warn("cannot fetch the identity provider's keys", "issuer", p.issuer.Issuer, "error", text.Line(err.Error(), 300))
		return errIssuerDown
	}
	return refuse(ErrUnauthenticated, "the token is not valid: %s", text.Line(err.Error(), 300))
}

func (p *provider) verifier(ctx context.Context) (*oidc.IDTokenVerifier, error) {
	if known := p.current.Load(); known == nil || time.Now().After(known.renewAt) {
		select {
		case <-ctx.Done():
			return nil, errIssuerDown
		case <-p.discovering.DoChan("", p.discover):
		}
	}
	known := p.current.Load()
	if known == nil {
		return nil, errIssuerDown
	}
	return known.verifier, nil
}

// discover reads the issuer's settings, and starts again with none of its keys. If that fails, the known ones stay.
func (p *provider) discover() (any, error) {
	found, err := oidc.NewProvider(oidc.ClientContext(context.Background(), p.http), p.issuer.Issuer)
	if err != nil {
		p.log.Warn("cannot read the identity provider's settings", "issuer", p.issuer.Issuer, "error", text.Line(err.Error(), 300))
		if known := p.current.Load(); known != nil {
			p.current.Store(&discovery{verifier: known.verifier, renewAt: time.Now().Add(renewRetry)})
		}
		return nil, err
	}
	p.current.Store(&discovery{verifier: found.Verifier(&oidc.Config{ClientID: p.issuer.Audience}), renewAt: time.Now().Add(renewEvery)})
	return nil, nil
}

// pacedTransport keeps forged tokens, each of which has the keys fetched again, from flooding the issuer.
type pacedTransport struct {
	next  http.RoundTripper
	limit *rate.Limiter
}

func (t pacedTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	if err := t.limit.Wait(r.Context()); err != nil {
		return nil, err
	}
	return t.next.RoundTrip(r)
}

// IssuerURL returns the address of the identity provider whose JWTs are taken, or "" if there is none.
func (a *Authenticator) IssuerURL() string {
	if p := a.provider.Load(); p != nil {
		return p.issuer.Issuer
	}
	return ""
}
