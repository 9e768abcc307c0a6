//go:build unix

package e2e

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/keeltest"
)

// account runs shell lines in a folder of its own, as one user of the machine who has set nothing up.
type account struct {
	*rig
	home string
}

func (r *rig) newAccount() account { return account{r, r.t.TempDir()} }

func (a account) shell(line string) *exec.Cmd {
	cmd := a.command("sh", "-c", line)
	cmd.Env = slices.DeleteFunc(cmd.Env, func(pair string) bool { return strings.HasPrefix(pair, "NATS_URL=") })
	cmd.Dir, cmd.Env = a.home, append(cmd.Env, "HOME="+a.home, "XDG_CONFIG_HOME=")
	return cmd
}

func (a account) sh(code int, line string) string {
	a.t.Helper()
	p := a.startCommand(a.shell(line))
	require.Equal(a.t, code, a.exitCode(p), line)
	return p.stdout.String() + p.stderr.String()
}

func (a account) launch(flags string) *process {
	cmd := a.shell("exec runtime " + flags)
	cmd.Dir = a.dir
	p := a.startCommand(cmd)
	a.await(&p.stdout, "Keel is ready")
	return p
}

func TestOnlyTheRuntimesOwnUserGetsIn(t *testing.T) {
	r := newRig(t, config, echo)
	owner, stranger := r.newAccount(), r.newAccount()
	web := fmt.Sprint("127.0.0.1:", keeltest.FreePort(t))
	runtime := owner.launch("--log-level debug --http " + web)
	saved, err := os.ReadFile(filepath.Join(r.dir, ".keel", "token"))
	require.NoError(t, err)
	token := strings.TrimSpace(string(saved))

	assert.Contains(t, owner.sh(0, "kctl -s "+strings.Replace(r.url, "127.0.0.1", "localhost", 1)+" ask hello"), "hello")
	assert.Regexp(t, `(?s)refused.*--token.*"token" of its store`, stranger.sh(1, "kctl -s "+r.url+" runs"))
	assert.Contains(t, stranger.sh(0, "KEEL_TOKEN="+token+" kctl -s "+r.url+" runs"), "hello")
	assert.Equal(t, fmt.Sprintf("nats://%s@%s http://%s %[1]s\n", token, r.url, web),
		owner.sh(0, `eval "$(kctl env)"; kctl runs >/dev/null 2>&1 && sh -c 'echo $NATS_URL $KEEL_URL $KEEL_HTTP_TOKEN'`))
	worker := owner.launch("--nats " + r.url)

	code, found := strings.CutPrefix(strings.TrimSpace(owner.sh(0, "kctl console")), "http://"+web+"/#code=")
	require.True(t, found)
	assert.NotContains(t, code, token)
	for _, want := range []int{http.StatusOK, http.StatusUnauthorized} {
		resp, err := http.Post("http://"+web+"/v1/console/sign-in", "application/json", strings.NewReader(`{"code":"`+code+`"}`))
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		assert.Equal(t, want, resp.StatusCode)
	}
	assert.Contains(t, stranger.sh(1, "kctl console --url http://"+web), "KEEL_HTTP_TOKEN")

	runtime.kill()
	assert.Contains(t, owner.launch("").stdout.String(), "kctl env")
	assert.Contains(t, owner.sh(0, "kctl env"), token)
	assert.Contains(t, owner.sh(1, "kctl console"), "--http")
	for _, p := range []*process{runtime, worker} {
		assert.NotContains(t, p.stdout.String()+p.stderr.String(), token)
	}
}

func TestKctlEnvQuotesAGivenToken(t *testing.T) {
	r := newRig(t, config, echo)
	owner := r.newAccount()
	const token = `a'b$(c)@/;"`
	owner.launch(`--http 127.0.0.1:0 --token 'a'\''b$(c)@/;"' --http-token 'a'\''b$(c)@/;"'`)
	assert.Equal(t, token, owner.sh(0, `eval "$(kctl env)"; kctl runs >/dev/null 2>&1 && printf %s "$KEEL_HTTP_TOKEN"`))
}

func TestOpenAsksForNoToken(t *testing.T) {
	r := newRig(t, config, echo)
	r.write(".env", "KEEL_OPEN=true")
	assert.Contains(t, r.serve().stdout.String(), "open to every program")
	nc, err := nats.Connect(r.url, nats.Timeout(keeltest.Patience))
	require.NoError(t, err)
	nc.Close()
	_, complaint := r.do(1, "runtime", "--data", "other", "--listen", "0.0.0.0:0")
	assert.Contains(t, complaint, "--open")
}
