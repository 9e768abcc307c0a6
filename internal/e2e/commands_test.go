//go:build unix

package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// listed runs a kctl command with --json, and decodes its lines.
func listed[T any](r *rig, args ...string) (items []T) {
	r.t.Helper()
	lines, _ := r.do(0, "kctl", append(args, "--json")...)
	for line := range strings.Lines(lines) {
		var item T
		require.NoError(r.t, json.Unmarshal([]byte(line), &item))
		items = append(items, item)
	}
	return items
}

func TestKctlListsAndAnswersApprovals(t *testing.T) {
	r := newRig(t, chatConfig, callsFromPrompt)
	r.serve()
	asking := r.spawn("kctl", "ask", writes("a.txt")+" && "+writes("b.txt"))
	keeltest.Eventually(t, "both calls to be told", func() bool { return strings.Count(asking.stderr.String(), "kctl deny") == 2 })
	waiting := listed[keel.Approval](r, "approvals")
	require.Len(t, waiting, 2)
	run, first, second := waiting[0].Run, waiting[0].CallID, waiting[1].CallID
	assert.Contains(t, asking.stderr.String(), "  kctl approve "+run+" "+first+"\n")
	assert.Empty(t, listed[keel.Approval](r, "approvals", "--agent", "helper"))
	one, note := r.do(0, "kctl", "approvals", "--limit", "1")
	assert.NotContains(t, one, "b.txt")
	assert.Contains(t, note, "There are more")
	table, _ := r.do(0, "kctl", "approvals")
	assert.Regexp(t, run+` +`+first+` +default +write_file +\d+s +never +\{"path":"a.txt"`, table)
	whole, _ := r.do(0, "kctl", "approvals", "--full")
	assert.Contains(t, whole, "│ +text\n└ "+run+" "+second)

	_, complaint := r.do(1, "kctl", "approve", run)
	assert.Regexp(t, "(?s)"+first+".*a.txt.*"+second+".*b.txt", complaint)
	r.do(0, "kctl", "deny", "--by", "ana", "--reason", "not that one", run, first)
	_, complaint = r.do(1, "kctl", "approve", run, first)
	assert.Contains(t, complaint, "not waiting for approval")

	watching := r.spawn("kctl", "watch", run)
	r.await(&watching.stderr, "kctl deny "+run+" "+second)
	assert.NotContains(t, watching.stderr.String(), run+" "+first, "that call has its answer")
	done, _ := r.do(0, "kctl", "approve", run)
	assert.Equal(t, "approved "+run+" "+second+"\n", done)
	assert.Zero(t, r.exitCode(asking))
	assert.Zero(t, r.exitCode(watching))
	assert.Equal(t, "|text\n", r.contentOf("a.txt")+"|"+r.contentOf("b.txt"))
	assert.Regexp(t, `(?s)\? write_file .* waits for approval.*! write_file .* denied by ana: not that one.*approved by`, watching.stdout.String())

	r.do(1, "kctl", "approve", run)
	_, complaint = r.do(1, "kctl", "deny", "r_nope")
	assert.Contains(t, complaint, "no such run")
	r.do(2, "kctl", "approve")
}

func TestAPromptThatNobodyCanApproveIsDenied(t *testing.T) {
	r := newRig(t, chatConfig, callsFromPrompt)
	answer, _ := r.do(0, "runtime", "--prompt", delegates(writes("a.txt")))
	assert.Regexp(t, "not approved.*auto_approve.*--chat", answer)
	assert.Empty(t, r.contentOf("a.txt"))

	prompt := r.onTerminal("runtime", "--prompt", writes("a.txt"))
	prompt.answer("y")
	prompt.exitsCleanly()
	assert.Equal(t, "text\n", r.contentOf("a.txt"))
	r.do(2, "runtime", "--chat", "--prompt", "hi")
	r.do(2, "runtime", "--chat", "--agent", "nobody")
}

func TestTheStoryTellsOfWaitsChildrenAndBudgets(t *testing.T) {
	r := newRig(t, chatConfig+`
  frugal: {model: main/m, budget: {tokens: 1}, permissions: {tools: {allow: [cwd]}}}
tools:
  look: {subject: shop.look, bind: {customer: session}}
`, callsFromPrompt)
	r.serve()
	r.service("shop.look", func(*nats.Msg) string { return "found" })
	run := r.prompt(`sleep {"ms":20} && look {} && ` + delegates("hello"))
	story, _ := r.do(0, "kctl", "watch", run)
	assert.Contains(t, story, "sleep for ")
	assert.Contains(t, story, `changed by binding or middleware to: look {"customer":"s_`)
	assert.Equal(t, 1, strings.Count(story, "changed by"))
	child := regexp.MustCompile(`kctl replay (r_\w+)`).FindStringSubmatch(story)
	require.NotNil(t, child)
	story, _ = r.do(0, "kctl", "replay", child[1])
	assert.Contains(t, story, "parent   "+run)

	_, progress := r.do(1, "kctl", "ask", "--agent", "frugal", "cwd {}")
	assert.Regexp(t, "(?s)over_budget in .*1 step,.*raise budget.tokens", progress)
}

func TestKctlManagesMCPServersAndListsTools(t *testing.T) {
	server := mcp.NewServer(&mcp.Implementation{Name: "notes"}, nil)
	mcp.AddTool(server, &mcp.Tool{Name: "find", Description: "Finds a note."},
		func(context.Context, *mcp.CallToolRequest, struct{}) (*mcp.CallToolResult, struct{}, error) {
			return nil, struct{}{}, nil
		})
	handler := mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, nil)
	notes := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		assert.Equal(t, "blue", req.Header.Get("X-Team"))
		handler.ServeHTTP(w, req)
	}))
	t.Cleanup(notes.Close)
	r := newRig(t, chatConfig, callsFromPrompt)
	runtime := r.serve()

	added, _ := r.do(0, "kctl", "mcp", "add", "notes", notes.URL, "--header", "X-Team: blue")
	assert.Equal(t, "notes is up, with 1 tool\n", added)
	added, _ = r.do(1, "kctl", "mcp", "add", "broken", "--env", "WHY=no", "--", "sh", "-c", `echo "$WHY luck" >&2; exit 1`)
	assert.Regexp(t, "broken is down: .*no luck", added)
	r.do(0, "kctl", "mcp", "add", "later", `{"command": "notes-mcp", "disabled": true}`)
	runtime.kill()
	runtime = r.serve()
	table, _ := r.do(0, "kctl", "mcp")
	assert.Regexp(t, `(?s)broken .*later +local +disabled.*notes +local +up +http +1 `, table)

	table, _ = r.do(0, "kctl", "tools", "--agent", "helper")
	assert.Regexp(t, `notes__find +local +default,helper +Finds a note.`, table)
	assert.Empty(t, listed[keel.Tool](r, "tools", "--agent", "nobody"))
	table, _ = r.do(0, "kctl", "agents", "--live", "--config", "absent.yaml")
	assert.Regexp(t, `(?s)default +local .*helper +local +\w`, table)
	served := len(listed[keel.Tool](r, "tools"))

	r.do(0, "kctl", "mcp", "remove", "notes")
	runtime.kill()
	r.serve()
	r.do(1, "kctl", "mcp", "remove", "notes")
	assert.Len(t, listed[keel.MCPServer](r, "mcp", "status"), 2)
	assert.Len(t, listed[keel.Tool](r, "tools"), served-1)
	for _, wrong := range []string{"nope", "add x", "add x {", "add x cmd --env A", "add x cmd --header A:b"} {
		r.do(2, "kctl", strings.Fields("mcp "+wrong)...)
	}
}

func TestDoctor(t *testing.T) {
	r := newRig(t, config, callsOrCounts)
	said, _ := r.do(1, "kctl", "doctor")
	assert.Regexp(t, `ok +config +keel.yaml; agents: default\nfail +server +no server answers.*\n +fix: Start one`, said)
	r.write("bad.yaml", "agents:\n  a:\n    modl: x\n")
	said, _ = r.do(1, "kctl", "doctor", "--config", "bad.yaml")
	assert.Regexp(t, `fail +config +bad.yaml:3`, said)
	r.write("down.yaml", strings.ReplaceAll(config, "$MODEL", fmt.Sprint("http://127.0.0.1:", keeltest.FreePort(t)))+"mcp: {gone: {command: no-such-program}}")
	said, _ = r.do(1, "kctl", "doctor", "--config", "down.yaml")
	assert.Regexp(t, `(?s)fail +providers +main/m: .*refused.*fail +mcp +gone`, said)

	r.serve("--sync", "1s", "--roles", "agents")
	said, _ = r.do(0, "kctl", "doctor")
	assert.Regexp(t, `(?s)warn +runtimes +none has the role tools.*warn +flush .*every 1s.*ok +space`, said)
	assert.Empty(t, r.model.Requests())
	said, _ = r.do(0, "kctl", "doctor", "--call-models", "--json")
	assert.Contains(t, said, `{"check":"providers","status":"ok","detail":"main/m answers"}`)
	assert.Len(t, r.model.Requests(), 1)

	stuck, waiting := r.prompt("pay {}"), r.prompt(`sleep {"ms":600000}`)
	for _, run := range []string{stuck, waiting} {
		keeltest.Await[events.ToolCall](t, r.follow(run))
	}
	said, _ = r.do(1, "kctl", "doctor", "--stuck-after", "1ms")
	assert.Contains(t, said, "kctl cancel "+stuck)
	assert.NotContains(t, said, waiting)

	require.NoError(t, r.nc.Publish("keel.log.r_x.default.s.timer.fired", []byte("nonsense")))
	keeltest.Eventually(t, "a report", func() bool {
		p := r.spawn("kctl", "doctor")
		return r.exitCode(p) == 1 && strings.Contains(p.stdout.String(), "keel.log.r_x")
	})
	r.do(0, "kctl", "doctor", "--clear")
}

func TestKctlSearchesRunsAndPrintsTheirEvents(t *testing.T) {
	r := newRig(t, config, callsOrCounts)
	r.serve("--sync", "1s")
	r.do(0, "kctl", "ask", "--tenant", "acme", "--user", "ann", "--label", "plan=pro", "我想退款")
	r.do(0, "kctl", "ask", `sleep {"ms":300}`)
	r.do(0, "kctl", "ask", "Crème brûlée")
	prompts := func(flags ...string) (found []string) {
		for _, run := range listed[keel.Run](r, append([]string{"runs"}, flags...)...) {
			found = append(found, run.Input)
		}
		return found
	}
	assert.Equal(t, []string{"我想退款"}, prompts("--search", "退款", "--tenant", "acme", "--user", "ann", "--label", "plan=pro"))
	assert.Equal(t, []string{"Crème brûlée"}, prompts("--search", "CREME", "--status", "error,completed", "--status", "waiting", "--model", "main/m"))
	assert.Equal(t, []string{`sleep {"ms":300}`}, prompts("--tool", "sleep"))
	assert.Equal(t, []string{`sleep {"ms":300}`}, prompts("--sort", "cost", "--limit", "1"))
	for _, none := range [][]string{{"--until", "1h"}, {"--skill", "orders"}, {"--user", "bob"}, {"--label", "plan=free"}} {
		assert.Empty(t, prompts(none...), none)
	}
	r.do(2, "kctl", "runs", "--sort", "size")
	r.do(2, "kctl", "runs", "--events", "--total")

	all, _ := r.do(0, "kctl", "runs", "--events")
	assert.Equal(t, 3, strings.Count(all, `"type":"run.ended"`))
	one, _ := r.do(0, "kctl", "runs", "--events", "--tool", "sleep")
	assert.Equal(t, events.StatusCompleted, parseEvents(t, one).Ended().Status)
	assert.Contains(t, all, one)
}

func TestTotalsAndCancelByFilter(t *testing.T) {
	r := newRig(t, strings.Replace(config, "model: main/m", "model: priced", 1)+"models: {priced: {provider: main, id: m, price: {input: 10000, output: 0}}}", callsOrCounts)
	r.serve("--sync", "1s")
	for range 3 {
		r.say("done", "hello")
	}
	table, note := r.do(0, "kctl", "runs", "--session", "done")
	assert.Len(t, strings.Split(strings.TrimSpace(table), "\n"), 4)
	assert.Contains(t, note, "3 runs, 300 tokens in, 30 out, $3.0000")
	total, _ := r.do(0, "kctl", "runs", "--session", "done", "--total", "--json")
	assert.Contains(t, total, `"dollars":3`)

	var runs []string
	for _, session := range []string{"a", "a", "b"} {
		ref, err := r.client.Prompt(r.ctx, "", keel.Prompt{Session: session, Text: `sleep {"ms":600000}`})
		require.NoError(t, err)
		runs = append(runs, ref.Run)
	}
	keeltest.Await[events.ToolCall](t, r.follow(runs[0]))
	keeltest.Await[events.ToolCall](t, r.follow(runs[2]))
	r.do(2, "kctl", "cancel")
	said, _ := r.do(0, "kctl", "cancel", "--agent", "default", "--dry-run")
	assert.Equal(t, 3, strings.Count(said, "would cancel"))
	said, _ = r.do(0, "kctl", "cancel", "--session", "a")
	assert.Equal(t, fmt.Sprintf("cancelled %s\ncancelled %s\n", runs[1], runs[0]), said)
	assert.NotContains(t, r.collect(runs[1]).Types(), "step.start")
	assert.Equal(t, events.StatusCancelled, r.collect(runs[0]).Ended().Status)
	other, err := r.client.Run(r.ctx, runs[2])
	require.NoError(t, err)
	assert.Equal(t, events.StatusWaiting, other.Status)
}
