//go:build linux

package chaos

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/verified"
)

// hookedWorker is the argument that makes the test binary a worker with hooks, which the runtime cannot have.
const hookedWorker = "hooked-worker"

// serveWithHooks answers job-1 itself, takes the receipt out of the model's answer to job-2, and refuses job-3's.
func serveWithHooks(url string) {
	h, err := host.Start(context.Background(), host.Options{Config: "keel.yaml", NATS: url, Roles: []host.Role{host.RoleAgents}, Hooks: []agents.Hook{{
		Answer: func(_ context.Context, _ events.Ref, p events.Prompt) (string, error) {
			return map[string]string{"job-1": "canned"}[p.Text], nil
		},
		Check: func(_ context.Context, _ events.Ref, d *agents.Draft) error {
			if d.Prompt.Text == "job-3" {
				return errors.New("no")
			}
			d.Text = receiptFormat.ReplaceAllString(d.Text, "redacted")
			return nil
		},
	}}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("Keel is ready")
	log.Fatal(<-h.Failed())
}

// crashWithHooks is [crash] for a session of those three jobs. It judges them itself, and returns the first worker's writes.
func crashWithHooks(t *testing.T, at crashPoint) []string {
	jobs := []*job{{name: "job-1"}, {name: "job-2"}, {name: "job-3"}}
	server := keeltest.Server(t)
	tr := newTrial(t, "", plan{{jobs: jobs}}, 0)
	u := tr.connectUsers(server)
	wire := tr.crashProxy(strings.TrimPrefix(server.URL, "nats://"), at)
	self, err := os.Executable()
	require.NoError(t, err)
	victim, successor := tr.process("victim", "Keel is ready", self, hookedWorker, wire.address), tr.process("successor", "Keel is ready", self, hookedWorker, server.URL)
	victim.start()
	defer wire.arm(victim, successor)()

	var outputs []string
	ctx := keeltest.Context(t)
	for _, j := range jobs {
		run := keeltest.Collect(t, u.client.Stream(ctx, "", keel.Prompt{Session: "s", ID: j.name, Text: j.name}))
		outputs = append(outputs, run.Ended().Output)
		assert.NotRegexp(t, receiptFormat, fmt.Sprint(run), "an unchecked answer is in the stream")
		assert.Len(t, keeltest.All[events.HookResult](run), 1)
		claimed := len(keeltest.All[events.StepStart](run)) + len(keeltest.All[events.LLMRetry](run))
		assert.LessOrEqual(t, len(tr.world.ledger.byKey()[stepKey(j.name, 1)]), claimed, askedAgain)
	}
	assert.Equal(t, []string{"canned", "job-2/step-1 redacted", ""}, outputs)
	sessions, err := u.js.KeyValue(ctx, "KEEL_SESSIONS")
	require.NoError(t, err)
	keeltest.Eventually(t, "the held answers to be erased", func() bool {
		keys, err := sessions.Keys(ctx)
		return err == nil && !strings.Contains(strings.Join(keys, " "), ".held.")
	})
	verified.AllRuns(t, u.client)
	tr.mustBeClean()
	return wire.list()
}

func TestACrashAtEveryWriteOfARunWithHooks(t *testing.T) {
	t.Parallel()
	var cases sync.WaitGroup
	defer cases.Wait()
	slots := make(chan struct{}, crashesAtOnce)
	for i, write := range crashWithHooks(t, crashPoint{}) {
		// The writes around a check are never skipped.
		aroundCheck := strings.Contains(write, ".held.") || strings.Contains(write, string(events.TypeHookResult))
		if !aroundCheck && (uint64(i)+*seed)%chosenStride() != 0 {
			continue
		}
		for _, at := range []crashPoint{{write, false}, {write, true}} {
			slots <- struct{}{}
			cases.Go(func() {
				defer func() { <-slots }()
				t.Run(at.String(), func(t *testing.T) { crashWithHooks(t, at) })
			})
		}
	}
}
