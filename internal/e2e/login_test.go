//go:build unix

package e2e

import (
	"archive/zip"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/keeltest/oauthtest"
	"github.com/keel-agents/keel/kv"
)

func TestAnMCPLoginOutlastsKillsAndStaysSecret(t *testing.T) {
	doc, err := os.ReadFile("../../docs/operations.md")
	require.NoError(t, err)
	_, permissions, _ := strings.Cut(string(doc), "```text\n")
	permissions, _, _ = strings.Cut(permissions, "```")

	site := oauthtest.New(t, false)
	r := newRig(t, strings.Replace(config, "permissions: {", "permissions: {mcps: {allow: [s]}, ", 1)+"mcp: {s: {url: "+site.URL+"}}\n", callThenReport("s__echo"))
	r.startNATS(withJetStream + permissions + `authorization {users: [
		{user: worker, password: p, permissions: $WORKER}, {user: viewer, password: p, permissions: $VIEWER},
		{user: publisher, password: p, permissions: $PUBLISHER}, {user: admin, password: p}]}`)
	as := func(user string, args ...string) []string { return append(args, "--user", user, "--password", "p") }
	kctl := func(args ...string) string {
		out, _ := r.do(0, "kctl", as("admin", args...)...)
		return out
	}
	var workers []*process
	startWorker := func() *process {
		worker := r.spawn("runtime", as("worker", "--nats", r.url)...)
		r.await(&worker.stdout, "Keel is ready")
		workers = append(workers, worker)
		return worker
	}
	var overheard output
	viewer := keeltest.NATS{URL: "viewer:p@" + r.url}.Connect(t)
	for _, subject := range []string{"_INBOX.>", "keel.run.>"} {
		_, err = viewer.Subscribe(subject, func(msg *nats.Msg) { _, _ = overheard.Write(msg.Data) })
		require.NoError(t, err)
	}
	require.NoError(t, viewer.Flush())

	first, second := startWorker(), startWorker()
	assert.Contains(t, kctl("mcp"), "kctl mcp login s")
	login := r.spawn("kctl", as("admin", "mcp", "login", "s")...)
	r.await(&login.stderr, "state=")
	page, err := http.Get(regexp.MustCompile(`http://\S+`).FindString(login.stderr.String()))
	require.NoError(t, err)
	page.Body.Close()
	require.Zero(t, r.exitCode(login))
	keeltest.Eventually(t, "both workers to connect", func() bool { return !strings.Contains(kctl("mcp"), " down ") })

	// This issuer revokes the login if the next worker sends a refresh token that is spent.
	site.ExpireAccessTokens()
	assert.Contains(t, kctl("ask", "go"), "called with Bearer [redacted]")
	first.kill()
	second.kill()
	site.ExpireAccessTokens()
	third := startWorker()
	keeltest.Eventually(t, "a refresh", func() bool { return len(site.Exchanges()) == 3 })
	assert.Contains(t, kctl("ask", "go"), "called with")

	// The worker dies with the lease, before the issuer's answer reaches it.
	site.Set(oauthtest.Settings{AllowRepeats: true, OnRefresh: sync.OnceFunc(third.kill)})
	site.ExpireAccessTokens()
	run := strings.TrimSpace(kctl("ask", "--detach", "go"))
	keeltest.Receive(t, "the kill", third.exited)
	startWorker()
	assert.Contains(t, kctl("watch", run), "called with")

	require.NoError(t, viewer.Flush())
	assert.NotContains(t, overheard.String(), oauthtest.TokenPrefix)
	assert.NotContains(t, overheard.String(), "$KV.KEEL_LOGINS.s", "a read's answer has the value in base64")
	assert.NotContains(t, kctl("runs", "--events"), oauthtest.TokenPrefix)
	for _, p := range append(workers, login) {
		assert.NotRegexp(t, oauthtest.TokenPrefix+"|Violation", p.stdout.String()+p.stderr.String())
	}
	kctl("backup", "keel.backup")
	backup, err := zip.OpenReader(filepath.Join(r.dir, "keel.backup"))
	require.NoError(t, err)
	defer backup.Close()
	var streams string
	for _, file := range backup.File {
		streams += file.Name + " "
	}
	assert.Contains(t, streams, "KV_KEEL_MCP")
	assert.NotContains(t, streams, kv.LoginStream)

	kctl("mcp", "logout", "s")
	_, complaint := r.do(1, "kctl", as("admin", "mcp", "login", "missing")...)
	assert.Contains(t, complaint, "no such MCP server")
}
