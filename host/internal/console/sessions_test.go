package console_test

import (
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestAChatKeepsWhatIsBeingTyped(t *testing.T) {
	r := newRig(t)
	b := r.newTab("404")
	b.open("sessions/support")
	b.click(".empty button", "New chat")
	b.focused(".composer textarea")
	b.press(askSlowly + "\r")
	b.see(".streaming", "They are light,")

	b.press(askSizes[:10])
	eval[any](b, `document.querySelector(".streaming").id = "answer"`)
	close(r.goOn)
	b.see(".thread", "and they last.")
	b.seeNo(".composer", "Stop")
	b.press(askSizes[10:] + "\r")
	b.see(".thread", "half a size")
	b.seeNo(".composer", "Stop")
	assert.Equal(t, askSlowly+"They are light, and they last."+askSizes+scripts[askSizes][0].Text, b.text(".thread"))
	assert.Equal(t, "They are light, and they last.", b.text("#answer"), "a turn that has ended keeps its elements, and so any selection")
}

func TestCallersSessionsOfOneNameAreShownApart(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	r.run("main", askPolicy, events.TypeRunEnded)
	p := keel.Prompt{Session: "main", Text: askSizes}
	p.Caller, p.Labels = events.Caller{Tenant: "acme", User: "ann"}, map[string]string{"plan": "pro"}
	answer, err := r.host.Client().Ask(r.ctx(), "support", p)
	require.NoError(t, err)

	b.open("sessions/support")
	b.see("tbody", "acme/ann")
	b.open("runs/" + answer.Run)
	b.see(".facts", "acme/ann")
	b.see(".facts", "plan=pro")
	b.click(".facts a", "main")
	b.see("h1", "acme/ann")
	b.see(".thread", "half a size")
	b.seeNo(".thread", askPolicy)
	b.look("caller")

	b.click(".composer textarea", "")
	b.press(askPolicy + "\r")
	keeltest.Eventually(t, "the prompt to join ann's session", func() bool {
		session, err := r.host.Client().For(p.Caller).Session(r.ctx(), "support", "main")
		return err == nil && len(session.Turns) == 2
	})
	b.open("sessions/support/main")
	b.seeNo(".thread", "half a size")
	b.see(".thread", askPolicy)
}

func TestACompactionIsShown(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	r.runOn("policy", "long", askPolicy, events.TypeRunEnded)
	b.open("runs/" + r.runOn("policy", "long", askSizes, events.TypeRunEnded))
	b.click(".notice summary", "The context was compacted")
	b.see(".notice", summary)
	b.see(".track .bar.compaction + .bar.model", "")
	b.see("h1 .badge", "completed")
	b.seeNo(".bar.failed, .notice.warn", "")
	b.look("compaction")
}

func TestMarkupStaysText(t *testing.T) {
	r := newRig(t)
	b := r.newTab()
	run := r.run(markup, markup, events.TypeRunEnded)
	b.open("runs")
	b.seeAsText(".row-link")
	b.seeAsText("td.name")

	b.click(".row-link", "")
	b.seeAsText("h1")
	b.seeAsText(".reasoning")
	b.click(".call summary", "track_parcel")
	b.seeAsText(".arguments")
	b.seeAsText(".call .code")
	b.open("runs/" + run + "?dialog=request-2")
	b.seeAsText(".sent.tool")

	b.open("sessions/support")
	b.seeAsText(".row-link")
	b.click(".row-link", "")
	b.seeAsText(".bubble")
	b.seeAsText("h1")

	for _, name := range []string{"..", "a/b?c#d%", "שלום 世界"} {
		r.run(name, askSizes, events.TypeRunEnded)
		b.open("sessions/support/" + url.PathEscape(name))
		b.see(".thread", "half a size")
		assert.Equal(t, name, b.text("h1"))
	}
}
