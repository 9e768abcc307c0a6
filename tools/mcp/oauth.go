package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/auth"
	"github.com/modelcontextprotocol/go-sdk/oauthex"
	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/keel-agents/keel/internal/text"
)

// OAuth says how to get a remote server's tokens. A server that registers clients by itself
// needs none of it for a browser login.
type OAuth struct {
	// ClientID and ClientSecret are those of a client that was registered beforehand.
	ClientID, ClientSecret string
	// Grant is client_credentials, the default with a ClientSecret, or authorization_code,
	// which is the browser login.
	Grant string
	// Scopes replace those that the server asks for.
	Scopes []string
	// Issuer is the only authorization server that gets the client's credentials. Naming it also
	// allows it to have a private address.
	Issuer string
	// TokenURL is where client credentials are exchanged. By default it is discovered.
	TokenURL string
}

const (
	grantClientCredentials = "client_credentials"
	grantAuthorizationCode = "authorization_code"

	// oauthTimeout bounds each request to an authorization server.
	oauthTimeout = 20 * time.Second
	// rememberedTokens is how many of a server's latest tokens are redacted.
	rememberedTokens = 8
)

// usesClientCredentials is false for the browser login.
func (o OAuth) usesClientCredentials() bool {
	return o.Grant == grantClientCredentials || o.Grant == "" && o.ClientSecret != ""
}

// checkOAuth quotes no value but the grant.
func (s settings) checkOAuth() error {
	switch o := s.oauth; {
	case s.url == nil:
		return errors.New("oauth is for a server with a url; give a command its credentials in env")
	case s.hasStaticAuthorization():
		return errors.New("it has both oauth and an Authorization header or a password in its url; remove one")
	case o.Grant != "" && o.Grant != grantClientCredentials && o.Grant != grantAuthorizationCode:
		return fmt.Errorf("oauth.grant is client_credentials or authorization_code, and not %q", text.Line(o.Grant, 40))
	case o.usesClientCredentials() && (o.ClientID == "" || o.ClientSecret == ""):
		return errors.New("client credentials need both oauth.client_id and oauth.client_secret")
	case o.ClientID == "" && o.ClientSecret != "":
		return errors.New("oauth.client_secret needs oauth.client_id")
	case !o.usesClientCredentials() && o.TokenURL != "":
		return errors.New("oauth.token_url is for client credentials; a browser login discovers its own")
	case !isSecureOrEmpty(o.Issuer) || !isSecureOrEmpty(o.TokenURL):
		return errors.New("oauth.issuer and oauth.token_url must be https URLs, except on loopback")
	}
	return nil
}

func (s settings) hasStaticAuthorization() bool {
	for name := range s.headers {
		if strings.EqualFold(name, "Authorization") {
			return true
		}
	}
	return s.url.User != nil
}

func isSecureOrEmpty(address string) bool {
	u, err := url.Parse(address)
	return address == "" || err == nil && (u.Scheme == "https" && u.Host != "" || isLoopbackHTTP(u))
}

func isLoopbackHTTP(u *url.URL) bool {
	return u.Scheme == "http" && (u.Hostname() == "localhost" || net.ParseIP(u.Hostname()).IsLoopback())
}

// authError means that a request was not carried out, for want of a token that the server accepts.
type authError struct{ error }

func isAuthError(err error) bool {
	_, is := errors.AsType[authError](err)
	return is
}

// authorizer gets a remote server's access tokens, by client credentials or from the stored login.
// It outlives the server's connections. The SDK's own hook for this is not used, since its SSE
// transport has none.
type authorizer struct {
	server *server
	client *http.Client

	// renewing holds a value while a token is being renewed, so that concurrent calls share one renewal.
	renewing chan struct{}
	// credentials is set once the token endpoint is known. renewing guards it.
	credentials *clientcredentials.Config

	mu    sync.Mutex
	token *oauth2.Token
	// loginID is that of the login that token came from.
	loginID string
	secrets []string
}

func newAuthorizer(s *server) *authorizer {
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, ForceAttemptHTTP2: true, DisableKeepAlives: true}
	if s.oauth.Issuer != "" {
		// The SDK's discovery refuses private addresses, unless the transport has a dialer of its own.
		transport.DialContext = new(net.Dialer).DialContext
	}
	return &authorizer{server: s, client: &http.Client{Transport: transport, Timeout: oauthTimeout}, renewing: make(chan struct{}, 1)}
}

// roundTrip sends a request with the access token, if there is one. After a 401, which means that
// the server has not acted, it renews the token and sends the request once more. a may be nil.
func (a *authorizer) roundTrip(base http.RoundTripper, req *http.Request) (*http.Response, error) {
	if a == nil {
		return base.RoundTrip(req)
	}
	token := a.current()
	if token != nil && !token.Valid() {
		var err error
		token, err = a.renew(req.Context(), token, nil)
		if err != nil {
			if req.Body != nil {
				req.Body.Close()
			}
			return nil, err
		}
	}
	for renewed := false; ; renewed = true {
		if token != nil {
			req.Header.Set("Authorization", "Bearer "+token.AccessToken)
		}
		resp, err := base.RoundTrip(req)
		if err != nil {
			return nil, err
		}
		challenge := bearerChallenge(resp)
		if resp.StatusCode == http.StatusForbidden && challenge["error"] == "insufficient_scope" {
			resp.Body.Close()
			return nil, authError{fmt.Errorf("its token lacks a scope; list %q in oauth.scopes, and log in again if it has a login", challenge["scope"])}
		}
		usesOAuth := token != nil || challenge != nil || a.server.oauth.ClientID != ""
		if resp.StatusCode != http.StatusUnauthorized || !usesOAuth {
			return resp, nil
		}
		resp.Body.Close()
		if renewed {
			return nil, authError{errors.New("it answers 401 Unauthorized to a token that was just issued; check the client's scopes and audience")}
		}
		token, err = a.renew(req.Context(), token, challenge)
		if err != nil {
			return nil, err
		}
		req = req.Clone(req.Context())
		if req.GetBody != nil {
			req.Body, err = req.GetBody()
			if err != nil {
				return nil, authError{err}
			}
		}
	}
}

// bearerChallenge returns the parameters of a response's Bearer challenge, or nil if it has none.
func bearerChallenge(resp *http.Response) map[string]string {
	challenges, _ := oauthex.ParseWWWAuthenticate(resp.Header.Values("WWW-Authenticate")) // A malformed one counts as none.
	for _, challenge := range challenges {
		if challenge.Scheme != "bearer" {
			continue
		}
		if challenge.Params == nil {
			return map[string]string{}
		}
		return challenge.Params
	}
	return nil
}

// renew returns a token other than stale, which has expired or was refused. It fails with an [authError].
func (a *authorizer) renew(ctx context.Context, stale *oauth2.Token, challenge map[string]string) (token *oauth2.Token, err error) {
	select {
	case a.renewing <- struct{}{}:
		defer func() { <-a.renewing }()
	case <-ctx.Done():
		return nil, authError{context.Cause(ctx)}
	}
	if latest := a.current(); latest != stale && latest.Valid() {
		return latest, nil
	}
	ctx = context.WithValue(ctx, oauth2.HTTPClient, a.client)
	if a.server.oauth.usesClientCredentials() {
		token, err = a.exchangeCredentials(ctx, challenge)
	} else {
		token, err = a.renewLogin(ctx, stale)
	}
	if err != nil {
		return nil, authError{err}
	}
	return token, nil
}

// exchangeCredentials does the work of the SDK's ClientCredentialsHandler, which takes no scopes and
// leaves out the resource parameter that MCP requires.
func (a *authorizer) exchangeCredentials(ctx context.Context, challenge map[string]string) (*oauth2.Token, error) {
	if a.credentials == nil {
		discovered, err := a.discover(ctx, challenge)
		if err != nil {
			return nil, fmt.Errorf("find its token endpoint: %w; oauth.token_url can name it", err)
		}
		a.credentials = discovered
	}
	token, err := a.credentials.Token(ctx)
	if err != nil {
		a.credentials = nil // The endpoint may have moved.
		return nil, fmt.Errorf("get a token with oauth.client_id and client_secret: %w", withoutBody(err))
	}
	a.use(token, "")
	return token, nil
}

// discover finds the token endpoint, and what to ask of it.
func (a *authorizer) discover(ctx context.Context, challenge map[string]string) (*clientcredentials.Config, error) {
	o, resource := a.server.oauth, a.resourceMetadata(ctx, challenge["resource_metadata"])
	config := &clientcredentials.Config{ClientID: o.ClientID, ClientSecret: o.ClientSecret, TokenURL: o.TokenURL, Scopes: o.Scopes}
	if len(config.Scopes) == 0 {
		config.Scopes = strings.Fields(cmp.Or(challenge["scope"], strings.Join(resource.ScopesSupported, " ")))
	}
	if resource.Resource != "" {
		config.EndpointParams = url.Values{"resource": {resource.Resource}}
	}
	if config.TokenURL != "" {
		return config, nil
	}
	issuer := cmp.Or(o.Issuer, resource.AuthorizationServers[0])
	metadata, err := auth.GetAuthServerMetadata(ctx, issuer, a.client)
	if err != nil {
		return nil, err
	}
	if metadata == nil {
		return nil, fmt.Errorf("%s has no OAuth metadata", issuer)
	}
	config.TokenURL = metadata.TokenEndpoint
	return config, nil
}

// resourceMetadata returns what the server publishes of itself under RFC 9728. One that publishes
// nothing is its own authorization server.
func (a *authorizer) resourceMetadata(ctx context.Context, advertised string) *oauthex.ProtectedResourceMetadata {
	const wellKnown = "/.well-known/oauth-protected-resource"
	u := a.server.url
	origin := u.Scheme + "://" + u.Host
	for _, place := range []struct{ url, resource string }{
		{advertised, u.String()}, {origin + wellKnown + u.EscapedPath(), u.String()}, {origin + wellKnown, origin},
	} {
		if place.url == "" {
			continue
		}
		metadata, _ := oauthex.GetProtectedResourceMetadata(ctx, place.url, place.resource, a.client) // Most servers have only one of these.
		if metadata != nil && len(metadata.AuthorizationServers) > 0 {
			return metadata
		}
	}
	return &oauthex.ProtectedResourceMetadata{AuthorizationServers: []string{origin}}
}

// withoutBody leaves out the body of a token endpoint's answer, which x/oauth2 quotes and which may hold tokens.
func withoutBody(err error) error {
	if refusal, ok := errors.AsType[*oauth2.RetrieveError](err); ok {
		return errors.New(strings.TrimSpace("the authorization server answered " + refusal.Response.Status + " " + refusal.ErrorCode + " " + refusal.ErrorDescription))
	}
	return err
}

func (a *authorizer) current() *oauth2.Token {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.token
}

// use makes token the one that is sent. It may be nil.
func (a *authorizer) use(token *oauth2.Token, loginID string) {
	a.mu.Lock()
	a.token, a.loginID = token, loginID
	a.mu.Unlock()
	if token != nil {
		a.remember(token.AccessToken, token.RefreshToken)
	}
}

// remember adds to what [authorizer.redact] hides.
func (a *authorizer) remember(secrets ...string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, secret := range secrets {
		if len(secret) >= shortestSecret {
			a.secrets = append(slices.DeleteFunc(a.secrets, func(known string) bool { return known == secret }), secret)
		}
	}
	a.secrets = a.secrets[max(0, len(a.secrets)-rememberedTokens):]
}

// redact hides the latest tokens, which a server may quote in an error or a result. a may be nil.
func (a *authorizer) redact(words string) string {
	if a == nil {
		return words
	}
	a.mu.Lock()
	secrets := slices.Clone(a.secrets)
	a.mu.Unlock()
	for _, secret := range secrets {
		words = strings.ReplaceAll(words, secret, redacted)
	}
	return words
}
