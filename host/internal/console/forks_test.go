package console_test

import (
	"testing"

	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
)

func TestAForkIsShownBesideItsOriginal(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	original := r.run("a", askParcel, events.TypeRunEnded)
	b.open("runs/" + original)
	b.click(`[data-anchor$="step 2"] a`, "Fork")
	b.focused("[name=model]")
	b.press("small")
	b.click("dialog textarea.mono", "")
	eval[any](b, "document.activeElement.select()")
	b.press("It is lost.")
	b.click("dialog button.primary", "Fork")
	b.see(".pair > :first-child .step", "The carrier says: Order 4977 was delivered")
	b.see(".pair > :last-child .step", "The carrier says: It is lost.")
	b.see(".pair > :last-child .facts", "demo/small")
	b.see(".kept", "1 step kept")
	b.see(".pair > :last-child .step h3", "Step 2")
	assert.Equal(t, "2", b.text(".pair > :last-child .lane-step"))
	b.look("compare")

	b.click(".pair > :last-child .step a", "Request")
	b.see("dialog .sent", "You answer order questions")
	b.see("dialog .sent.tool", "It is lost.")
	b.see("dialog .call", "track_parcel")
	b.look("request")
	b.click("dialog button", "JSON")
	b.see("dialog .code", `"text": "It is lost."`)
	assert.NotEqual(t, original, b.run())
}

func TestAForkAsksBeforeItRepeatsACallUnlessItIsLive(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	place := "runs/" + r.run("a", askEmail, events.TypeRunEnded) + "?dialog=fork-1"
	b.open(place)
	b.see("dialog .notice", "A call that is not idempotent waits for approval")
	b.click("dialog button.primary", "Fork")
	b.see(".pair > :last-child .approval .notice.warn .reason", "the original")
	b.look("fork-asks")

	b.open(place)
	b.click("dialog label", "Live")
	b.click("dialog button.primary", "Fork")
	b.see(".pair > :last-child .side .badge", "completed")
}

func TestAFailedRunIsRetried(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	failed := r.run("a", askFlaky, events.TypeRunEnded)
	b.open("runs/" + failed)
	b.see(".notice.bad", "out of credit")
	r.fixed.Store(true)
	b.click("button", "Retry")
	b.see(".step", "The address is changed.")
	b.see(".facts", "Retry of"+failed)
	b.click(".kept summary", "")
	b.see(".kept .call", "lookup_order")
}

func TestForksAndRetriesAreReportedAsTheyAre(t *testing.T) {
	r := newRig(t)
	play(t, r, r.newTab("400"),
		scene{"a replaced result, and a fork of that fork", forkOfAFork},
		scene{"unknown and denied calls that a retry keeps", keptCalls},
		scene{"a mistyped model", mistypedModel},
		scene{"Escape and Back in a dialog", leavingADialog},
		scene{"a config that has changed", forkUnderANewConfig},
	)
}

func (r *rig) forked(run string, f keel.Fork) string {
	ref, err := r.host.Client().Fork(r.ctx(), run, f)
	require.NoError(r.t, err)
	r.await(ref.Run, events.TypeRunEnded)
	return ref.Run
}

func forkOfAFork(_ *testing.T, r *rig, b *tab) {
	original := r.run("", askParcel, events.TypeRunEnded)
	fork := r.forked(original, keel.Fork{At: 2, Results: map[string]string{"track_parcel": "It is lost."}})
	b.visit("runs/" + fork + "/compare")
	b.see(".pair > :first-child .replaced", "was delivered")
	b.see(".pair > :last-child .replaced", "It is lost.")
	b.click(".kept summary", "1 step kept")
	b.click(".kept .pair > :last-child .call summary", "track_parcel")
	b.see(".kept .pair > :last-child .code", "It is lost.")
	b.look("replaced")

	b.visit("runs/" + original)
	b.see(".offshoots", "Forked at step 2 as "+fork)
	b.look("offshoots")
	b.click(".offshoots a", fork)
	b.see(".facts", "Fork of")
	b.click(".step a", "Fork")
	b.see("dialog", "keeps 1 step,")
	b.see("dialog textarea.mono", "It is lost.")
	b.click("dialog button.primary", "Fork")
	b.see(".side", "Fork at step 2")
	b.see(".kept", "1 step kept")
	b.see(".pair > :first-child .step h3", "Step 2")
	b.see(".pair > :last-child .step h3", "Step 2")
	b.seeNo(".replaced", "")
}

func keptCalls(t *testing.T, r *rig, b *tab) {
	client := r.host.Client()
	failed := r.run("kept", askRisky, events.TypeApprovalRequested)
	require.NoError(t, client.Deny(r.ctx(), failed, keel.Verdict{}))
	r.await(failed, events.TypeRunEnded)
	seeBoth := func(within string) {
		b.see(within+" .call .badge.alarm", "unknown")
		b.see(within+" .call .badge", "denied")
		b.see(within+" .call", "may or may not have had its effect")
		b.seeNo(".badge", "failed")
	}
	r.fixed.Store(true)
	b.visit("runs/" + failed)
	b.click("button", "Retry")
	b.see("h1 .badge", "completed")
	seeBoth(".kept")
	b.see(".notice.alarm", "1 kept call with an unknown outcome")
	b.look("kept")
	retry := b.run()

	b.visit("runs/" + failed)
	b.see(".offshoots", "Retried as "+retry)
	b.open("sessions/support/kept")
	seeBoth(".thread")
	b.seeNo(".thread", "out of credit")
}

func mistypedModel(t *testing.T, r *rig, b *tab) {
	run := r.run("", askSizes, events.TypeRunEnded)
	before := r.settledRuns()
	b.visit("runs/" + run + "?dialog=fork-1")
	b.focused("dialog [name=model]")
	b.press("smal\r")
	b.see("dialog .notice.bad", `did you mean "small"`)

	b.visit("runs?dialog=prompt")
	b.focused("dialog [name=text]")
	b.press(askSizes)
	b.click("dialog [name=model]", "")
	b.press("larg")
	b.click("dialog button.primary", "Send")
	b.see("dialog .notice.bad", `did you mean "large"`)
	b.look("mistyped")
	assert.Equal(t, before, r.settledRuns())
}

func leavingADialog(t *testing.T, r *rig, b *tab) {
	run := r.run("", askSizes, events.TypeRunEnded)
	b.open("skills")
	b.visit("runs/" + run)
	b.click(".step a", "Request")
	b.see("dialog .sent", "")
	b.press(kb.Escape)
	b.until(`!location.hash.includes("dialog")`)
	eval[any](b, "history.back()")
	b.see("h1", "Skills")

	b.visit("runs/" + run)
	b.click(".step a", "Fork")
	b.focused("dialog [name=model]")
	b.press("small" + kb.Escape + kb.Escape + kb.Escape)
	b.focused(".dialog-head button")
	assert.Equal(t, "small", b.value("dialog [name=model]"))
	b.click("dialog button.primary", "Fork")
	b.see(".side", "Fork at step 1")
	eval[any](b, "history.back()")
	b.until(script("location.hash === %s", "#/runs/"+run))
}

func forkUnderANewConfig(t *testing.T, r *rig, b *tab) {
	run := r.run("", askSizes, events.TypeRunEnded)
	r.editConfig("model: large\n    system: You answer", "model: small\n    system: Be curt. You answer")
	b.visit("runs/" + run + "?dialog=fork-1")
	b.see("dialog", "The original used demo/large, and the fork will use demo/small.")
	assert.Contains(t, b.value("dialog [name=system]"), "Be curt.")
	b.look("fork-preview")
}
