package console_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
)

// openWatched opens a place, and notes what the page then posts. A press posts before its event
// is over, so a test need not wait to know that one did nothing.
func (b *tab) openWatched(place string) {
	b.t.Helper()
	b.open(place)
	eval[any](b, `{
		const fetch = window.fetch;
		window.posted = [];
		window.fetch = (url, init) => {
			if (init.method === "POST") posted.push([url.split("/").at(-1), JSON.parse(init.body ?? "{}").call_id].join(" ").trim());
			return fetch(url, init);
		};
	}`)
}

func (b *tab) posted() []string { return eval[[]string](b, "posted") }

// doublePress is a way to press twice in one place.
type doublePress struct {
	name  string
	gaps  []time.Duration
	touch bool
	// counted is whether the system takes the presses for a double click, as its settings allow up to seconds.
	counted bool
}

var doublePresses = []doublePress{
	{name: "double click", gaps: []time.Duration{150 * time.Millisecond}, counted: true},
	{name: "double click with a slow setting", gaps: []time.Duration{2500 * time.Millisecond}, counted: true},
	{name: "slow clicks", gaps: []time.Duration{1200 * time.Millisecond, 1200 * time.Millisecond}},
	{name: "double tap", gaps: []time.Duration{700 * time.Millisecond}, touch: true},
}

// do presses once, and again after each gap, when between has returned.
func (d doublePress) do(b *tab, at point, between func()) {
	b.t.Helper()
	moment, count := time.Now(), int64(1)
	press := func() {
		if d.touch {
			b.tapAt(at, moment)
		} else {
			b.clickAt(at, moment, count)
		}
	}
	press()
	between()
	for _, gap := range d.gaps {
		moment = moment.Add(gap)
		if d.counted {
			count++
		}
		press()
	}
}

func TestADoubleClickApprovesOnlyTheCallThatWasShown(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	b.do(chromedp.EmulateViewport(1000, 360)) // The chat is full, so each call comes where the last was.
	for i, double := range doublePresses {
		session := fmt.Sprint("s", i)
		r.run(session, askTwoRefunds, events.TypeApprovalRequested)
		b.openWatched("sessions/support/" + session)
		at := b.aim("button", "Approve")
		double.do(b, at, func() {
			b.see(".approval", "9000")
			b.seeAt(at, "Approve")
		})
		require.Equal(t, []string{"approve call_1"}, b.posted(), double.name)

		// Whoever waits until it is lit may click it, with no move of the mouse.
		b.click("button", "Approve")
		b.see(".thread", "Both are paid.")
		assert.Equal(t, []string{"approve call_1", "approve call_2"}, b.posted(), double.name)
	}
}

func TestCancelAndRetryDoNotTakeEachOthersClick(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	for _, double := range doublePresses {
		b.openWatched("runs/" + r.run("", askSlowly, events.TypeLLMChunk))
		at := b.aim("button", "Cancel")
		double.do(b, at, func() { b.seeAt(at, "Retry") })
		require.Equal(t, []string{"cancel"}, b.posted(), double.name)

		at = b.aim("button", "Retry")
		double.do(b, at, func() { b.seeAt(at, "Cancel") })
		require.Equal(t, []string{"cancel", "retry"}, b.posted(), double.name)
	}
}

func TestPauseAndResumeDoNotTakeEachOthersPress(t *testing.T) {
	const button = "tbody tr:last-child button"
	r := newRig(t)
	b := r.newTab()
	b.openWatched("triggers")
	b.see("tbody tr:last-child", "payment-triage")
	labels, verbs := []string{"Pause", "Resume"}, []string{"pause", "resume"}
	var want []string
	// toggles checks that a gesture on the button acts once. The gesture calls changed to wait for the other button.
	toggles := func(name string, gesture func(at point, changed func())) {
		t.Helper()
		turn := len(want) % 2
		gesture(b.aim(button, labels[turn]), func() { b.see(button, labels[1-turn]) })
		want = append(want, verbs[turn])
		require.Equal(t, want, b.posted(), name)
	}

	for _, double := range doublePresses {
		toggles(double.name, func(at point, changed func()) { double.do(b, at, changed) })
	}
	eval[any](b, element(button, "")+".focus()")
	for _, key := range "\r " {
		toggles(fmt.Sprintf("%q twice", key), func(_ point, changed func()) {
			first := time.Now()
			b.stroke(key, first)
			changed()
			b.stroke(key, first.Add(time.Second))
		})
	}
	toggles("Enter held", func(_ point, changed func()) {
		b.key("keyDown", '\r', time.Now(), false)
		changed()
		b.aim(button, "")
		b.key("keyDown", '\r', time.Now(), true)
		b.key("keyUp", '\r', time.Now(), false)
	})
	toggles("a screen reader's click", func(_ point, changed func()) {
		eval[any](b, element(button, "")+".click()")
		changed()
	})
}

func TestAPressThatBeganOnAnotherButtonDoesNothing(t *testing.T) {
	const button = "tbody tr:last-child button"
	r := newRig(t)
	b := r.newTab()
	b.openWatched("triggers")
	b.see("tbody tr:last-child", "payment-triage")

	at := b.aim(button, "Pause")
	b.mouse("mousePressed", at, time.Now(), 1)
	require.NoError(t, r.host.Client().PauseTrigger(r.ctx(), "payment-triage"))
	b.aim(button, "Resume")
	b.mouse("mouseReleased", at, time.Now(), 1)
	require.Empty(t, b.posted())

	b.aim(button, "Resume")
	b.key("keyDown", ' ', time.Now(), false)
	require.NoError(t, r.host.Client().ResumeTrigger(r.ctx(), "payment-triage"))
	b.aim(button, "Pause")
	b.key("keyDown", ' ', time.Now(), true)
	b.key("keyUp", ' ', time.Now(), false)
	assert.Empty(t, b.posted())
}

// clickOnSight makes a change, and clicks a button 200 ms after the first frame in which a condition holds.
func (b *tab) clickOnSight(button, condition string, change func()) {
	b.t.Helper()
	eval[any](b, `void (window.sighted = (async () => {
		while (!(`+condition+`)) await new Promise(requestAnimationFrame);
		return Date.now();
	})())`)
	change()
	b.until(condition)
	sighted := time.UnixMilli(eval[int64](b, "sighted"))
	at := b.aim("button", button)
	b.clickAt(at, sighted.Add(200*time.Millisecond), 1)
}

func TestAButtonThatHasJustComeOrMovedTakesNoClick(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	b.do(chromedp.EmulateViewport(1280, 1400))
	b.openWatched("approvals")
	b.see(".empty", "Nothing waits")
	var run string
	b.clickOnSight("Approve", element(".approval", ""), func() { run = r.run("a", askBothRefunds, events.TypeApprovalRequested) })
	require.Empty(t, b.posted())

	b.openWatched("runs/" + run)
	b.aim(`[data-anchor$="call_2"] button`, "Approve")
	b.clickOnSight("Approve", "!"+element(".approval", "amount60"), func() {
		require.NoError(t, r.host.Client().Deny(r.ctx(), run, keel.Verdict{CallID: "call_1"}))
	})
	assert.Empty(t, b.posted())
}

func TestAButtonThatTheUserScrolledToTakesAClickAtOnce(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	b.do(chromedp.EmulateViewport(1000, 300))
	r.run("a", askBothRefunds, events.TypeApprovalRequested)
	b.openWatched("approvals")
	b.see(".approval", "9000")
	b.aim("button", "Approve")
	b.clickAt(eval[point](b, `{
		const button = document.querySelector(".approval:last-of-type button.primary");
		button.scrollIntoView();
		const {x, y} = button.getBoundingClientRect();
		({X: x + 9, Y: y + 9});
	}`), time.Now(), 1)
	assert.Equal(t, []string{"approve call_2"}, b.posted())
}

func TestThePressThatOpensADialogDoesNothingInIt(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	b.openWatched("runs/" + r.run("a", askParcel, events.TypeRunEnded))
	b.see("h1 .badge", "completed")
	b.see(".step a", "Fork")
	eval[any](b, element(".step a", "Fork")+".focus()")
	first := time.Now()
	b.stroke('\r', first)
	b.focused("[name=model]")
	b.stroke('\r', first.Add(time.Second))
	b.aim("dialog button.primary", "Fork")
	b.key("keyDown", '\r', time.Now(), true)
	b.key("keyUp", '\r', time.Now(), false)
	require.Empty(t, b.posted())

	b.clickAt(b.aim("label", "Live"), time.Now(), 2)
	assert.False(t, eval[bool](b, `document.querySelector("[name=live]").checked`), "the rest of a double click")

	b.click("dialog .dialog-head button", "")
	b.seeNo("dialog", "")
	b.key("keyDown", 'n', time.Now(), false)
	b.focused("textarea")
	b.key("keyDown", 'n', time.Now(), true)
	b.key("keyUp", 'n', time.Now(), false)
	b.press("nine")
	assert.Equal(t, "nine", eval[string](b, "document.activeElement.value"), "a held shortcut is not typed")
}

func TestALinkDoesNotTakeTheRestOfADoubleClick(t *testing.T) {
	r := newRig(t)
	b := r.newTab("404")
	b.open("sessions/support")
	b.click(".heading button", "New chat")
	b.focused(".composer textarea")
	chat := eval[string](b, "location.hash")
	b.clickAt(b.aim(".heading a", "Runs"), time.Now(), 2)
	assert.Equal(t, chat, eval[string](b, "location.hash"))
}
