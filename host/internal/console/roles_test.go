package console_test

import (
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
)

// signInAs signs out, and types a key.
func (b *tab) signInAs(key string) {
	b.t.Helper()
	b.click(`[title="Sign out"]`, "")
	b.focused("[name=token]")
	b.press(key + "\r")
	b.see(".who", "")
}

func (b *tab) sections() []string {
	b.t.Helper()
	return eval[[]string](b, `[...document.querySelectorAll(".sections .label")].map((e) => e.textContent)`)
}

func (r *rig) key(name string, role events.CallerRole) string {
	key, err := r.host.Client().AddKey(r.ctx(), keel.Key{Name: name, Tenant: "acme", Role: role})
	require.NoError(r.t, err)
	return key
}

// The tab expects no 403, so a page that asks for what its role may not have fails the test.
func TestEachRoleIsShownWhatItMayDo(t *testing.T) {
	if testing.Short() {
		t.Skip("it drives a browser through many pages, and runs without -short")
	}
	r := newRig(t)
	r.run("other", askParcel, events.TypeRunEnded)
	failed := r.runFor("cy", askFlaky, events.TypeRunEnded)
	waiting := r.runFor("ann", askHidden, events.TypeApprovalRequested)
	asking := r.runFor("bob", askUnclear, events.TypeAnswerRequested)
	b := r.newTab("400", "401", "404", "409")
	assert.Len(t, b.sections(), 10)
	approver := addApprover(b)

	b.signInAs(r.key("vera", events.CallerViewer))
	b.see(".empty", "Your key does not open this page")
	assert.Equal(t, []string{"Overview", "Runs", "Approvals", "Sessions", "Usage", "Backtests"}, b.sections())
	for place, shown := range map[string]string{
		"overview": "in all", "runs": askFlaky, "approvals": "Which one", "sessions/support": "acme/ann",
		"runs/" + failed: "out of credit", "runs/" + waiting: "It waits for an approver", "sessions/support/main?tenant=acme&user=ann": "It waits for an approver",
	} {
		b.goTo(place)
		b.see("main", shown)
		b.seeNo("main", askParcel)
		b.seeNo(`main :is([data-acts], button.primary, textarea, [href*="dialog=fork"])`, "")
	}

	b.signInAs(r.key("ann", events.CallerUser))
	b.goTo("runs/" + waiting)
	b.see(".approval", "It waits for an approver")
	b.see("button", "Cancel")
	b.seeNo(`[href*="dialog="]`, "")
	b.goTo("sessions/support/second?tenant=acme&user=ann")
	b.fill(".composer textarea", askSizes+"\r")
	b.see(".thread", "half a size")
	b.goTo("usage")
	b.see("tbody", "support")
	b.seeNo(".tabs", "Model")

	b.signInAs(approver)
	approveFromAPhone(r, b, waiting, asking)

	operator := r.newTab()
	operator.goTo("keys")
	operator.click(`[aria-label="Revoke pat"]`, "")
	operator.click("dialog button", "Revoke")
	operator.see("tbody tr", "revokedpat")
	b.see(".unlock .notice", "has been revoked")
}

// addApprover makes a key on the page of keys, and returns it.
func addApprover(b *tab) string {
	add := func() {
		b.click(".heading button", "Add a key")
		b.fill("dialog [name=name]", "pat")
		b.fill("dialog [name=tenant]", "acme")
		eval[any](b, `document.querySelector("dialog [name=role]").value = "approver"`)
		b.click("dialog button", "Add")
	}
	b.goTo("keys")
	b.see(".empty", "No keys yet")
	add()
	key := b.text(".secret .code")
	b.see("tbody tr", "activepatapproveracme")
	b.look("key-added")
	b.click(".secret button", "Done")
	b.seeNo("body", key)
	assert.NotContains(b.t, eval[string](b, "JSON.stringify([location.href, {...localStorage}, {...sessionStorage}])"), key)

	add()
	b.see("dialog .notice", "the key exists already")
	b.click(`dialog [aria-label="Close"]`, "")
	b.seeNo("dialog", "")
	return key
}

func approveFromAPhone(r *rig, b *tab, waiting, asking string) {
	b.do(chromedp.EmulateViewport(390, 844))
	b.click("nav .menu", "")
	b.click("nav a", "Overview")
	b.click(".attention a", "1 question to answer")
	b.see(".answer", "for acme/bob")
	b.seeNo(".approval", "needs approval")
	b.click(".answer button", "The tent")
	assert.Equal(r.t, "acme/pat", r.await(asking, events.TypeAnswerGiven).Data.(events.AnswerGiven).By)

	b.click(".tabs a", "All that waits")
	b.click(".approval button", "Correct the arguments")
	b.fill(`[name="argument amount"]`, "forty")
	b.see(".approval .why", "amount must be JSON")
	b.fill(`[name="argument amount"]`, `"forty"`)
	b.click(".approval button", "Approve as corrected")
	b.see(".approval .notice", "amount")
	b.fill(`[name="argument amount"]`, "40")
	b.click(".approval button", "Edit as JSON")
	b.see(`[name="arguments"]`, `"amount": 40`)
	assert.GreaterOrEqual(r.t, eval[int](b, element(".approval button", "Approve as corrected")+".offsetHeight"), 44, "a finger needs room")
	b.look("correction")
	b.click(".approval button", "Approve as corrected")

	resolved := r.await(waiting, events.TypeApprovalResolved).Data.(events.ApprovalResolved)
	assert.Equal(r.t, "acme/pat", resolved.By)
	assert.JSONEq(r.t, `{"id": "12\u202e43\u200b\u001b", "amount": 40, "account": 9007199254740993}`, string(resolved.Correction.Arguments))
	assert.Contains(r.t, string(resolved.Correction.Arguments), "9007199254740993", "what was not edited keeps every digit")
}
