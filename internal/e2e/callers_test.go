//go:build unix

package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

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
	kctl(0, "ask his --session main --tenant globex --user ann")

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
