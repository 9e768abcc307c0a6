//go:build unix

package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestKctlActsForACaller(t *testing.T) {
	r := newRig(t, config, echo)
	r.serve()
	kctl := func(code int, line string) string {
		stdout, stderr := r.do(code, "kctl", strings.Fields(line)...)
		if code != 0 {
			return stderr
		}
		return stdout
	}
	const ann = " --tenant acme --user ann"
	started := keeltest.All[events.RunStarted](parseEvents(t, kctl(0, "ask hers --json --session main --label plan=a=b"+ann)))[0]
	assert.Equal(t, events.Caller{Tenant: "acme", User: "ann"}, started.Caller)
	assert.Equal(t, map[string]string{"plan": "a=b"}, started.Labels)
	his := kctl(0, "ask his --detach --session main --tenant globex --user ann --label plan=free")
	assert.Regexp(t, `caller +globex/ann\nlabel +plan=free`, kctl(0, "watch "+his))

	assert.Regexp(t, `(?s)caller +acme/ann.*> hers`, kctl(0, "session show main"+ann))
	assert.Contains(t, kctl(1, "session show main"), "no such session")
	assert.Regexp(t, `(?s)globex/ann.*acme/ann`, kctl(0, "session list"))
	assert.NotContains(t, kctl(0, "session list --tenant acme"), "globex")

	kctl(0, "session snapshot main first"+ann)
	kctl(0, "session restore main first"+ann)
	r.write("main.json", kctl(0, "session export main"+ann))
	kctl(0, "session import main.json --user bob")
	kctl(0, "session delete main"+ann)
	assert.Contains(t, kctl(0, "session show main --user bob"), "> hers")
	assert.Contains(t, kctl(0, "session show main --tenant globex --user ann"), "> his")

	assert.Contains(t, kctl(2, "session delete main --tenant="), "the name is empty")
	assert.Contains(t, kctl(2, "ask hi --label plan"), "name=value")
}

func TestUserBesideAPasswordIsStillTheNATSUser(t *testing.T) {
	r := newRig(t, config, echo)
	r.startNATS(withJetStream + `authorization {users: [{user: ops, password: p}]}`)
	r.await(&r.spawn("runtime", "--nats", r.url, "--user", "ops", "--password", "p").stdout, "Keel is ready")
	callerIn := func(lines string) events.Caller {
		return keeltest.All[events.RunStarted](parseEvents(t, lines))[0].Caller
	}

	lines, _ := r.do(0, "kctl", "ask", "hi", "--json", "--user", "ops", "--password", "p")
	assert.Zero(t, callerIn(lines))
	_, complaint := r.do(2, "kctl", "ask", "hi", "--tenant", "acme", "--user", "ops", "--password", "p")
	assert.Contains(t, complaint, "KEEL_USER")

	ask := r.command("kctl", "ask", "hi", "--json", "--user", "ann")
	ask.Env = append(ask.Env, "KEEL_USER=ops", "KEEL_PASSWORD=p")
	output, err := ask.Output()
	require.NoError(t, err)
	assert.Equal(t, events.Caller{User: "ann"}, callerIn(string(output)))

	ask = r.command("kctl", "ask", "hi", "--json", "--user", "ops", "--password", "p")
	ask.Env = append(ask.Env, "KEEL_USER=other", "KEEL_PASSWORD=other")
	output, err = ask.Output()
	require.NoError(t, err, "the flags replace the environment")
	assert.Zero(t, callerIn(string(output)))
}
