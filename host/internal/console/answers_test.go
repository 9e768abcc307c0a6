package console_test

import (
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/events"
)

func TestQuestionsAreAnsweredInTheConsole(t *testing.T) {
	r := newRig(t)
	run := r.run("ada", askUnclear, events.TypeAnswerRequested)
	b := r.newTab()
	b.open("approvals")
	b.see("nav .count", "1")
	b.see(".answer", "Which one? "+markup)
	b.seeNo("#injected", "")
	b.click(".answer button", "The tent")
	b.see(".answer .badge", "answered")

	b.open("runs/" + run)
	b.see(".notice", "Waiting for an answer")
	b.see(".answer", "What is wrong with it?")
	b.do(chromedp.SendKeys(".answer input", "It leaks"))
	b.click(".answer button", "Answer")
	assert.Equal(t, "Noted: It leaks", r.await(run, events.TypeRunEnded).Data.(events.RunEnded).Output)
	b.seeNo(".answer", "")
}
