package console_test

import (
	"testing"

	"github.com/chromedp/cdproto/cdp"
	"github.com/chromedp/cdproto/page"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
)

// run is the id of the run whose page is open.
func (b *tab) run() string { return eval[string](b, `location.hash.split(/[/?]/)[2]`) }

func TestAPromptStreamsThroughAReloadAndARestart(t *testing.T) {
	r := newRig(t)
	b := r.newTab("ERR_CONNECTION", "ERR_EMPTY_RESPONSE", "ERR_INCOMPLETE_CHUNKED", "503")
	b.open("")
	b.see(".empty", "No runs yet")
	b.press("n")
	b.focused("textarea")
	b.press(askSlowly + "\r")
	b.see(".streaming", "They are light,")
	b.see("h1 .badge", "running")

	b.do(chromedp.Reload())
	b.see(".streaming", "They are light,")
	assert.Equal(t, "They are light,", b.text(".streaming"))

	r.close()
	b.see(".gone", "Keel does not answer")
	assert.Equal(t, "They are light,", b.text(".streaming"), "what was shown stays")
	r.start()
	b.seeNo(".gone", "Keel does not answer")
	b.see(".notice", "Attempt 2")
	b.see(".streaming", "They are light,")
	assert.Equal(t, "They are light,", b.text(".streaming"), "the first attempt's text is void")

	eval[any](b, `{ const text = document.querySelector(".streaming").firstChild; getSelection().setBaseAndExtent(text, 9, text, 14); }`)
	close(r.goOn)
	b.see("h1 .badge", "completed")
	assert.Equal(t, "They are light, and they last.", b.text(".step .reply > .prose"))
	assert.Equal(t, "light", eval[string](b, "String(getSelection())"))
}

func TestTheListIsLiveAndKeepsTheKeyboardsPlace(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	unknown := r.run("a", askEmail, events.TypeRunEnded)
	r.run("b", askFlaky, events.TypeRunEnded)
	b.open("runs")
	b.see("tr", "out of credit")
	b.press("jj")
	r.run("c", askSizes, events.TypeRunEnded)
	b.see("tbody tr:first-child", askSizes)
	b.see("tbody tr:first-child", "$0.00")
	b.press("\r")
	b.see(".notice.alarm", "1 call with an unknown outcome")
	assert.Equal(t, unknown, b.run())

	rows := func(n string) { b.until(`document.querySelectorAll("tbody tr").length === ` + n) }
	b.press("gr")
	rows("3")
	b.click("button", "Unknown calls")
	rows("1")
	b.see("tbody", askEmail)
	b.press("/")
	b.press("b\r")
	b.see(".empty", "No run matches")
	b.click("a", "Clear the filters")
	rows("3")
	assert.Empty(t, eval[string](b, `document.querySelector("[name=session]").value`))

	b.open("runs?status=error")
	rows("1")
	b.see("tbody", askFlaky)
	assert.Equal(t, "error", eval[string](b, `document.querySelector("[name=status]").value`))
}

func TestApproveAndDeny(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	first := r.run("a", askRefund, events.TypeApprovalRequested)
	b.open("runs/" + first)
	b.see("h1 .badge", "waiting")
	assert.Equal(t, "Why it waits: args.amount > 50", b.text(".approval .reason"))
	b.click(".notice.warn a", "refund")
	b.click("button", "Approve")
	b.see(".step", "I've refunded $189.00")
	b.see(".call", "refund")
	assert.True(t, r.await(first, events.TypeApprovalResolved).Data.(events.ApprovalResolved).Approved)

	odd := r.run("b", askHidden, events.TypeApprovalRequested)
	b.press("ga")
	b.see(".approval", "U+202E")
	assert.Equal(t, "id12U+202E43U+200BU+001Bamount99account9007199254740993", b.text(".approval .arguments"))
	b.click(".approval input", "")
	b.press("Not our\r")
	r.run("c", askRefund, events.TypeApprovalRequested)
	b.see("nav .count", "2")
	b.press(" order")
	b.click("button", "Deny")
	b.see(".approval:first-of-type .badge", "denied")
	b.see("nav .count", "1")
	verdict := r.await(odd, events.TypeApprovalResolved).Data.(events.ApprovalResolved)
	assert.False(t, verdict.Approved)
	assert.Equal(t, "Not our order", verdict.Reason)
}

func TestTheApprovalsPageOffersNoCallThatWasAnsweredBeforeItOpened(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	run := r.run("a", askRefund, events.TypeApprovalRequested)
	b.see("nav .count", "1")
	eval[bool](b, `{
		const fetch = window.fetch, released = new Promise((resolve) => (window.release = resolve));
		window.fetch = (url, init) => released.then(() => fetch(url, init));
		true;
	}`)
	require.NoError(t, r.host.Client().Approve(r.ctx(), run, keel.Verdict{}))
	r.await(run, events.TypeApprovalResolved)

	b.press("ga")
	b.see("h1", "Approvals")
	assert.Zero(t, eval[int](b, `document.querySelectorAll(".approval").length`))
	eval[bool](b, "release(), true")
	b.see(".empty", "Nothing waits for you")
}

func TestWhatASubAgentNeedsIsAtTheTopOfItsParent(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	parent := r.run("a", askHelper, events.TypeToolResult)
	b.open("runs/" + parent)
	b.see(".notice.alarm", "send_email (in a sub-agent)")
	b.click(".notice.warn a", "refund")
	b.see(".facts", "Sub-agent of"+parent)
	b.click("button", "Approve")
	b.see("h1 .badge", "completed")
}

func TestApprovalsComeAPageAtATime(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	for range 51 {
		r.run("", askHidden, events.TypeApprovalRequested)
	}
	b.open("approvals")
	b.see("nav .count", "50+")
	b.click("a", "Next page")
	b.until(`document.querySelectorAll(".approval").length === 1`)
	b.click("button", "Deny")
	b.until(`document.querySelector("nav .count").textContent === "50"`)
}

func TestManyRunsAtOnceLeaveConnectionsToActWith(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	b.open("runs/" + r.run("a", askMany, events.TypeToolCall))
	b.until(`[...document.querySelectorAll(".child .streaming")].filter((e) => e.textContent === "They are light,").length === 8`)
	b.click("button", "Cancel")
	b.see("h1 .badge", "cancelled")
	b.see(".notice", "Cancelled by console")
}

func TestACancelledAnswerIsShownAsCut(t *testing.T) {
	r := newRig(t)
	run := r.run("a", askSlowly, events.TypeLLMChunk)
	b := r.newTab()
	b.open("runs/" + run)
	b.see(".streaming", "They are light,")
	b.click("button", "Cancel")
	b.see("h1 .badge", "cancelled")

	later := r.newTab() // It gets no chunks.
	later.open("runs/" + run)
	later.see(".reply", "They are light,")
	later.see(".notice", "The answer was cut off here")
}

func TestAHiddenTabLetsGoOfItsStream(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	b.open("runs/" + r.run("a", askSlowly, events.TypeLLMChunk))
	b.see(".streaming", "They are light,")

	other, closeOther := chromedp.NewContext(b.ctx, chromedp.WithNewWindow(false))
	defer closeOther()
	_, err := chromedp.Call(other, page.BringToFront, cdp.Empty{})
	require.NoError(t, err)
	// A request is listed once it has ended.
	b.until(`document.hidden && performance.getEntriesByType("resource").some(({name}) => name.endsWith("/events"))`)

	close(r.goOn)
	closeOther()
	b.see("h1 .badge", "completed")
	assert.Equal(t, "They are light, and they last.", b.text(".step .prose"))
}

func TestACallIsShownAsItIsWritten(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	b.open("runs/" + r.run("a", askDraft, events.TypeLLMChunk))
	b.see(".draft summary", "lookup_order")
	b.until(`document.querySelector(".draft pre")?.textContent === '{"id":"<b>Dear\nAnn'`)
	close(r.goOn)
	b.see("h1 .badge", "completed")
	b.until(`!document.querySelector(".draft")`)
}

func TestEstimatedUsageIsMarked(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	r.run("a", askSizes, events.TypeRunEnded)
	r.run("b", askUnmetered, events.TypeRunEnded)
	b.open("runs")
	b.see("tbody tr:first-child [title^=Estimated]", "~$0.00")
	assert.NotContains(t, b.text("tbody tr:last-child"), "~")
	b.click(".row-link", askUnmetered)
	b.see(".facts", "out (estimated)")
	b.see(".step .figures", "out (estimated) · ~$0.00")
}

func TestATriggerPausesAndResumes(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	b.open("triggers")
	b.see("tbody tr:last-child", "payment-triage")
	b.click("tbody tr:last-child button", "Pause")
	b.see("tbody tr:last-child .badge", "paused")
	triggers, err := r.host.Client().Triggers(r.ctx())
	require.NoError(t, err)
	assert.True(t, triggers[1].Paused)
	b.click("button", "Resume")
	b.seeNo(".badge", "paused")
}
