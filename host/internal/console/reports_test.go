package console_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/backtest"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/kv"
)

// goTo changes the address, and loads nothing.
func (b *tab) goTo(place string) {
	b.t.Helper()
	eval[any](b, script("location.hash = %s", "#/"+place))
}

// fill replaces the text of a field by typing.
func (b *tab) fill(selector, text string) {
	b.t.Helper()
	b.see(selector, "")
	eval[any](b, script("{ const field = document.querySelector(%s); field.focus(); field.select(); }", selector))
	b.press(text)
}

// runFor is [rig.run] for a user of the tenant acme, in a session named main.
func (r *rig) runFor(user, prompt string, until events.Type) string {
	ref, err := r.host.Client().For(events.Caller{Tenant: "acme", User: user}).Prompt(r.ctx(), "support", keel.Prompt{Session: "main", Text: prompt})
	require.NoError(r.t, err)
	r.await(ref.Run, until)
	return ref.Run
}

// The pages share a runtime and a tab, since starting those takes longer than the checks.
func TestThePagesThatReport(t *testing.T) {
	if testing.Short() {
		t.Skip("it drives a browser through many pages, and runs without -short")
	}
	endpoint := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusInternalServerError)
	}))
	t.Cleanup(endpoint.Close)
	r := newRig(t, func(opts *host.Options) {
		config := shopConfig + fmt.Sprintf("notify: {ops: {url: %q, on: [approval.requested]}}\n", endpoint.URL)
		require.NoError(t, os.WriteFile(opts.Config, []byte(config), 0o600))
	})
	completed := r.runFor("ann", askSizes, events.TypeRunEnded)
	r.runFor(markup, askFlaky, events.TypeRunEnded)
	r.runFor("bob", askRefund, events.TypeApprovalRequested)
	b := r.newTab()

	checkOverview(b)
	checkScores(r, b, completed)
	checkUsage(b)
	checkBacktests(r, b, completed)

	b.goTo("deliveries")
	b.see("tbody", "approval.requested")
	b.see("tbody .why", "500")
	b.look("deliveries")
	b.click("tbody button", "Retry")
	b.see("[role=status]", "1 delivery is being sent again")
	b.goTo("deliveries?status=failed")
	b.see(".empty", "No delivery matches")
}

func checkOverview(b *tab) {
	b.see("h1", "Overview")
	b.see(".attention .due", "1 call to approve")
	b.see(".plot figcaption", "4 in all") // One is a sub-agent's.
	b.see(".plot figcaption", "1 25% of the runs")
	b.see(".plot figcaption", "$0.0")
	b.until(`[...document.querySelectorAll(".chart[role=img]")].filter((e) => e.ariaLabel.includes("Highest at") && [...e.querySelectorAll("i")].some((bar) => bar.offsetHeight > 50)).length === 4`)
	b.look("overview")
	b.click("summary", "These figures as a table")
	b.until(`document.querySelectorAll("details tbody tr").length === 14`)

	b.click(".plot a", "Failures")
	b.see("h1", "Runs")
	b.see("tbody", askFlaky)
	b.seeNo("tbody", askSizes)

	b.goTo("?status=completed") // The list of runs once had this address.
	b.see("tbody", askSizes)
	b.see("h1", "Runs")
}

func checkScores(r *rig, b *tab, run string) {
	b.goTo("runs/" + run)
	b.click(".scores summary", "Give another score")
	b.fill(".scores [name=name]", "accuracy")
	b.fill(".scores [name=value]", "0.75")
	b.fill(".scores [name=note]", markup)
	b.click(".scores button", "Save")
	b.see(".scores li", "accuracy 0.75")
	b.seeAsText(".scores li")
	b.look("scores")

	b.goTo("sessions/support/main?tenant=acme&user=ann")
	b.click(`.thread [aria-label="Not helpful"]`, "")
	b.see(`[aria-label="Not helpful"][aria-pressed=true]`, "")
	b.click(`.thread [aria-label="Helpful"]`, "")
	b.see(`[aria-label="Helpful"][aria-pressed=true]`, "")
	b.do(chromedp.Reload())
	b.see(`[aria-label="Helpful"][aria-pressed=true]`, "")
	scores, err := r.host.Client().Scores(r.ctx(), run)
	require.NoError(r.t, err)
	assert.Len(r.t, scores, 2, "the second thumb replaces the first")
}

func checkUsage(b *tab) {
	b.goTo("usage?by=tenant")
	b.click("tbody a", "acme")
	b.see("tbody tr", "acme/annaccuracy 0.75 (1)helpful 1 (1)")
	b.seeAsText("tbody")
	b.look("usage")
	b.click("tbody a", "acme/ann")
	b.click("tbody a", "support")
	b.see("tbody tr", "first used")
	b.seeNo("tbody", "policy")
	b.goTo("usage?by=model")
	b.see("tbody", "small")
}

func checkBacktests(r *rig, b *tab, run string) {
	b.goTo("backtests")
	b.see(".empty", "No backtests yet")

	streams, err := bus.New(r.host.Conn())
	require.NoError(r.t, err)
	ref, err := r.host.Client().Locate(r.ctx(), run)
	require.NoError(r.t, err)
	store := kv.New(streams)
	require.NoError(r.t, store.SaveBacktest(r.ctx(), backtest.Report{ID: "bt_1", Config: "new.yaml", Judge: "Which is clearer?", Started: time.Now(), Finished: time.Now()}))
	require.NoError(r.t, store.SaveBacktestResult(r.ctx(), "bt_1", backtest.Result{
		Ref: ref, Outcome: backtest.Changed, Causes: []string{"the answer changed"}, Input: askSizes,
		Before:    &backtest.Run{Status: events.StatusCompleted, Output: "By half a size."},
		After:     &backtest.Run{Status: events.StatusCompleted, Output: markup, Calls: []backtest.Call{{Name: "refund", Arguments: []byte(`{"amount":7}`)}}},
		Changes:   []backtest.Change{{What: "the system prompt", Diff: "-Be kind.\n+Be brief.\n"}},
		Checks:    []backtest.Check{{Expect: "calls.size() == 0", PassedBefore: true}},
		Judgement: &backtest.Judgement{Verdict: backtest.Worse, Label: backtest.ModelLabelled},
	}))

	b.open("backtests")
	b.see("tbody", "1 changed")
	b.click("tbody a", "new.yaml")
	b.see(".notice", "0 better, 1 worse, 0 tied and 0 not judged (model-labelled)")
	b.see(".version:first-child", "By half a size.passes")
	b.see(".version:last-child", "refundamount: 7")
	b.see(".version:last-child", "fails")
	b.seeAsText(".version:last-child")
	b.click("summary", "The change to the system prompt")
	b.see(".diff ins", "Be brief.")
	b.look("backtest")
}
