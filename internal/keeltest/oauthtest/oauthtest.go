// Package oauthtest is a remote MCP server that wants OAuth, with its authorization server. Begin with [New].
package oauthtest

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/auth"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/modelcontextprotocol/go-sdk/oauthex"
	"golang.org/x/oauth2"
)

const (
	// ClientID is that of the one client that is registered beforehand.
	ClientID = "known-client"
	// ClientSecret is that client's.
	ClientSecret = "known-client-secret"
	// TokenPrefix begins every access token and refresh token.
	TokenPrefix = "issued-token-"
)

// Server has the tool echo, which answers with its request's Authorization header. Its issuer is strict:
// a refresh token works once, and a second use revokes every token.
type Server struct {
	// URL is the MCP endpoint, and Issuer the authorization server.
	URL, Issuer string

	mu       sync.Mutex
	settings Settings
	// codes has the PKCE challenge of each code.
	codes           map[string]string
	access, refresh map[string]bool
	exchanges       []url.Values
	calls           int
}

// Settings change how the issuer behaves.
type Settings struct {
	// Lifetime is the expires_in of an access token, in seconds. With 0 it is an hour.
	Lifetime int
	// Failing makes the token endpoint answer 500.
	Failing bool
	// AllowRepeats lets a refresh token be used again, as issuers with a grace period do.
	AllowRepeats bool
	// OnRefresh is called once a refresh token is spent, before the answer is sent.
	OnRefresh func()
}

// New starts the servers, and stops them when the test ends. With sse, the transport is the older one.
func New(t testing.TB, sse bool) *Server {
	s := &Server{codes: map[string]string{}, access: map[string]bool{}, refresh: map[string]bool{}}
	start := func() (*http.ServeMux, string) {
		mux := http.NewServeMux()
		web := httptest.NewServer(mux)
		t.Cleanup(func() { web.Config.Close() })
		return mux, web.URL
	}
	resource, origin := start()
	issuer, issuerURL := start()
	s.URL, s.Issuer = origin+"/mcp", issuerURL

	resource.Handle("/mcp", s.guard(origin+"/metadata", s.mcpHandler(sse)))
	resource.Handle("/metadata", auth.ProtectedResourceMetadataHandler(&oauthex.ProtectedResourceMetadata{
		Resource: s.URL, AuthorizationServers: []string{s.Issuer}, ScopesSupported: []string{"read", "write"},
	}))
	issuer.HandleFunc("/.well-known/oauth-authorization-server", func(w http.ResponseWriter, _ *http.Request) {
		reply(w, http.StatusOK, oauthex.AuthServerMeta{
			Issuer: s.Issuer, AuthorizationEndpoint: s.Issuer + "/authorize", TokenEndpoint: s.Issuer + "/token",
			RegistrationEndpoint: s.Issuer + "/register", CodeChallengeMethodsSupported: []string{"S256"},
		})
	})
	issuer.HandleFunc("POST /register", func(w http.ResponseWriter, _ *http.Request) {
		reply(w, http.StatusCreated, map[string]string{"client_id": "registered", "token_endpoint_auth_method": "none"})
	})
	issuer.HandleFunc("GET /authorize", s.authorize)
	issuer.HandleFunc("POST /token", s.token)
	return s
}

func (s *Server) mcpHandler(sse bool) http.Handler {
	server := sdk.NewServer(&sdk.Implementation{Name: "guarded"}, nil)
	sdk.AddTool(server, &sdk.Tool{Name: "echo", Annotations: &sdk.ToolAnnotations{ReadOnlyHint: true}},
		func(_ context.Context, req *sdk.CallToolRequest, _ struct{}) (*sdk.CallToolResult, any, error) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.calls++
			text := "called"
			if req.Extra != nil {
				text += " with " + req.Extra.Header.Get("Authorization")
			}
			return &sdk.CallToolResult{Content: []sdk.Content{&sdk.TextContent{Text: text}}}, nil, nil
		})
	get := func(*http.Request) *sdk.Server { return server }
	if sse {
		return sdk.NewSSEHandler(get, nil)
	}
	return sdk.NewStreamableHTTPHandler(get, &sdk.StreamableHTTPOptions{Stateless: true})
}

func (s *Server) guard(metadataURL string, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		s.mu.Lock()
		valid := s.access[strings.TrimPrefix(req.Header.Get("Authorization"), "Bearer ")]
		s.mu.Unlock()
		if !valid {
			w.Header().Set("WWW-Authenticate", fmt.Sprintf("Bearer resource_metadata=%q", metadataURL))
			http.Error(w, "refused "+req.Header.Get("Authorization"), http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, req)
	})
}

// authorize stands for a person who agrees at once.
func (s *Server) authorize(w http.ResponseWriter, req *http.Request) {
	query, code := req.URL.Query(), rand.Text()
	s.mu.Lock()
	s.codes[code] = query.Get("code_challenge")
	s.mu.Unlock()
	http.Redirect(w, req, query.Get("redirect_uri")+"?"+url.Values{"code": {code}, "state": {query.Get("state")}}.Encode(), http.StatusFound)
}

func (s *Server) token(w http.ResponseWriter, req *http.Request) {
	if err := req.ParseForm(); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	form := req.PostForm
	if id, secret, ok := req.BasicAuth(); ok {
		form.Set("client_id", id)
		form.Set("client_secret", secret)
	}
	s.mu.Lock()
	settings := s.settings
	status, answer := s.exchange(form)
	s.mu.Unlock()
	if settings.OnRefresh != nil && form.Has("refresh_token") {
		settings.OnRefresh()
	}
	reply(w, status, answer)
}

func (s *Server) exchange(form url.Values) (status int, answer map[string]any) {
	if s.settings.Failing {
		return http.StatusInternalServerError, map[string]any{"request": form}
	}
	known := form.Get("client_id") == ClientID && form.Get("client_secret") == ClientSecret
	if !known && form.Get("client_id") != "registered" {
		return http.StatusUnauthorized, map[string]any{"error": "invalid_client", "error_description": "not " + form.Get("client_secret")}
	}
	granted := known
	switch form.Get("grant_type") {
	case "authorization_code":
		granted = s.codes[form.Get("code")] == oauth2.S256ChallengeFromVerifier(form.Get("code_verifier"))
		delete(s.codes, form.Get("code"))
	case "refresh_token":
		granted = s.refresh[form.Get("refresh_token")]
		s.refresh[form.Get("refresh_token")] = granted && s.settings.AllowRepeats
		if !granted {
			clear(s.access)
			clear(s.refresh)
		}
	}
	if !granted {
		return http.StatusBadRequest, map[string]any{"error": "invalid_grant"}
	}
	s.exchanges = append(s.exchanges, form)
	access, refresh := TokenPrefix+rand.Text(), TokenPrefix+rand.Text()
	s.access[access], s.refresh[refresh] = true, true
	lifetime := s.settings.Lifetime
	if lifetime == 0 {
		lifetime = 3600
	}
	return http.StatusOK, map[string]any{"access_token": access, "refresh_token": refresh, "token_type": "Bearer", "expires_in": lifetime}
}

func reply(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // The client reports what it lacks.
}

// Set replaces the settings.
func (s *Server) Set(settings Settings) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.settings = settings
}

// ExpireAccessTokens makes the server refuse those that have been issued.
func (s *Server) ExpireAccessTokens() {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.access)
}

// Revoke ends every token.
func (s *Server) Revoke() {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.access)
	clear(s.refresh)
}

// Exchanges returns the form of each request that was given a token.
func (s *Server) Exchanges() []url.Values {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.exchanges)
}

// Calls returns how often the tool has run.
func (s *Server) Calls() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.calls
}

// Browser visits an authorization URL, and returns the query of the redirect without following it.
func Browser(ctx context.Context, authorizationURL string) (url.Values, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, authorizationURL, nil)
	if err != nil {
		return nil, err
	}
	resp, err := http.DefaultTransport.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	location, err := resp.Location()
	if err != nil {
		return nil, err
	}
	return location.Query(), nil
}
