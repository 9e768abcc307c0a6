//go:build unix

package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/keeltest"
)

func TestKeysFromKctlOutliveAKillAndARestore(t *testing.T) {
	r := newRig(t, config, echo)
	web := fmt.Sprint("127.0.0.1:", keeltest.FreePort(t))
	runtime := r.serve("--http", web)
	status := func(key string) int {
		req, err := http.NewRequestWithContext(r.ctx, http.MethodPost, "http://"+web+"/v1/agents/default/runs", strings.NewReader("hi"))
		require.NoError(t, err)
		req.Close = true
		req.Header.Set("Authorization", "Bearer "+strings.TrimSpace(key))
		resp, err := http.DefaultClient.Do(req)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		return resp.StatusCode
	}
	keys := func(code int, args string) (stdout, stderr string) {
		return r.do(code, "kctl", strings.Fields("keys "+args)...)
	}

	ann, notes := keys(0, "add ann --role user --tenant acme --agents def*,billing --for-users --expires 90d")
	assert.Regexp(t, `^keel_\w+\n$`, ann)
	assert.Empty(t, notes)
	bob, _ := keys(0, "add bob --role user")
	assert.Equal(t, http.StatusAccepted, status(bob))
	for _, wrong := range []string{"", "--role user --expires soon", "--role user --expires 0", "--role user --tenant=", "--role user --agents="} {
		keys(2, "add cy "+wrong)
	}
	_, complaint := keys(1, "add ann --role viewer")
	assert.Contains(t, complaint, "revoke it")
	keys(1, "revoke cy")
	keys(0, "revoke bob")

	listed, _ := keys(0, "list")
	assert.Regexp(t, `ann +user +acme +def\*,billing +yes +\S+ +active until`, listed)
	assert.NotContains(t, listed, "bob")
	all, _ := keys(0, "list --all --json")
	assert.Contains(t, all, `"revoked"`)
	assert.NotRegexp(t, "keel_|hash", all)

	r.do(0, "kctl", "backup", "keel.backup")
	r.do(0, "kctl", "restore", "--data", "restored", "keel.backup")
	for _, store := range []string{".keel", "restored"} {
		runtime.kill()
		runtime = r.serve("--http", web, "--data", store)
		assert.Equal(t, http.StatusAccepted, status(ann), store)
		assert.Equal(t, http.StatusUnauthorized, status(bob), store)
	}

	keeltest.Eventually(t, "bob's session", func() bool {
		sessions, _ := r.do(0, "kctl", "session", "list", "--json")
		return strings.Contains(sessions, `"bob"`)
	})
	_, notes = keys(0, "add bob --role user")
	assert.Contains(t, notes, "has sessions already")
}
