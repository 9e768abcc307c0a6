package mcp_test

import (
	"context"
	"net/url"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/keeltest/oauthtest"
	"github.com/keel-agents/keel/kv"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/mcp"
)

// redirectURL is never visited.
const redirectURL = "http://127.0.0.1:1/callback"

func knownClient() mcp.OAuth {
	return mcp.OAuth{ClientID: oauthtest.ClientID, ClientSecret: oauthtest.ClientSecret}
}

func newStore(t *testing.T) *kv.Store {
	b, err := bus.New(keeltest.Server(t).Connect(t))
	require.NoError(t, err)
	require.NoError(t, b.Store.Provision(t.Context(), 1))
	store := kv.New(b)
	require.NoError(t, store.Provision(t.Context(), 1))
	return store
}

func (r *rig) login() {
	r.t.Helper()
	require.NoError(r.t, r.Login(r.t.Context(), "s", redirectURL, oauthtest.Browser))
	r.Wait(r.t.Context())
	require.Equal(r.t, events.ServerUp, r.Status()[0].State, r.Status()[0].Error)
}

func TestClientCredentials(t *testing.T) {
	for _, transport := range []string{"http", "sse"} {
		site, r := oauthtest.New(t, transport == "sse"), newRig(t)
		r.up(mcp.Config{URL: site.URL, Type: transport, OAuth: knownClient()})
		first := site.Exchanges()[0]
		assert.Equal(t, []string{"client_credentials", site.URL, "read write"}, []string{first.Get("grant_type"), first.Get("resource"), first.Get("scope")})

		site.ExpireAccessTokens()
		assert.NotContains(t, r.call(r.tool("s__echo"), `{}`), oauthtest.TokenPrefix)
		assert.Equal(t, 1, site.Calls())
		assert.Len(t, site.Exchanges(), 2)
	}
}

func TestClientCredentialsWithATokenURLAndScopes(t *testing.T) {
	site, r := oauthtest.New(t, false), newRig(t)
	client := knownClient()
	client.TokenURL, client.Scopes, client.Issuer = site.Issuer+"/token", []string{"read"}, site.Issuer+"/undiscoverable"
	r.up(mcp.Config{URL: site.URL, OAuth: client})
	assert.Equal(t, "read", site.Exchanges()[0].Get("scope"))
	assert.Equal(t, "called with Bearer [redacted]", r.call(r.tool("s__echo"), `{}`))
}

func TestARefusedSecretIsNotQuoted(t *testing.T) {
	site := oauthtest.New(t, false)
	status := newRig(t).start(mcp.Config{URL: site.URL, OAuth: mcp.OAuth{ClientID: oauthtest.ClientID, ClientSecret: "${env:DOTENV_KEY}"}})
	assert.Contains(t, status.Error, "invalid_client not [redacted]")
}

func TestBadOAuthSettings(t *testing.T) {
	const address = "https://example.com/mcp"
	r := newRig(t)
	for want, config := range map[string]mcp.Config{
		"server with a url":         {Command: "x", OAuth: knownClient()},
		"remove one":                {URL: address, OAuth: knownClient(), Headers: map[string]string{"authorization": "x"}},
		`not "password"`:            {URL: address, OAuth: mcp.OAuth{Grant: "password"}},
		"need both":                 {URL: address, OAuth: mcp.OAuth{Grant: "client_credentials", ClientID: "a"}},
		"needs oauth.client_id":     {URL: address, OAuth: mcp.OAuth{Grant: "authorization_code", ClientSecret: "a"}},
		"is for client credentials": {URL: address, OAuth: mcp.OAuth{TokenURL: address}},
		"must be https":             {URL: address, OAuth: mcp.OAuth{Issuer: "http://example.com"}},
		"NOTHING is not set":        {URL: address, OAuth: mcp.OAuth{ClientID: "${env:NOTHING}"}},
	} {
		assert.ErrorContains(t, r.Check("s", config), want)
	}
}

func TestALoginIsSharedAndRefreshedOnce(t *testing.T) {
	site, store := oauthtest.New(t, false), newStore(t)
	workers := []*rig{newRigOn(t, store), newRigOn(t, store), newRigOn(t, store)}
	for _, r := range workers {
		assert.Contains(t, r.start(mcp.Config{URL: site.URL}).Error, "kctl mcp login s")
	}
	workers[0].login()
	assert.Equal(t, site.URL, site.Exchanges()[0].Get("resource"))
	for _, r := range workers[1:] {
		r.SyncLogins(t.Context())
		r.await(events.ServerStatus.Up)
	}

	const rounds, callsEach = 4, 3
	for range rounds {
		site.ExpireAccessTokens()
		var calls sync.WaitGroup
		for i := range callsEach * len(workers) {
			r := workers[i%len(workers)]
			tool := r.tool("s__echo")
			calls.Go(func() {
				_, err := r.try(tool, `{}`)
				assert.NoError(t, err)
			})
		}
		calls.Wait()
	}
	assert.Equal(t, rounds*callsEach*len(workers), site.Calls())
	assert.Len(t, site.Exchanges(), 1+rounds)

	require.NoError(t, workers[1].Logout(t.Context(), "s"))
	for _, r := range workers {
		r.SyncLogins(t.Context())
		r.await(func(s events.ServerStatus) bool { return s.State == events.ServerDown })
	}
	assert.ErrorContains(t, workers[0].Logout(t.Context(), "s"), "no login")
}

func TestALoginThroughFailures(t *testing.T) {
	site, store := oauthtest.New(t, false), newStore(t)
	r := newRigOn(t, store)
	client := knownClient()
	client.Grant, client.Issuer = "authorization_code", site.Issuer
	config := mcp.Config{URL: site.URL, OAuth: client}
	r.start(config)
	r.login()
	echo := r.tool("s__echo")

	t.Run("an issuer that fails for a while", func(t *testing.T) {
		site.Set(oauthtest.Settings{Failing: true})
		site.ExpireAccessTokens()
		_, err := r.try(echo, `{}`)
		require.ErrorIs(t, err, tools.ErrNotBegun)
		assert.ErrorContains(t, err, "answered 500")
		assert.NotContains(t, err.Error(), oauthtest.TokenPrefix)
		site.Set(oauthtest.Settings{})
		r.call(echo, `{}`)
	})
	t.Run("a call that is cancelled during the refresh", func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		site.Set(oauthtest.Settings{OnRefresh: cancel})
		site.ExpireAccessTokens()
		_, _ = echo.Call(ctx, tools.Call{}) // Either outcome is right.
		site.Set(oauthtest.Settings{})
		r.call(echo, `{}`)
	})
	t.Run("a login that is denied keeps the old one", func(t *testing.T) {
		err := r.Login(t.Context(), "s", redirectURL, func(context.Context, string) (url.Values, error) {
			return url.Values{"error": {"access_denied"}}, nil
		})
		assert.ErrorContains(t, err, "access_denied")
		assert.ErrorContains(t, r.Login(t.Context(), "s", "https://example.com/callback", oauthtest.Browser), "loopback")
		r.call(echo, `{}`)
	})
	t.Run("another address gets no token", func(t *testing.T) {
		other := oauthtest.New(t, false)
		assert.Contains(t, newRigOn(t, store).start(mcp.Config{URL: other.URL}).Error, "401 Unauthorized; run kctl mcp login s")
	})
	t.Run("a login that is revoked", func(t *testing.T) {
		site.Revoke()
		_, err := r.try(echo, `{}`)
		require.ErrorIs(t, err, tools.ErrNotBegun)
		assert.ErrorContains(t, err, "revoked; run kctl mcp login s")
		r.login()
		r.call(echo, `{}`)
	})
}

func TestATokenIsRefreshedBeforeItExpires(t *testing.T) {
	site, r := oauthtest.New(t, false), newRigOn(t, newStore(t))
	site.Set(oauthtest.Settings{Lifetime: 1})
	r.start(mcp.Config{URL: site.URL})
	r.login()
	assert.Equal(t, "refresh_token", site.Exchanges()[1].Get("grant_type"), "though the server has refused no token")
}
