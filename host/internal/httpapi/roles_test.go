package httpapi_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/httpapi"
	"github.com/keel-agents/keel/internal/keeltest"
)

// walkers are the columns of [walks]. The run and the session that they ask for are those of acme's ann, with the agent default.
var walkers = []keel.Key{
	{Name: "ann", Tenant: "acme", Role: events.CallerUser},
	{Name: "viewer", Tenant: "acme", Role: events.CallerViewer},
	{Name: "approver", Tenant: "acme", Role: events.CallerApprover},
	{Name: "operator", Tenant: "acme", Role: events.CallerOperator},
	{Name: "root", Role: events.CallerOperator},

	{Name: "bob", Tenant: "acme", Role: events.CallerUser},
	{Name: "other-viewer", Tenant: "globex", Role: events.CallerViewer},
	{Name: "no-tenant-approver", Role: events.CallerApprover},
	{Name: "other-operator", Tenant: "globex", Role: events.CallerOperator},
	{Name: "billing-operator", Role: events.CallerOperator, Agents: []string{"bill*"}},
}

// walk is a request for a route, and what each of the [walkers] gets: "ok" is any 2xx.
type walk struct {
	want string
	// query and body complete the request. prompt is that of the run: "refund" and "ask" wait, and any other ends.
	query, body, prompt string
}

const (
	anyCaller  = "ok  ok  ok  ok  ok    ok  ok  ok  ok  ok"
	rootOnly   = "403 403 403 403 ok    403 403 403 403 403"
	operators  = "403 403 403 ok  ok    403 403 403 ok  ok"
	annsQuery  = "?tenant=acme&user=ann"
	readsRun   = "ok  ok  ok  ok  ok    404 404 404 404 404"
	operates   = "403 403 403 ok  ok    404 404 404 404 404"
	answers    = "403 403 ok  ok  ok    404 404 404 404 404"
	needsNoKey = "public"
)

var walks = map[string]walk{
	"GET /v1/agents":                               {want: anyCaller},
	"POST /v1/agents/{agent}/runs":                 {want: "ok  403 403 ok  ok    ok  403 403 ok  403", body: "hi"},
	"GET /v1/agents/{agent}/sessions":              {want: "ok  ok  ok  ok  ok    ok  ok  ok  ok  403"},
	"GET /v1/agents/{agent}/sessions/{session}":    {want: "ok  ok  ok  ok  ok    404 404 404 404 403", query: annsQuery},
	"DELETE /v1/agents/{agent}/sessions/{session}": {want: "ok  403 403 ok  ok    404 403 403 404 403", query: annsQuery},
	"DELETE /v1/users/{user}":                      {want: "403 403 403 ok  ok    403 403 403 404 403", query: "?tenant=acme&dry_run=true"},
	"GET /v1/runs":                                 {want: anyCaller},
	"GET /v1/runs/{run}":                           {want: readsRun},
	"GET /v1/runs/{run}/events":                    {want: readsRun},
	"GET /v1/runs/{run}/steps/{step}/request":      {want: "403 ok  ok  ok  ok    404 404 404 404 404"},
	"POST /v1/runs/{run}/retry":                    {want: operates, prompt: "fail"},
	"GET /v1/runs/{run}/fork":                      {want: operates},
	"POST /v1/runs/{run}/fork":                     {want: operates, body: `{"at": 1}`},
	"POST /v1/runs/{run}/cancel":                   {want: "ok  403 403 ok  ok    404 404 404 404 404", prompt: "refund"},
	"POST /v1/runs/{run}/approve":                  {want: answers, prompt: "refund"},
	"POST /v1/runs/{run}/deny":                     {want: answers, prompt: "refund"},
	"POST /v1/runs/{run}/answer":                   {want: "ok  403 ok  ok  ok    404 404 404 404 404", prompt: "ask", body: `{"output": "yes"}`},
	"GET /v1/unanswered":                           {want: anyCaller},
	"POST /v1/results/{run}/{token}":               {want: needsNoKey},
	"GET /v1/approvals":                            {want: anyCaller},
	"POST /v1/runs/{run}/scores":                   {want: "ok  403 ok  ok  ok    404 404 404 404 404", body: `{"name": "helpful", "value": 1}`},
	"GET /v1/runs/{run}/scores":                    {want: readsRun},
	"GET /v1/backtests":                            {want: "403 ok  ok  ok  ok    403 ok  ok  ok  ok"},
	"GET /v1/backtests/{backtest}":                 {want: "403 ok  ok  ok  ok    403 404 404 404 404"},
	"GET /v1/usage":                                {want: anyCaller},
	"GET /v1/activity":                             {want: anyCaller},
	"GET /v1/me":                                   {want: anyCaller},
	"GET /v1/keys":                                 {want: operators},
	"POST /v1/keys":                                {want: operators, body: `{"name": "new-{session}", "role": "viewer"}`},
	"DELETE /v1/keys/{key}":                        {want: "403 403 403 ok  ok    403 403 403 404 404"},
	"GET /v1/events":                               {want: anyCaller},
	"POST /v1/events/{subject}":                    {want: rootOnly, body: "{}"},
	"GET /v1/skills":                               {want: rootOnly},
	"GET /v1/skills/{id}":                          {want: rootOnly},
	"GET /v1/triggers":                             {want: rootOnly},
	"GET /v1/deliveries":                           {want: rootOnly},
	"POST /v1/deliveries/retry":                    {want: rootOnly},
	"POST /v1/triggers/{id}/pause":                 {want: rootOnly},
	"POST /v1/triggers/{id}/resume":                {want: rootOnly},
	"POST /v1/console/links":                       {want: rootOnly},
	"GET /metrics":                                 {want: rootOnly},
	"POST /v1/hooks/{name}":                        {want: needsNoKey},
	"POST /v1/console/sign-in":                     {want: needsNoKey},
	"GET /healthz":                                 {want: needsNoKey},
	"GET /readyz":                                  {want: needsNoKey},
	"GET /openapi.yaml":                            {want: needsNoKey},
	"GET /":                                        {want: needsNoKey},
}

func TestEveryRouteWithEveryRole(t *testing.T) {
	routes := httpapi.Routes()
	require.ElementsMatch(t, slices.Collect(maps.Keys(routes)), slices.Collect(maps.Keys(walks)), "say in walks who may use each route")
	r := newDesk(t, "")
	var callers []as
	for _, key := range walkers {
		callers = append(callers, r.addKey(key))
	}
	r.key("acme/spare", events.CallerViewer)
	made := 0
	newRun := func(w walk) *strings.Replacer {
		made++
		session, run := fmt.Sprint("s", made), ""
		switch w.prompt {
		case "refund":
			run = r.waitingAs(callers[0], session, w.prompt)
		case "ask":
			run = r.promptAs(callers[0], session, w.prompt)
			r.awaitRequests(run, 1)
		default:
			run = r.promptAs(callers[0], session, cmp.Or(w.prompt, "hi"))
			r.finish(run)
		}
		r.keepBacktest("bt_"+session, run)
		return strings.NewReplacer("{key}", "spare", "{backtest}", "bt_"+session, "{agent}", "default", "{user}", "ann", "{session}", session, "{run}", run, "{step}", "1", "{subject}", "hooks.x", "{id}", "hooks")
	}

	for name, w := range walks {
		assert.Equal(t, routes[name].Public, w.want == needsNoKey, name)
		if w.want == needsNoKey {
			continue
		}
		names := newRun(w)
		r.do(401, names.Replace(name)+w.query, w.body)
		want := strings.Fields(w.want)
		require.Len(t, want, len(walkers), name)
		for i, who := range callers {
			resp := r.send(names.Replace(name)+w.query, names.Replace(w.body), who...)
			require.NoError(t, resp.Body.Close())
			got := fmt.Sprint(resp.StatusCode)
			if resp.StatusCode/100 == 2 {
				got = "ok"
			}
			assert.Equal(t, want[i], got, "%s as %s", name, walkers[i].Name)
			if got == "404" && strings.Contains(name, "{run}") {
				_, missing := r.try(strings.NewReplacer("{run}", "r_none", "{step}", "1").Replace(name), w.body, who...)
				assert.Equal(t, missing.Raw, r.do(404, names.Replace(name), w.body, who...).Raw, "it must not differ from a run that does not exist")
			}
			if got == "ok" && !strings.HasPrefix(name, "GET") {
				names = newRun(w)
			}
		}
	}
}

func TestListsAndStreamsHaveOnlyWhatTheCallerReaches(t *testing.T) {
	r := newDesk(t, "")
	backend := r.addKey(keel.Key{Name: "web", Tenant: "globex", Role: events.CallerUser, ForUsers: true})
	owners := []as{r.key("acme/ann", events.CallerUser), r.key("acme/bob", events.CallerUser), backend.with("Keel-User", "ann"), r.key("cy", events.CallerUser), root}
	readers := []struct {
		who  as
		sees []int
		feed *reader
	}{
		{who: owners[0], sees: []int{0}},
		{who: owners[2], sees: []int{2}},
		{who: owners[3], sees: []int{3}},
		{who: backend},
		{who: r.key("acme/viewer", events.CallerViewer), sees: []int{0, 1}},
		{who: r.key("globex/operator", events.CallerOperator), sees: []int{2}},
		{who: r.key("approver", events.CallerApprover), sees: []int{3, 4}},
		{who: r.key("root", events.CallerOperator), sees: []int{0, 1, 2, 3, 4}},
	}
	for i := range readers {
		readers[i].feed = r.stream("/v1/events?types=run.started", readers[i].who...)
	}
	var runs []string
	for _, who := range owners {
		runs = append(runs, r.waitingAs(who.with("Idempotency-Key", "same"), "main", "refund"))
	}
	require.Len(t, slices.Compact(slices.Sorted(slices.Values(runs))), len(owners), "one session's name and one id, for each owner")

	for i, reader := range readers {
		var want []string
		for _, owner := range reader.sees {
			want = append(want, runs[owner])
		}
		assert.ElementsMatch(t, want, r.listed(reader.who, "/v1/runs", "runs.#.run"), i)
		assert.ElementsMatch(t, want, r.listed(reader.who, "/v1/runs?session=main&status=waiting", "runs.#.run"), i)
		assert.ElementsMatch(t, want, r.listed(reader.who, "/v1/approvals", "approvals.#.run"), i)
		assert.ElementsMatch(t, want, r.listed(reader.who, sessions, "sessions.#.active_run"), i)
		for _, run := range want {
			assert.Equal(t, run, reader.feed.until(events.TypeRunStarted)[0].event.Run, i)
		}
	}

	for i, reader := range readers {
		assert.Len(t, r.listed(reader.who, "/v1/runs?search=refund", "runs.#.run"), len(reader.sees), i)
	}
	for _, query := range []string{"?user=bob", "?tenant=globex", "?tenant=globex&user=ann"} {
		assert.Empty(t, r.listed(owners[0], "/v1/runs"+query, "runs.#.run"), query)
		assert.Empty(t, r.listed(owners[0], "/v1/approvals"+query, "approvals.#.run"), query)
	}
	assert.Equal(t, runs[:1], r.listed(readers[4].who, "/v1/runs?user=ann", "runs.#.run"))
	assert.Empty(t, r.listed(readers[6].who, "/v1/runs?tenant=acme", "runs.#.run"))

	// Another's cursor is only a position.
	for path, fields := range map[string]string{"/v1/runs": "runs.#.run", "/v1/approvals": "approvals.#.run", sessions: "sessions.#.active_run"} {
		next := r.do(200, "GET "+path+"?limit=1", "", root...).Get("next").String()
		assert.Equal(t, runs[2:3], r.listed(owners[2], path+"?cursor="+next, fields), path)
	}
	assert.Empty(t, r.listed(owners[0], sessions+"?user=bob", "sessions.#.session"))
	assert.Equal(t, []string{"acme"}, r.listed(readers[4].who, sessions+"?user=ann", "sessions.#.tenant"))

	activeRun := func(who as, query string) string {
		return r.do(200, "GET "+sessions+"/main"+query, "", who...).Get("active_run").String()
	}
	for i, who := range owners {
		assert.Equal(t, runs[i], activeRun(who, ""))
	}
	assert.Equal(t, runs[1], activeRun(readers[4].who, "?user=bob"))
	assert.Equal(t, runs[4], activeRun(readers[6].who, "?user="))
	assert.Equal(t, runs[4], activeRun(readers[7].who, ""), "what has no caller is every operator's")

	require.NoError(t, r.host.Close())
	for i, reader := range readers {
		assert.Empty(t, reader.feed.rest(), i)
	}
}

func TestAKeyReachesOnlyItsAgents(t *testing.T) {
	r := newDesk(t, "")
	ann := r.key("acme/ann", events.CallerUser, "def*")
	assert.JSONEq(t, `[{"name": "default", "tools": [], "hosts": []}]`, r.do(200, "GET /v1/agents", "", ann...).Get("agents").Raw)
	for _, agent := range []string{"billing", "missing"} {
		r.refused(403, "not for the agent", "POST /v1/agents/"+agent+"/runs", "hi", ann...)
	}

	run := r.promptAs(ann, "", "delegate")
	child := keeltest.All[events.ToolCall](r.finish(run))[0].ChildRun
	assert.Equal(t, []string{run}, r.listed(ann, "/v1/runs", "runs.#.run"))
	r.do(200, "GET /v1/runs/"+child, "", ann...)
	assert.Equal(t, []string{child}, r.listed(r.key("acme/viewer", events.CallerViewer, "billing"), "/v1/runs", "runs.#.run"))
	r.do(404, "GET /v1/runs/"+child, "", r.key("globex/other", events.CallerViewer)...)

	operator := r.key("acme/op", events.CallerOperator, "def*", "billings")
	stray := r.do(202, "POST /v1/agents/billings/runs", "hi", operator...).Get("run").String()
	r.finish(stray)
	message := r.do(200, "GET /v1/runs/"+stray, "", operator...).Get("error.message").String()
	assert.Contains(t, message, `unknown agent "billings"`)
	assert.NotContains(t, message, `"billing"`)
}

func TestWhatAPromptMaySet(t *testing.T) {
	const post = "POST /v1/agents/default/runs"
	r := newDesk(t, "")
	ann, operator := r.key("acme/ann", events.CallerUser), r.key("acme/op", events.CallerOperator)
	backend := r.addKey(keel.Key{Name: "web", Tenant: "acme", Role: events.CallerUser, ForUsers: true})
	callerOf := func(who as, body string) events.Caller {
		return keeltest.All[events.RunStarted](r.finish(r.do(202, post, body, who...).Get("run").String()))[0].Caller
	}

	for field, value := range map[string]string{"state": `{"a": 1}`, "sections": `{"a": null}`, "model": `"main/m"`} {
		body := fmt.Sprintf(`{"text": "hi", %q: %s}`, field, value)
		r.refused(403, field, post, body, ann...)
		r.refused(403, field, post, `{"specversion": "1.0", "id": "1", "source": "s", "type": "t", "data": `+body+`}`, ann...)
		assert.Equal(t, events.Caller{Tenant: "acme", User: "a%41 é", Role: events.CallerUser}, callerOf(backend.with("Keel-User", "a%41 é"), body))
	}
	for _, who := range []as{ann, backend} {
		r.refused(403, "caller", post, `{"text": "hi", "caller": {"user": "bob"}}`, who...)
		r.refused(403, "trigger", post, `{"specversion": "1.0", "id": "1", "source": "s", "type": "t", "triggerdepth": 1, "data": "hi"}`, who...)
		for _, header := range []string{"Keel-Reply", "Keel-Trigger", "Keel-Run", "Keel-Tenant", "Keel-Chain"} {
			r.refused(403, header, post, "hi", who.with(header, "x")...)
		}
	}
	for _, who := range []as{ann, operator, root} {
		r.refused(403, "--for-users", "GET /v1/runs", "", who.with("Keel-User", "bob")...)
	}
	r.refused(400, "empty", post, "hi", backend.with("Keel-User", "")...)
	r.refused(400, "limit", post, "hi", backend.with("Keel-User", strings.Repeat("x", 300))...)
	r.refused(400, "limit", post, `{"text": "hi", "session": "`+strings.Repeat("x", 600)+`"}`, ann...)

	assert.Equal(t, events.Caller{Tenant: "acme", User: "ann", Role: events.CallerUser}, callerOf(ann, `{"text": "hi", "tools": [], "labels": {"a": "b"}}`))
	assert.Equal(t, events.Caller{Tenant: "acme", User: "op", Role: events.CallerOperator}, callerOf(operator, "hi"))
	assert.Equal(t, events.Caller{Tenant: "acme", User: "bob"}, callerOf(operator, `{"text": "hi", "caller": {"user": "bob"}}`))
	assert.Zero(t, callerOf(root, "hi"))
	const other = `{"text": "hi", "caller": {"tenant": "globex", "user": "bob"}}`
	assert.Equal(t, events.Caller{Tenant: "globex", User: "bob"}, callerOf(root, other))
	r.refused(403, "acme", post, other, operator...)

	asTool := func(who as) as {
		return who.with("Keel-Run", "r_1").with("Keel-Tenant", "globex").with("Keel-User", "cy")
	}
	assert.Equal(t, events.Caller{Tenant: "globex", User: "cy"}, callerOf(asTool(root), "hi"))
	r.refused(400, "tool call", post, other, asTool(root)...)
	r.refused(403, "acme", post, "hi", asTool(operator)...)
}

func TestTheCallerIsTheByOfApprovalsAndCancels(t *testing.T) {
	r := newDesk(t, "")
	ann, approver := r.key("acme/ann", events.CallerUser), r.key("acme/pat", events.CallerApprover)
	for _, verb := range []string{"approve", "deny"} {
		run := r.waitingAs(ann, "", "refund")
		r.do(200, "POST /v1/runs/"+run+"/"+verb, `{"by": "the boss"}`, approver...)
		answer := keeltest.All[events.ApprovalResolved](r.finish(run))[0]
		assert.Equal(t, "acme/pat", answer.By)
		assert.Equal(t, events.Caller{Tenant: "acme", User: "pat", Role: events.CallerApprover}, answer.Caller)
	}
	for by, who := range map[string]as{"acme/ann": ann, "the boss": root} {
		run := r.waitingAs(ann, "", "refund")
		r.do(200, "POST /v1/runs/"+run+"/cancel", `{"by": "the boss"}`, who...)
		assert.Equal(t, by, keeltest.All[events.CancelRequested](r.finish(run))[0].By)
	}
}

func TestAUserAnswersOnlyUnderARuleThatSaysSelf(t *testing.T) {
	r := newDesk(t, "")
	ann := r.key("acme/ann", events.CallerUser)
	run := r.promptAs(ann, "", "both")
	keeltest.Eventually(t, "both calls to wait", func() bool { return len(r.listed(ann, "/v1/approvals", "approvals.#.run")) == 2 })
	waiting, approve := r.do(200, "GET /v1/approvals", "", ann...), "POST /v1/runs/"+run+"/approve"
	call := func(tool string) string {
		return `{"call_id": ` + waiting.Get(`approvals.#(name=="`+tool+`").call_id`).Raw + `}`
	}

	r.refused(400, "call_id", approve, "", ann...)
	r.refused(403, "self: true", approve, call("refund"), ann...)
	r.do(404, approve, call("close"), r.key("acme/bob", events.CallerUser)...)
	r.do(200, approve, call("close"), ann...)
	r.do(409, approve, call("close"), ann...)
	r.refused(403, "self: true", approve, "", ann...)
}

func TestAUserSeesOnlyTheConversation(t *testing.T) {
	r := newDesk(t, "")
	ann := r.addKey(keel.Key{Name: "web", Tenant: "acme", Role: events.CallerUser, ForUsers: true}).with("Keel-User", "ann")
	viewer := r.key("acme/viewer", events.CallerViewer)
	hiddenAt := func(path string, shown ...string) {
		t.Helper()
		assert.Contains(t, r.raw(viewer, path), "HIDDEN", path)
		seen := r.raw(ann, path)
		assert.NotContains(t, seen, "HIDDEN", path)
		for _, part := range shown {
			assert.Contains(t, seen, part, path)
		}
	}

	const body = `{"text": "refund", "session": "main", "skill": "hooks", "state": {"plan": "HIDDEN state"}, "sections": {"tone": "HIDDEN section"}}`
	run := r.do(202, "POST /v1/agents/default/runs", body, ann...).Get("run").String()
	keeltest.Await[events.ApprovalRequested](t, r.host.Client().Follow(r.ctx, run))
	hiddenAt("/v1/approvals", `"arguments":{"amount":7}`)

	feed := r.stream("/v1/events", ann...) // It has missed the model's answer, which has the call's arguments.
	r.do(200, "POST /v1/runs/"+run+"/approve", "", root...)
	live := logOf(feed.until(events.TypeRunEnded))
	assert.JSONEq(t, `{"amount": 7}`, string(keeltest.All[events.ToolCall](live)[0].Arguments))
	encoded, err := json.Marshal(live)
	require.NoError(t, err)
	assert.NotContains(t, string(encoded), "HIDDEN")

	hiddenAt(eventsOf(run), `"input":"refund"`, `"arguments":{"amount":7}`, `"status":"ok"`, `"output":"Done."`)
	assert.NotContains(t, r.raw(ann, eventsOf(run)), "skill")
	hiddenAt(sessions+"/main?user=ann", `"text":"refund"`, `"text":"Done."`)

	failed := r.promptAs(ann, "other", "fail")
	r.finish(failed)
	for _, path := range []string{eventsOf(failed), "/v1/runs/" + failed, "/v1/runs"} {
		hiddenAt(path, `"source":"provider"`)
	}

	assert.Contains(t, r.listed(viewer, "/v1/runs?search=hidden", "runs.#.run"), failed)
	assert.Empty(t, r.listed(ann, "/v1/runs?search=hidden", "runs.#.run"))
	r.do(403, "GET /v1/runs?skill=hooks", "", ann...)
	r.do(403, "GET /v1/runs?model=m", "", ann...)

	fork := r.do(202, "POST /v1/runs/"+run+"/fork", `{"at": 2, "system": "HIDDEN fork"}`, root...).Get("run").String()
	r.finish(fork)
	hiddenAt(eventsOf(fork), `"kind":"fork"`)
}
