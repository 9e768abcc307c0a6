package auth

import (
	"log/slog"
	"net/http"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/oauth2-proxy/mockoidc"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/config"
)

// The rest of this package is tested through the routes, in package httpapi.
func TestAWithdrawnSigningKeyLastsOnlyUntilTheRenewal(t *testing.T) {
	server, err := mockoidc.Run()
	require.NoError(t, err)
	defer server.Server.Close()
	issuer, err := config.Config{File: &config.File{Auth: config.Auth{OIDC: &config.OIDC{Issuer: server.Issuer(), Audience: "keel"}}}}.Issuer()
	require.NoError(t, err)
	p := newProvider(issuer, &http.Client{}, slog.New(slog.DiscardHandler))
	sign := func() string {
		token, err := server.Keypair.SignJWT(jwt.MapClaims{"iss": server.Issuer(), "aud": "keel", "sub": "ann", "exp": time.Now().Add(time.Hour).Unix()})
		require.NoError(t, err)
		return token
	}
	verify := func(token string) error {
		_, _, err := p.verify(t.Context(), token)
		return err
	}
	makeRenewalDue := func() { p.current.Store(&discovery{verifier: p.current.Load().verifier}) }

	old := sign()
	require.NoError(t, verify(old))
	server.Keypair, err = mockoidc.RandomKeypair(2048)
	require.NoError(t, err)
	makeRenewalDue()
	require.ErrorIs(t, verify(old), ErrUnauthenticated)

	require.NoError(t, server.Shutdown())
	makeRenewalDue()
	require.NoError(t, verify(sign()), "an issuer that is down leaves the known keys")
}
