package mcp

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/modelcontextprotocol/go-sdk/auth"
	"github.com/modelcontextprotocol/go-sdk/oauthex"
	"golang.org/x/oauth2"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
)

const (
	// refreshPoll is the pause while another worker refreshes a login, or the store is failing.
	refreshPoll = 100 * time.Millisecond
	// loginReadTimeout keeps a store that is failing from delaying a server that needs no login.
	loginReadTimeout = 2 * time.Second
)

// Browser has a person visit an authorization URL, and returns the query of the redirect that follows.
type Browser func(ctx context.Context, authorizationURL string) (url.Values, error)

// Login logs in to a remote server with OAuth's authorization code flow, and stores the tokens for
// every manager on [Options.Store]. redirectURL is where the browser is sent afterwards, and must be
// on loopback. The server then connects anew: at once here, and elsewhere after [Manager.SyncLogins].
//
// It fails with [ErrUnknownServer], or if the server's config gives it other credentials. A login that
// fails leaves the earlier one as it was.
func (m *Manager) Login(ctx context.Context, name, redirectURL string, browser Browser) error {
	a, err := m.loginOf(name)
	if err != nil {
		return err
	}
	if u, err := url.Parse(redirectURL); err != nil || !isLoopbackHTTP(u) {
		return errors.New("the redirect URL must be on loopback, such as http://127.0.0.1:8976/callback")
	}
	login, err := a.authorize(ctx, redirectURL, browser)
	if err != nil {
		return fmt.Errorf("log in to %s: %s", name, a.server.describe(withoutBody(err)))
	}
	return a.replaceLogin(ctx, login)
}

// Logout forgets the stored login to a server, which need not exist any more. The authorization
// server is not told.
func (m *Manager) Logout(ctx context.Context, name string) error {
	if m.opts.Store == nil {
		return errNoStore
	}
	login, revision, err := m.opts.Store.Login(ctx, name)
	if err != nil {
		return err
	}
	if login.ID == "" {
		return fmt.Errorf("there is no login to %q", name)
	}
	if err := m.opts.Store.SaveLogin(ctx, name, kv.Login{}, revision); err != nil {
		return err
	}
	m.SyncLogins(ctx)
	return nil
}

// SyncLogins reconnects each server whose login another process has made, replaced or removed.
func (m *Manager) SyncLogins(ctx context.Context) {
	m.mu.Lock()
	servers := slices.Collect(maps.Values(m.servers))
	m.mu.Unlock()
	for _, s := range servers {
		if changed := s.auth.loadLogin(ctx); changed {
			s.reconnect()
		}
	}
}

var errNoStore = errors.New("logins need a store")

func (m *Manager) loginOf(name string) (*authorizer, error) {
	m.mu.Lock()
	s := m.servers[name]
	m.mu.Unlock()
	switch {
	case s == nil:
		return nil, fmt.Errorf("%w: %q", ErrUnknownServer, name)
	case s.url == nil:
		return nil, fmt.Errorf("%s is a command, and only a server with a url has a login", name)
	case s.disabled:
		return nil, fmt.Errorf("%s is disabled; enable it first", name)
	case s.auth == nil:
		return nil, fmt.Errorf("%s has an Authorization header or a password in its url; remove that to log in", name)
	case s.oauth.usesClientCredentials():
		return nil, fmt.Errorf("%s uses client credentials; to log in with that client, set oauth.grant: authorization_code", name)
	case m.opts.Store == nil:
		return nil, errNoStore
	}
	return s.auth, nil
}

// authorize runs the SDK's flow: discovery, registration, PKCE and the exchange of the code.
func (a *authorizer) authorize(ctx context.Context, redirectURL string, browser Browser) (login kv.Login, err error) {
	o := a.server.oauth
	config := &auth.AuthorizationCodeHandlerConfig{
		RedirectURL: redirectURL, Client: a.client, RequestRefreshToken: true, AcceptUnadvertisedIss: true,
		AuthorizationCodeFetcher: func(ctx context.Context, args *auth.AuthorizationArgs) (*auth.AuthorizationResult, error) {
			query, err := browser(ctx, args.URL)
			if err != nil {
				return nil, err
			}
			if query.Has("error") {
				return nil, fmt.Errorf("the authorization server answered %s %s", query.Get("error"), query.Get("error_description"))
			}
			a.remember(query.Get("code"))
			return &auth.AuthorizationResult{Code: query.Get("code"), State: query.Get("state"), Iss: query.Get("iss")}, nil
		},
		NewTokenSource: func(_ context.Context, client *oauth2.Config, token *oauth2.Token) (oauth2.TokenSource, error) {
			login = withToken(kv.Login{
				ID: rand.Text(), Resource: a.resource(), TokenURL: client.Endpoint.TokenURL, AuthStyle: int(client.Endpoint.AuthStyle),
				ClientID: client.ClientID, ClientSecret: client.ClientSecret,
			}, token)
			return oauth2.StaticTokenSource(token), nil // A refresh by the SDK would not be stored.
		},
	}
	if len(o.Scopes) > 0 {
		config.ScopeFilter = func([]string) []string { return slices.Clone(o.Scopes) }
	}
	if o.ClientID == "" {
		config.DynamicClientRegistrationConfig = &auth.DynamicClientRegistrationConfig{Metadata: &oauthex.ClientRegistrationMetadata{
			ClientName: "Keel", RedirectURIs: []string{redirectURL}, TokenEndpointAuthMethod: "none",
			GrantTypes: []string{grantAuthorizationCode, "refresh_token"}, ResponseTypes: []string{"code"},
		}}
	} else {
		config.PreregisteredClient = &oauthex.ClientCredentials{ClientID: o.ClientID, Issuer: o.Issuer}
		if o.ClientSecret != "" {
			config.PreregisteredClient.ClientSecretAuth = &oauthex.ClientSecretAuth{ClientSecret: o.ClientSecret}
		}
	}
	handler, err := auth.NewAuthorizationCodeHandler(config)
	if err != nil {
		return login, err
	}
	challenge, err := a.probe(ctx)
	if err != nil {
		return login, err
	}
	defer challenge.Body.Close()
	if err := handler.Authorize(ctx, challenge.Request, challenge); err != nil {
		if o.ClientID == "" && strings.Contains(err.Error(), "regist") { // The SDK's errors have no types.
			return login, fmt.Errorf("%w; register a client with the server's provider, and set oauth.client_id", err)
		}
		return login, err
	}
	if login.ID == "" {
		return login, fmt.Errorf("it answers %s, and offers no login", challenge.Status)
	}
	return login, nil
}

// probe sends a request with no token, for the challenge that says where to log in.
func (a *authorizer) probe(ctx context.Context) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, a.server.url.String(), strings.NewReader(`{"jsonrpc":"2.0","id":1,"method":"ping"}`))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "application/json")
	req.Header.Set("Accept", "application/json, text/event-stream")
	for name, value := range a.server.headers {
		req.Header.Set(name, value)
	}
	client := *a.client
	// The headers are only for the configured address.
	client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return client.Do(req)
}

// resource identifies the server's address, so that an edit of its url sends the tokens nowhere else.
func (a *authorizer) resource() string {
	u := a.server.url
	return naming.Digest(u.Scheme, u.Host, strings.TrimRight(u.Path, "/"))
}

func withToken(login kv.Login, token *oauth2.Token) kv.Login {
	login.AccessToken, login.RefreshToken, login.Expiry = token.AccessToken, token.RefreshToken, token.Expiry
	return login
}

func tokenOf(login kv.Login) *oauth2.Token {
	return &oauth2.Token{AccessToken: login.AccessToken, RefreshToken: login.RefreshToken, Expiry: login.Expiry}
}

// replaceLogin stores a new login over whatever is there, and connects with it.
func (a *authorizer) replaceLogin(ctx context.Context, login kv.Login) error {
	s := a.server
	for {
		_, revision, err := s.manager.opts.Store.Login(ctx, s.name)
		if err == nil {
			err = s.manager.opts.Store.SaveLogin(ctx, s.name, login, revision)
		}
		if errors.Is(err, bus.ErrConflict) {
			continue
		}
		if err != nil {
			return fmt.Errorf("store the login: %w", err)
		}
		a.loadLogin(ctx)
		s.reconnect()
		return nil
	}
}

// storedLogin returns the zero value for a login that was made for another address.
func (a *authorizer) storedLogin(ctx context.Context) (kv.Login, uint64, error) {
	store := a.server.manager.opts.Store
	if store == nil {
		return kv.Login{}, 0, nil
	}
	login, revision, err := store.Login(ctx, a.server.name)
	if login.Resource != a.resource() {
		return kv.Login{}, revision, err
	}
	a.remember(login.ClientSecret, login.AccessToken, login.RefreshToken)
	return login, revision, err
}

// loadLogin takes up the stored login if it is not the one in use, and reports whether it did. a may be nil.
func (a *authorizer) loadLogin(ctx context.Context) (changed bool) {
	if a == nil || a.server.disabled || a.server.oauth.usesClientCredentials() {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, loginReadTimeout)
	defer cancel()
	login, _, err := a.storedLogin(ctx)
	a.mu.Lock()
	defer a.mu.Unlock()
	if err != nil || login.ID == a.loginID { // After an error, a 401 or the next sync reads it again.
		return false
	}
	a.token, a.loginID = nil, login.ID
	if login.ID != "" {
		a.token = tokenOf(login)
	}
	return true
}

// renewLogin returns the login's access token, and refreshes it unless another worker has.
//
// Many issuers replace the refresh token at each use, and revoke the login if an old one comes again.
// So one worker refreshes at a time, under a lease, and with the token that it has read under that lease.
func (a *authorizer) renewLogin(ctx context.Context, stale *oauth2.Token) (*oauth2.Token, error) {
	s := a.server
	isFresh := func(login kv.Login) bool {
		return tokenOf(login).Valid() && (stale == nil || login.AccessToken != stale.AccessToken)
	}
	for {
		login, _, err := a.storedLogin(ctx)
		switch {
		case err != nil:
			return nil, fmt.Errorf("read its login: %w", err)
		case login.ID == "":
			return nil, fmt.Errorf("it answers 401 Unauthorized; run kctl mcp login %s, or give it oauth or headers", s.name)
		case isFresh(login):
			token := tokenOf(login)
			a.use(token, login.ID)
			return token, nil
		case login.RefreshToken == "":
			return nil, fmt.Errorf("its login has expired or was revoked; run kctl mcp login %s", s.name)
		}

		var token *oauth2.Token
		var refreshErr error
		// Once the issuer has been asked, only its answer keeps the login alive, so no cancel may cut that short.
		detached := context.WithoutCancel(ctx)
		leaseErr := s.manager.opts.Store.WithLoginLease(detached, s.name, func(context.Context) {
			token, refreshErr = a.refresh(detached, login)
		})
		switch {
		case token != nil || refreshErr != nil:
			return token, refreshErr
		case leaseErr != nil && !errors.Is(leaseErr, bus.ErrConflict):
			return nil, fmt.Errorf("refresh its login: %w", leaseErr)
		}
		if err := bus.Pause(ctx, refreshPoll); err != nil {
			return nil, err
		}
	}
}

// refresh trades a login's refresh token for new tokens, and stores them. It returns neither a token nor
// an error if the stored login has changed, and must be read again.
func (a *authorizer) refresh(ctx context.Context, seen kv.Login) (*oauth2.Token, error) {
	login, revision, err := a.storedLogin(ctx)
	if err != nil || login.ID != seen.ID || login.AccessToken != seen.AccessToken || login.RefreshToken != seen.RefreshToken {
		return nil, err
	}
	client := oauth2.Config{
		ClientID: login.ClientID, ClientSecret: login.ClientSecret,
		Endpoint: oauth2.Endpoint{TokenURL: login.TokenURL, AuthStyle: oauth2.AuthStyle(login.AuthStyle)},
	}
	if o := a.server.oauth; o.ClientID == login.ClientID {
		client.ClientSecret = cmp.Or(o.ClientSecret, login.ClientSecret) // The config's may have been rotated.
	}
	token, err := client.TokenSource(ctx, &oauth2.Token{RefreshToken: login.RefreshToken}).Token()
	if refusal, _ := errors.AsType[*oauth2.RetrieveError](err); refusal != nil && refusal.ErrorCode == "invalid_grant" {
		// The login stays as it is stored: a worker that lost its lease may be about to save newer tokens.
		return nil, fmt.Errorf("its login has expired or was revoked; run kctl mcp login %s", a.server.name)
	}
	if err != nil {
		return nil, fmt.Errorf("refresh its login: %w", withoutBody(err))
	}
	a.remember(token.AccessToken, token.RefreshToken)
	err = a.saveRefreshed(ctx, withToken(login, token), revision)
	if errors.Is(err, bus.ErrConflict) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("store its refreshed login: %w", err)
	}
	a.use(token, login.ID)
	return token, nil
}

// saveRefreshed retries for as long as the manager is open, since the stored refresh token may be spent.
func (a *authorizer) saveRefreshed(ctx context.Context, login kv.Login, revision uint64) error {
	m := a.server.manager
	for {
		err := m.opts.Store.SaveLogin(ctx, a.server.name, login, revision)
		if err == nil || errors.Is(err, bus.ErrConflict) {
			return err
		}
		if closed := bus.Pause(m.ctx, refreshPoll); closed != nil {
			return err
		}
	}
}

// awaitRenewal waits for a refresh that is under way to be stored, and allows no other. a may be nil.
func (a *authorizer) awaitRenewal() {
	if a != nil {
		a.renewing <- struct{}{}
	}
}
