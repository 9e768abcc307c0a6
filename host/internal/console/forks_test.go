package console_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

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
