package console_test

import (
	"fmt"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
)

func TestTheListsAreTrue(t *testing.T) {
	r := newRig(t)
	b := r.newTab("ERR_CONNECTION", "ERR_EMPTY_RESPONSE", "ERR_INCOMPLETE_CHUNKED", "503")
	play(t, r, b,
		scene{"filters", filterRuns},
		scene{"a trigger's runs", triggeredRuns},
		scene{"faults in skills and triggers", brokenSkills},
		scene{"over 100 skills", manySkills},
		scene{"a run that waits for a slot", oneStatus},
	)

	b.visit("triggers")
	b.aim("button", "Pause")
	r.close()
	b.see(".gone", "Keel does not answer")
	b.click("button", "Pause")
	b.see(".notice", "Keel did not answer")
	r.start()
	b.seeNo(".gone, .notice", "not answer")
}

func (b *tab) rows(n int) {
	b.t.Helper()
	b.until(fmt.Sprintf(`document.querySelectorAll("tbody tr").length === %d`, n))
}

func filterRuns(t *testing.T, r *rig, b *tab) {
	client := r.host.Client()
	r.run("Customer-1", askFlaky, events.TypeRunEnded)
	stopped := r.run("customer-12", askHidden, events.TypeApprovalRequested)
	require.NoError(t, client.Cancel(r.ctx(), stopped, events.CancelRequested{}))
	answer, err := client.For(events.Caller{Tenant: "acme", User: "ann"}).Ask(r.ctx(), "support", keel.Prompt{Session: "other", Text: askSizes})
	require.NoError(t, err)
	_, err = client.Score(r.ctx(), answer.Run, events.Score{Name: "helpful"})
	require.NoError(t, err)

	b.visit("runs")
	b.rows(3)
	b.look("filters")
	eval[any](b, `{ const option = `+element("option", "Did not complete")+`; option.selected = true; option.dispatchEvent(new Event("change", {bubbles: true})) }`)
	b.rows(2)
	b.seeNo("tbody", askSizes)

	for _, c := range []struct {
		box, typed, want string
		rows             int
	}{
		{"search", "ridgeline", askSizes, 1}, {"tenant", "acme", askSizes, 1}, {"user", "ann", askSizes, 1}, {"score", "helpful<1", askSizes, 1},
		{"session", "stomer", askFlaky, 2}, {"session", "Customer-1", askFlaky, 1},
	} {
		b.visit("runs")
		b.rows(3)
		b.click("[name="+c.box+"]", "")
		b.press(c.typed + kb.Escape)
		b.rows(c.rows)
		b.see("tbody", c.want)
		assert.Equal(t, c.typed, b.value("[name="+c.box+"]"), "Escape leaves the box, and keeps the search")
	}

	b.do(chromedp.EmulateViewport(390, 844))
	assert.True(t, eval[bool](b, `[...document.querySelectorAll(".why")].every((e) => getComputedStyle(e).whiteSpace === "normal")`), "an error wraps")
	b.visit("sessions/support?search=OTH")
	b.see("h1", "Sessions")
	b.rows(1)
	assert.Equal(t, "Turn", eval[string](b, `document.querySelector("td.labelled").dataset.title`))
	b.do(chromedp.EmulateViewport(1280, 800))
}

func triggeredRuns(t *testing.T, r *rig, b *tab) {
	for _, order := range []string{"4821", "5107"} {
		require.NoError(t, r.host.Conn().Publish("shop.payments.failed", []byte(`{"order":`+order+`,"amount":189}`)))
	}
	b.visit("triggers")
	b.click(`[aria-label="Runs of payment-triage"]`, "")
	b.see(".row-link", `payment-triage: {"order":4821,"amount":189}`)
	b.see(".row-link", `payment-triage: {"order":5107,`)
	b.rows(2)
	b.look("triggered")
	b.click(".row-link", "4821")
	b.see(".facts", "Triggerpayment-triage")
}

func brokenSkills(_ *testing.T, r *rig, b *tab) {
	r.save("skills/never-good/SKILL.md", "It has no front matter.\n")
	r.save("skills/house-style/SKILL.md", "---\ntags: [writing]\n---\n")
	r.save("skills/orphan/SKILL.md", "---\n{description: Has no agent., trigger: {type: event, event: shop.lost, agent: nobody}}\n---\nLook.\n")
	b.visit("skills")
	b.see(".notice.bad", "never-good has a fault")
	b.see(".cards h2", "house-style has a fault")
	b.look("broken-skills")
	b.click(".cards a", "house-style")
	b.see("main", "the last version that could be read")
	b.see(".notice.bad", "SKILL.md")

	b.visit("triggers")
	b.see("tr:has(.badge.bad)", `no process has the agent "nobody"`)
	b.see(".notice.bad", "never-good has a fault")
	b.look("broken-triggers")
	r.save("skills/orphan/SKILL.md", "---\n{description: Has an agent., trigger: {type: event, event: shop.lost, agent: support}}\n---\nLook.\n")
	b.see("tr:has(.badge.good)", "orphan")
}

func manySkills(_ *testing.T, r *rig, b *tab) {
	add := func(id string) { r.save("skills/"+id+"/SKILL.md", "---\ndescription: One of many.\n---\nLook.\n") }
	for i := range 101 {
		add(fmt.Sprint("many-", i))
	}
	b.visit("skills")
	b.see(".cards", "many-100")
	add("one-more")
	b.see(".cards", "one-more")
}

// oneStatus has a run that was approved wait for its agent's only slot, which its events alone do not show.
func oneStatus(t *testing.T, r *rig, b *tab) {
	r.editConfig("  policy:\n", "  solo: {model: small, max_running: 1, permissions: {tools: {allow: [refund]}}, approve: [refund]}\n  policy:\n")
	approved := r.runOn("solo", "", askHidden, events.TypeApprovalRequested)
	r.runOn("solo", "", askSlowly, events.TypeLLMChunk)
	b.visit("runs/" + approved)
	b.see("h1 .badge", "waiting")
	require.NoError(t, r.host.Client().Approve(r.ctx(), approved, keel.Verdict{}))
	b.see("h1 .badge", "queued")
	b.visit("runs?agent=solo")
	b.see("tr:has(.badge.busy)", askSlowly)
	b.see("tr", "queued"+askHidden)
	close(r.goOn)
	r.await(approved, events.TypeRunEnded)
}
