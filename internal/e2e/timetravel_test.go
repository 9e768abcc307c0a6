//go:build unix

package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/verified"
)

func TestALongSessionFitsASmallWindowThroughAKill(t *testing.T) {
	const window, turns = 2000, 120
	var summaries atomic.Int32
	compacting := make(chan struct{})
	r := newRig(t, strings.NewReplacer("main/m", "small", `"*"`, "look").Replace(config)+"models:\n  small: {provider: main, id: m, context_window: 2000}\n",
		func(req keeltest.Request, reply *keeltest.Reply) {
			assert.LessOrEqual(t, len(req.Body)/4, window, "a strict server would refuse it")
			switch {
			case len(req.Tools) == 0 && summaries.Add(1) == 3:
				close(compacting)
				<-reply.Done()
			case len(req.Tools) == 0:
				reply.Say(strings.Repeat("The story so far. ", 50))
			case req.Results() == nil:
				reply.Call("look", "{}")
			default:
				reply.Say(req.Prompt())
			}
		})
	process := r.serve("--sync", "1s")
	r.service("shop.look", func(*nats.Msg) string { return strings.Repeat("found ", 200) })
	runs := make([]string, turns)
	for i := range runs {
		ref, err := r.client.Prompt(r.ctx, "", keel.Prompt{Session: "s", Text: fmt.Sprint("turn ", i)})
		require.NoError(t, err)
		runs[i] = ref.Run
	}
	keeltest.Receive(t, "the third compaction", compacting)
	process.kill()
	r.serve("--sync", "1s")

	retries := 0
	for i, run := range runs {
		log := r.collect(run)
		require.Equal(t, fmt.Sprint("turn ", i), log.Ended().Output)
		retries += len(keeltest.All[events.LLMRetry](log))
	}
	assert.Equal(t, 1, retries)
	assert.Greater(t, summaries.Load(), int32(20))
	session, err := r.client.Session(r.ctx, "", "s")
	require.NoError(t, err)
	assert.Len(t, session.Messages, 4*len(runs))
}

func TestTimeTravelFromTheCommandLine(t *testing.T) {
	var down atomic.Bool
	var paid atomic.Int32
	r := newRig(t, config, func(req keeltest.Request, reply *keeltest.Reply) {
		switch results := req.Results(); {
		case results == nil:
			reply.Call("pay", `{"amount":70}`)
		case down.Load():
			reply.Fail(http.StatusBadRequest, "down")
		default:
			reply.Say(req.Model + ": " + results[0])
		}
	})
	process := r.serve()
	r.service("shop.pay", func(*nats.Msg) string { return fmt.Sprint("paid ", paid.Add(1)) })
	kctl := func(code int, args ...string) string {
		t.Helper()
		stdout, stderr := r.do(code, "kctl", args...)
		return stdout + stderr
	}

	down.Store(true)
	kctl(1, "ask", "--session", "order 7", "refund")
	down.Store(false)
	kctl(2, "retry")
	assert.Contains(t, kctl(0, "retry", "--since", "1h", "--dry-run"), "would retry r_")
	run, failed, _ := strings.Cut(strings.TrimSpace(kctl(0, "retry", "--since", "1h")), " retries ")
	assert.NotContains(t, kctl(0, "retry", failed, "--dry-run"), "would retry")
	assert.Equal(t, "m: paid 1", r.collect(run).Ended().Output)
	assert.Contains(t, kctl(0, "retry", "--since", "1h"), "No runs to retry")
	assert.Contains(t, kctl(1, "retry", run), "it completed")
	assert.Contains(t, kctl(0, "fork", run, "--at", "1", "--model", "main/other", "--result", "pay=declined"), "other: declined")
	assert.Contains(t, kctl(0, "fork", failed, "--recorded"), "pay ok (recorded): paid 1")
	assert.Contains(t, kctl(1, "fork", run, "--at", "9"), "choose one from 1 to 1")
	assert.EqualValues(t, 1, paid.Load())

	assert.Regexp(t, `(?s)turn 1 .*completed.*> refund\n.*m: paid 1`, kctl(0, "session", "show", "order 7"))
	kctl(0, "session", "snapshot", "order 7", "paid")
	r.write("s.json", kctl(0, "session", "export", "order 7"))
	kctl(0, "session", "import", "s.json", "--as", "copy")
	kctl(0, "session", "restore", "order 7", "paid")
	kctl(0, "session", "delete", "order 7")
	assert.Contains(t, kctl(1, "session", "show", "order 7"), "no such session")
	assert.Regexp(t, `default +copy +1 `, kctl(0, "session", "list"))

	require.NoError(t, os.MkdirAll(filepath.Join(r.dir, "skills/tone"), 0o700))
	r.write("skills/tone/SKILL.md", "---\nname: tone\ndescription: How to write.\n---\nBe kind.")
	run = strings.TrimSpace(kctl(0, "ask", "--detach", "--session", "copy", "again"))
	r.collect(run)
	assert.Contains(t, kctl(0, "replay", run, "--verify", "--speed", "100"), "verified")
	var request keel.Request
	require.NoError(t, json.Unmarshal([]byte(kctl(0, "replay", run, "--step", "2", "--request")), &request))
	assert.Len(t, request.Messages, 7)
	r.write("run.jsonl", kctl(0, "replay", run, "--json"))
	verified.AllRuns(t, r.client)
	process.kill()

	assert.Equal(t, "ok      run.jsonl\n", kctl(0, "test", "run.jsonl"))
	r.write("AGENTS.md", "Mind the cents.")
	r.write("keel.yaml", strings.NewReplacer("$MODEL", "http://127.0.0.1:1", "permissions: {",
		"approve: [{tool: pay, when: args.amount > 50}]\n    permissions: {skills: {allow: [tone]}, ").Replace(config))
	report := kctl(1, "test", "run.jsonl")
	for _, line := range []string{"the system prompt, in steps 1 to 2", "+Mind the cents.", "How to write.", "the call to pay", `+it needs approval, with {"amount":70}`} {
		assert.Contains(t, report, line)
	}
	assert.Contains(t, kctl(0, "test", "--update", "run.jsonl"), "updated")
	kctl(0, "test", "run.jsonl")
	r.dir = filepath.Dir(r.dir) // AGENTS.md is beside the config, wherever the command runs.
	kctl(0, "test", "--config", "my project/keel.yaml", "my project/run.jsonl")
	assert.Contains(t, kctl(1, "test", "my project/s.json"), "not a run as kctl replay --json saves one")
}
