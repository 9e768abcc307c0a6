package httpapi_test

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/oauth2-proxy/mockoidc"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

// issuer is an OpenID Connect provider in this process.
type issuer struct {
	t      *testing.T
	server *mockoidc.MockOIDC
	// mu guards down, and the server's signing key.
	mu   sync.Mutex
	down bool
}

func newIssuer(t *testing.T) *issuer {
	server, err := mockoidc.NewServer(nil)
	require.NoError(t, err)
	i := &issuer{t: t, server: server}
	require.NoError(t, server.AddMiddleware(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			i.mu.Lock()
			defer i.mu.Unlock()
			if i.down {
				w.WriteHeader(http.StatusBadGateway)
				return
			}
			next.ServeHTTP(w, r)
		})
	}))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, server.Start(listener, nil))
	t.Cleanup(func() { require.NoError(t, server.Server.Close()) })
	return i
}

func (i *issuer) config(mapping string) string {
	return fmt.Sprintf("auth:\n  oidc: {issuer: %q, audience: keel, %s}\n", i.server.Issuer(), mapping)
}

func (i *issuer) setDown(down bool) {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.down = down
}

func (i *issuer) rotate() {
	pair, err := mockoidc.RandomKeypair(2048)
	require.NoError(i.t, err)
	i.mu.Lock()
	defer i.mu.Unlock()
	i.server.Keypair = pair
}

// sign returns a token of acme's user ann, with some claims replaced. A nil value removes one.
func (i *issuer) sign(changes jwt.MapClaims) as {
	claims := jwt.MapClaims{"iss": i.server.Issuer(), "aud": "keel", "exp": time.Now().Add(time.Hour).Unix(), "sub": "ann", "org": "acme", "role": "user"}
	maps.Copy(claims, changes)
	maps.DeleteFunc(claims, func(_ string, value any) bool { return value == nil })
	i.mu.Lock()
	defer i.mu.Unlock()
	token, err := i.server.Keypair.SignJWT(claims)
	require.NoError(i.t, err)
	return bearer(token)
}

const fromClaims = "tenant: claims.org, user: claims.sub, role: claims.role"

func TestAJWTNamesTheCaller(t *testing.T) {
	idp := newIssuer(t)
	r := newDesk(t, idp.config(fromClaims))
	ann := idp.sign(nil)
	run := r.waitingAs(ann, "main", "refund")
	r.do(404, "GET /v1/runs/"+run, "", idp.sign(jwt.MapClaims{"org": 42})...)
	r.do(403, "GET /v1/runs", "", ann.with("Keel-User", "bob")...)
	r.do(200, "POST /v1/runs/"+run+"/approve", "", idp.sign(jwt.MapClaims{"sub": "pat", "role": "approver"})...)
	log := r.finish(run)
	assert.Equal(t, events.Caller{Tenant: "acme", User: "ann", Role: events.CallerUser}, keeltest.All[events.RunStarted](log)[0].Caller)
	assert.Equal(t, "acme/pat", keeltest.All[events.ApprovalResolved](log)[0].By)
	r.refused(403, "outlast", "POST /v1/keys", `{"name": "mine", "role": "operator", "expires_in": "2h"}`, idp.sign(jwt.MapClaims{"role": "operator"})...)

	for _, bad := range []struct {
		says   string
		claims jwt.MapClaims
	}{
		{"audience", jwt.MapClaims{"aud": "another-app"}},
		{"audience", jwt.MapClaims{"aud": nil}},
		{"different provider", jwt.MapClaims{"iss": idp.server.Issuer() + "2"}},
		{"expired", jwt.MapClaims{"exp": time.Now().Add(-time.Second).Unix()}},
		{"expired", jwt.MapClaims{"exp": nil}},
		{"not before", jwt.MapClaims{"nbf": time.Now().Add(time.Hour).Unix()}},
		{"its tenant", jwt.MapClaims{"org": nil, "role": "operator"}},
		{"its tenant", jwt.MapClaims{"org": "", "role": "operator"}},
		{"its tenant", jwt.MapClaims{"org": json.RawMessage("null")}},
		{"its tenant", jwt.MapClaims{"org": []string{"acme"}}},
		{"its user", jwt.MapClaims{"sub": nil}},
		{"its role", jwt.MapClaims{"role": nil}},
		{"no role", jwt.MapClaims{"role": "admin"}},
	} {
		r.refused(401, bad.says, "GET /v1/runs", "", idp.sign(bad.claims)...)
	}

	encode := base64.RawURLEncoding.EncodeToString
	own, operators := strings.Split(ann.token(), "."), strings.Split(idp.sign(jwt.MapClaims{"role": "operator"}).token(), ".")
	for _, forged := range []string{own[0] + "." + operators[1] + "." + own[2], encode([]byte(`{"alg":"none"}`)) + "." + operators[1] + ".", ".."} {
		r.refused(401, "not valid", "GET /v1/runs", "", bearer(forged)...)
	}
}

func TestTheIssuerRotatesItsKeyAndGoesDown(t *testing.T) {
	idp := newIssuer(t)
	idp.setDown(true)
	r := newDesk(t, idp.config(fromClaims))
	old := idp.sign(nil)
	r.refused(503, "identity provider", "GET /v1/runs", "", old...)
	r.do(200, "GET /v1/runs", "", root...)
	idp.setDown(false)
	r.do(200, "GET /v1/runs", "", old...)

	idp.rotate()
	idp.setDown(true)
	r.do(200, "GET /v1/runs", "", old...)
	r.refused(503, "identity provider", "GET /v1/runs", "", idp.sign(nil)...)
	idp.setDown(false)
	r.do(200, "GET /v1/runs", "", idp.sign(nil)...)
	keeltest.Eventually(t, "the old key to be dropped", func() bool {
		status, _ := r.try("GET /v1/runs", "", old...)
		return status == http.StatusUnauthorized
	})
}

func TestAStreamEndsWithItsJWT(t *testing.T) {
	idp := newIssuer(t)
	r := newDesk(t, idp.config(fromClaims))
	expires := time.Now().Add(4 * time.Second).Truncate(time.Second)
	r.stream("/v1/events", idp.sign(jwt.MapClaims{"exp": expires.Unix()})...).rest()
	assert.WithinRange(t, time.Now(), expires, expires.Add(stopsWithin))
}

func TestTheIssuerIsReloadedAndClosesAnOpenPort(t *testing.T) {
	idp := newIssuer(t)
	r := newRig(t, host.Options{}, obey)
	anonymous := r.stream("/v1/events")
	r.write("keel.yaml", config+idp.config(""))
	anonymous.rest()
	r.refused(401, "--open", "GET /v1/runs", "")

	ann := idp.sign(jwt.MapClaims{"role": "operator"})
	assert.Equal(t, events.Caller{User: "ann", Role: events.CallerUser}, keeltest.All[events.RunStarted](r.finish(r.promptAs(ann, "", "hi")))[0].Caller)
	feed := r.stream("/v1/events", ann...)
	r.write("keel.yaml", config+strings.Replace(idp.config(""), "audience: keel", "audience: other", 1))
	feed.rest()
	r.refused(401, "audience", "GET /v1/runs", "", ann...)
}

func TestAJWTCannotBeAKeysUserByAccident(t *testing.T) {
	idp := newIssuer(t)
	r := newDesk(t, idp.config(fromClaims))
	run := r.promptAs(r.key("acme/ann", events.CallerUser), "", "hi")
	r.refused(403, "--release", "GET /v1/runs/"+run, "", idp.sign(nil)...)
	r.do(404, "GET /v1/runs/"+run, "", idp.sign(jwt.MapClaims{"org": "globex"})...)
	require.NoError(t, r.host.Client().RevokeKey(r.ctx, "ann"))
	r.restart()
	r.do(403, "GET /v1/runs/"+run, "", idp.sign(nil)...)

	require.NoError(t, r.host.Client().RemoveKey(r.ctx, "ann"))
	keeltest.Eventually(t, "the name to be free", func() bool {
		status, _ := r.try("GET /v1/runs/"+run, "", idp.sign(nil)...)
		return status == http.StatusOK
	})
}

func TestABadIssuerStopsTheStart(t *testing.T) {
	t.Parallel()
	const valid = "issuer: 'https://login.example', audience: keel, "
	for entry, says := range map[string]string{
		"":                                "auth.oidc.issuer",
		"issuer: 'http://login.example'":  "https://",
		"issuer: 'https://login.example'": "auth.oidc.audience",
		valid + "role: user":              "quotes",
		valid + `tenant: "${UNSET:-}"`:    "auth.oidc.tenant",
	} {
		path := filepath.Join(t.TempDir(), "keel.yaml")
		require.NoError(t, os.WriteFile(path, []byte("auth: {oidc: {"+entry+"}}"), 0o600))
		_, err := host.Start(keeltest.Context(t), host.Options{Config: path, Data: keeltest.StoreDir(t), Open: true})
		assert.ErrorContains(t, err, says, entry)
	}
}
