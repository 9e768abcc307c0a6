package console_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
)

func TestMain(m *testing.M) {
	keeltest.ForgetKeys()
	m.Run()
	if browser.stop != nil {
		browser.stop()
	}
}

// rig is the shop's runtime, which serves the console.
type rig struct {
	t    *testing.T
	opts host.Options
	host *host.Host
	url  string
	// goOn is closed to let askSlowly finish, and fixed set to let askFlaky.
	goOn  chan struct{}
	fixed atomic.Bool
}

func newRig(t *testing.T, changes ...func(*host.Options)) *rig {
	chromium(t)
	t.Parallel()
	dir, address := t.TempDir(), fmt.Sprint("127.0.0.1:", keeltest.FreePort(t))
	r := &rig{t: t, url: "http://" + address, goOn: make(chan struct{})}
	write := func(name, content string) string {
		path := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		return path
	}
	for id, frontMatter := range shopSkills {
		write("skills/"+id+"/SKILL.md", "---\n"+frontMatter+"\n---\n1. Look the order up.\n2. Say what you found, and what happens next.\n")
	}
	r.opts = host.Options{
		Config: write("keel.yaml", shopConfig), Data: filepath.Join(dir, ".keel"), Sync: time.Minute, HTTP: address,
		Providers: []providers.Service{{Name: "demo", Provider: providers.Func(r.generate)}}, Tools: r.tools(),
		Logger: slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelError})),
	}
	for _, change := range changes {
		change(&r.opts)
	}
	r.start()
	t.Cleanup(r.close)
	return r
}

func (r *rig) start() {
	var err error
	r.host, err = host.Start(keeltest.Context(r.t), r.opts)
	require.NoError(r.t, err)
}

func (r *rig) close() { require.NoError(r.t, r.host.Close()) }

func (r *rig) ctx() context.Context { return keeltest.Context(r.t) }

// code makes the code of a one-time link, as kctl console does.
func (r *rig) code() string {
	request, err := http.NewRequestWithContext(r.ctx(), http.MethodPost, r.url+"/v1/console/links", nil)
	require.NoError(r.t, err)
	request.Header.Set("Authorization", "Bearer "+r.host.HTTPToken())
	reply, err := http.DefaultClient.Do(request)
	require.NoError(r.t, err)
	defer reply.Body.Close()
	require.Equal(r.t, http.StatusCreated, reply.StatusCode)
	var link struct{ Code string }
	require.NoError(r.t, json.NewDecoder(reply.Body).Decode(&link))
	return link.Code
}

// newTab returns a tab that is signed in.
func (r *rig) newTab(failures ...string) *tab {
	b := newTab(r.t, r.url, failures...)
	b.signIn(r.code())
	return b
}

// run prompts the agent "support", and waits for an event of the run.
func (r *rig) run(session, prompt string, until events.Type) string {
	return r.runOn("support", session, prompt, until)
}

func (r *rig) runOn(agent, session, prompt string, until events.Type) string {
	ref, err := r.host.Client().Prompt(r.ctx(), agent, keel.Prompt{Session: session, Text: prompt})
	require.NoError(r.t, err)
	r.await(ref.Run, until)
	return ref.Run
}

func (r *rig) await(run string, until events.Type) events.Event {
	var last events.Event
	for e, err := range r.host.Client().Follow(r.ctx(), run) {
		require.NoError(r.t, err)
		last = e
		if e.Type() == until {
			break
		}
	}
	require.Equal(r.t, until, last.Type(), "the run ended with %+v", last.Data)
	return last
}

// refunded is a run of askRefund that was approved, and has ended.
func (r *rig) refunded(session string) string {
	run := r.run(session, askRefund, events.TypeApprovalRequested)
	r.dawdle(6000)
	require.NoError(r.t, r.host.Client().Approve(r.ctx(), run, keel.Verdict{By: "operator"}))
	r.await(run, events.TypeRunEnded)
	return run
}
