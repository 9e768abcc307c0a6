package httpapi_test

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

// stopsWithin is the promise for a credential that is revoked, or has expired.
const stopsWithin = 2 * time.Second

func (a as) token() string { return strings.TrimPrefix(a[1], "Bearer ") }

func TestARevokedKeyStopsOnEveryProcess(t *testing.T) {
	address := fmt.Sprint("127.0.0.1:", keeltest.FreePort(t))
	startNATS(t, t.TempDir(), address)
	r := newRig(t, host.Options{NATS: address, HTTPToken: operatorToken}, obey)
	second := *r
	second.opts.HTTP = "127.0.0.1:0"
	second.start()

	ann, bob := r.key("acme/ann", events.CallerUser), r.key("acme/bob", events.CallerUser)
	run := r.waitingAs(ann, "main", "call")
	streams := []*reader{r.stream(eventsOf(run), ann...), second.stream(eventsOf(run), ann...), second.stream("/v1/events", ann...)}
	others := second.stream("/v1/events", bob...)

	require.NoError(t, r.host.Client().RevokeKey(r.ctx, "ann"))
	revoked := time.Now()
	for _, s := range streams {
		s.rest()
	}
	assert.Less(t, time.Since(revoked), stopsWithin)
	r.refused(401, "revoked", "GET /v1/runs", "", ann...)
	second.refused(401, "revoked", "GET /v1/runs", "", ann...)
	r.promptAs(bob, "", "hi")
	assert.Equal(t, "hi", logOf(others.until(events.TypeRunEnded)).Ended().Output)

	// The same name is the same user, at once, but only in the same tenant.
	again := r.key("acme/ann", events.CallerUser)
	second.do(200, "GET /v1/runs/"+run, "", again...)
	second.do(401, "GET /v1/runs", "", ann...)
	require.NoError(t, r.host.Client().RevokeKey(r.ctx, "ann"))
	second.do(404, "GET /v1/runs/"+run, "", r.key("globex/ann", events.CallerUser)...)
}

func TestAKeyExpires(t *testing.T) {
	r := newRig(t, host.Options{HTTPToken: operatorToken}, obey)
	expires := time.Now().Add(3 * time.Second)
	ann := r.addKey(keel.Key{Name: "ann", Role: events.CallerUser, Expires: expires})
	r.stream("/v1/events", ann...).rest()
	assert.WithinRange(t, time.Now(), expires, expires.Add(stopsWithin))
	r.refused(401, "expired", "GET /v1/runs", "", ann...)
}

func TestAProcessThatCannotReadTheKeysTakesNone(t *testing.T) {
	dir, address := t.TempDir(), fmt.Sprint("127.0.0.1:", keeltest.FreePort(t))
	stop := startNATS(t, dir, address)
	r := newRig(t, host.Options{NATS: address, HTTPToken: operatorToken}, obey)
	admin := r.key("admin", events.CallerOperator)
	feed := r.stream("/v1/events", admin...)

	stop()
	stopped := time.Now()
	feed.rest()
	assert.Less(t, time.Since(stopped), stopsWithin)
	r.refused(503, "cannot be checked", "POST /v1/console/links", "", admin...)
	r.do(201, "POST /v1/console/links", "", root...)

	startNATS(t, dir, address)
	keeltest.Eventually(t, "the key to work again", func() bool {
		status, _ := r.try("POST /v1/console/links", "", admin...)
		return status == 201
	})
}

func TestAKeyIsNotStoredAndOpensNothingElse(t *testing.T) {
	r := newRig(t, host.Options{HTTPToken: operatorToken, Token: operatorToken, Listen: fmt.Sprint("127.0.0.1:", keeltest.FreePort(t))}, obey)
	admin := r.key("admin", events.CallerOperator)
	r.finish(r.promptAs(admin, "", "hi"))
	secret := admin.token()
	for _, wrong := range []string{secret[:len(secret)-1], secret + "A", "keel_", "keel_>_x", "keel_" + strings.Repeat("*", 24) + "_x"} {
		r.refused(401, "wrong", "GET /v1/runs", "", bearer(wrong)...)
	}

	_, err := nats.Connect(r.host.URL(), nats.Token(secret))
	require.ErrorIs(t, err, nats.ErrAuthorization)
	code := r.do(201, "POST /v1/console/links", "", admin...).Get("code").Raw
	assert.Equal(t, secret, r.do(200, "POST /v1/console/sign-in", `{"code": `+code+`}`).Get("token").String(), "a key must not buy the token")

	r.restart()
	r.do(200, "GET /v1/runs", "", admin...)
	require.NoError(t, r.host.Close())
	require.NoError(t, filepath.WalkDir(r.opts.Data, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := os.ReadFile(path)
		assert.NotContains(t, string(content), secret[strings.LastIndex(secret, "_"):], path)
		return err
	}))
}

func TestAKeyClosesAPortThatHasNoToken(t *testing.T) {
	r := newRig(t, host.Options{}, obey)
	feed := r.stream("/v1/events")
	ann := r.key("acme/ann", events.CallerUser)
	feed.rest()
	r.refused(401, "--open", "GET /v1/runs", "")
	r.do(401, "GET /v1/runs", "", bearer("anything")...)
	r.do(200, "GET /v1/runs", "", ann...)
	r.do(403, "GET /metrics", "", ann...)
	r.do(200, "GET /healthz", "")

	require.NoError(t, r.host.Client().RemoveKey(r.ctx, "ann"))
	r.restart()
	r.do(401, "GET /v1/runs", "")
}

func TestAddingListingAndRevokingKeys(t *testing.T) {
	r := newRig(t, host.Options{HTTPToken: operatorToken}, obey)
	client := r.host.Client()
	require.ErrorIs(t, client.RevokeKey(r.ctx, "ann"), keel.ErrUnknownKey)
	for says, key := range map[string]keel.Key{
		"key's name":   {Name: "a b", Role: events.CallerUser},
		"needs a role": {Name: "a"},
		"no role":      {Name: "a", Role: "admin"},
		"glob":         {Name: "a", Role: events.CallerUser, Agents: []string{"["}},
		"tenant":       {Name: "a", Role: events.CallerUser, Tenant: "acme\n"},
		"expired":      {Name: "a", Role: events.CallerUser, Expires: time.Now()},
	} {
		_, err := client.AddKey(r.ctx, key)
		require.ErrorContains(t, err, says)
	}

	var added atomic.Int32
	inParallel(8, func(int) {
		_, err := client.AddKey(r.ctx, keel.Key{Name: "bob", Role: events.CallerViewer})
		if err == nil {
			added.Add(1)
		} else {
			assert.ErrorIs(t, err, keel.ErrKeyExists)
		}
	})
	assert.EqualValues(t, 1, added.Load())

	r.key("acme/ann", events.CallerUser, "a*")
	for range 2 {
		require.NoError(t, client.RevokeKey(r.ctx, "ann"))
	}
	keys, err := client.Keys(r.ctx)
	require.NoError(t, err)
	require.Len(t, keys, 2)
	assert.Equal(t, keel.Key{Name: "ann", Tenant: "acme", Role: events.CallerUser, Agents: []string{"a*"}, Created: keys[0].Created, Revoked: keys[0].Revoked}, keys[0])
	assert.NotZero(t, keys[0].Revoked)
	assert.Zero(t, keys[1].Revoked)
}

func TestAKeyMakesNoKeyThatReachesMore(t *testing.T) {
	const add = "POST /v1/keys"
	r := newDesk(t, "")
	expires := time.Now().Add(48 * time.Hour).UTC()
	maker := r.addKey(keel.Key{Name: "op", Tenant: "acme", Role: events.CallerOperator, Agents: []string{"def*", "?"}, Expires: expires})
	for limit, why := range map[string]string{
		`"tenant": "globex"`: "acme", `"agents": ["*"]`: "def*", `"agents": ["default", "billing"]`: "def*", `"expires_in": "3d"`: "outlast",
	} {
		r.refused(403, why, add, `{"name": "wide", "role": "user", `+limit+`}`, maker...)
	}
	for _, limit := range []string{`"tenant": ""`, `"agents": []`, `"expires_in": ""`} {
		r.do(400, add, `{"name": "wide", "role": "user", `+limit+`}`, root...)
	}

	heir := bearer(r.do(201, add, `{"name": "heir", "role": "operator"}`, maker...).Get("key").Str)
	profile := r.do(200, "GET /v1/me", "", heir...)
	assert.Equal(t, `["acme","heir",["def*","?"],["operate","converse","answer","inspect","read"]]`, profile.Get("[tenant,user,agents,may]").Raw)
	assert.True(t, expires.Equal(profile.Get("expires").Time()))
	r.do(201, add, `{"name": "narrow", "role": "viewer", "agents": ["default"], "expires_in": "1d"}`, maker...)

	r.key("acme/all-agents", events.CallerViewer)
	r.key("globex/gus", events.CallerUser, "default")
	r.do(204, "DELETE /v1/keys/gus", "", root...)
	assert.Equal(t, []string{"heir", "narrow", "op"}, r.listed(maker, "/v1/keys", "keys.#.name"))
	assert.NotContains(t, r.raw(root, "/v1/keys"), "hash")
	for _, name := range []string{"all-agents", "gus"} {
		r.do(404, "DELETE /v1/keys/"+name, "", maker...)
		r.do(409, add, `{"name": "`+name+`", "role": "user"}`, maker...)
	}

	r.do(204, "DELETE /v1/keys/heir", "", maker...)
	keeltest.Eventually(t, "the revoked key to stop", func() bool {
		status, _ := r.try("GET /v1/me", "", heir...)
		return status == 401
	})
}

// tourKeys closes a port that has no token, so it returns a key with which to go on.
func (r *rig) tourKeys() as {
	assert.Equal(r.t, "administer", r.do(200, "GET /v1/me", "").Get("may.0").Str)
	r.refused(400, "role", "POST /v1/keys", `{"name": "root"}`)
	r.do(404, "DELETE /v1/keys/none", "")
	who := bearer(r.do(201, "POST /v1/keys", `{"name": "root", "role": "operator"}`).Get("key").Str)
	r.do(409, "POST /v1/keys", `{"name": "root", "role": "user"}`, who...)
	r.do(403, "POST /v1/keys", `{"name": "ann", "role": "user"}`, r.key("vera", events.CallerViewer)...)
	r.do(204, "DELETE /v1/keys/vera", "", who...)
	r.do(200, "GET /v1/keys", "", who...)
	return who
}
