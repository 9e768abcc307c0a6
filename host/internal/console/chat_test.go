package console_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
)

func TestAChatShowsWhatHappened(t *testing.T) {
	r := newRig(t)
	play(t, r, r.newTab("404"),
		scene{"a restore", restoredSession},
		scene{"a draft, and scrolling", draftAndScroll},
		scene{"Markdown", markdownAnswer},
		scene{"turns that did not complete", incompleteTurns}, // Last, as it makes the agent reject prompts.
	)
}

func incompleteTurns(t *testing.T, r *rig, b *tab) {
	r.editConfig("  policy:\n", "    when_busy: reject\n  policy:\n")
	b.visit("sessions/support/troubled")
	b.focused(".composer textarea")
	b.press(askDoomed + "\r")
	b.see(".thread", "out of credit")
	b.seeNo(".composer", "Stop")
	b.press(askHidden + "\r")
	b.see(".thread .approval", "")
	b.press(askParcel + "\r")
	b.see(".thread", "Error from the prompt")
	b.click("button", "Stop")
	b.seeNo(".composer", "Stop")
	r.run("troubled", askSizes, events.TypeRunEnded)

	for range 2 {
		b.see(".turn:nth-child(4)", "half a size")
		for i, want := range [][2]string{{askDoomed, "out of credit"}, {askHidden, "Cancelled by console"}, {askParcel, "Error from the prompt"}} {
			turn := fmt.Sprintf(".turn:nth-child(%d)", i+1)
			b.see(turn, want[1])
			assert.Equal(t, want[0], b.text(turn+" .bubble"))
		}
		b.look("troubled")
		b.do(chromedp.Reload())
	}
}

func restoredSession(t *testing.T, r *rig, b *tab) {
	client := r.host.Client()
	r.run("restored", askSizes, events.TypeRunEnded)
	require.NoError(t, client.Snapshot(r.ctx(), "support", "restored", "first"))
	r.run("restored", askParcel, events.TypeRunEnded)
	b.visit("sessions/support/restored")
	b.see(".thread", "The carrier says")
	require.NoError(t, client.Restore(r.ctx(), "support", "restored", "first"))
	b.seeNo(".thread", askParcel)
	b.see(".thread", "half a size")
}

func draftAndScroll(t *testing.T, r *rig, b *tab) {
	r.run("long", strings.Repeat("A line.\n", 100), events.TypeRunEnded)
	b.visit("sessions/support/long")
	b.see(".thread", "A line.")
	b.focused(".composer textarea")
	b.press(askSizes)
	b.visit("sessions/support/elsewhere")
	b.see("h1", "elsewhere")
	assert.Empty(t, b.value(".composer textarea"))
	b.open("sessions/support/long")
	b.see(".thread", "A line.")
	assert.Equal(t, askSizes, b.value(".composer textarea"))

	const thread = `document.querySelector(".thread")`
	require.Negative(t, eval[float64](b, thread+".scrollTop = -500, "+thread+".scrollTop"))
	b.click(".composer button", "Send")
	b.see(".thread", "half a size")
	b.until(thread + ".scrollTop === 0")
	b.do(chromedp.Reload())
	b.focused(".composer textarea")
	assert.Empty(t, b.value(".composer textarea"))
}

// markdownAnswer would also fail on an image that the page tried to load, as the policy's refusal is an error in the console.
func markdownAnswer(t *testing.T, r *rig, b *tab) {
	run := r.run("markdown", askMarkdown, events.TypeLLMChunk)
	check := func() {
		b.see(".markdown h4", "Boots")
		b.see(".markdown li strong", "Light")
		b.see(".markdown td.align-right", "189")
		b.see(".markdown pre", "if a < b && *c*")
		b.see(".markdown", "R&D")
		b.seeAsText(".markdown")
		b.seeNo(".markdown img", "")
		links := eval[[]string](b, `[...document.querySelectorAll(".markdown a")].map((a) => a.textContent + " " + a.href)`)
		assert.Equal(t, []string{"the shop https://shop.invalid/", "Image: a boot https://shop.invalid/boot.png"}, links)
	}
	for _, place := range []string{"runs/" + run, "sessions/support/markdown"} {
		b.open(place)
		b.see(".markdown .streaming", "They are light,")
		check()
	}
	close(r.goOn)
	b.see(".markdown", "they last")
	b.seeNo(".composer", "Stop")
	b.do(chromedp.Reload())
	check()
	b.look("markdown")
	b.click(".markdown button", "")
	assert.Equal(t, scripts[askMarkdown][0].Text, b.text(".markdown .source"))
}
