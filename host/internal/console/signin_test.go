package console_test

import (
	"testing"

	"github.com/chromedp/cdproto/cdp"
	"github.com/chromedp/cdproto/page"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
)

// paste goes to a link as the address bar does, which loads nothing if the tab shows the console.
func (b *tab) paste(code string) {
	b.t.Helper()
	_, err := chromedp.Call(b.ctx, page.Navigate, page.NavigateParams{URL: b.base + "/#code=" + code})
	require.NoError(b.t, err)
}

func (b *tab) assertNotInHistory(code string) {
	b.t.Helper()
	history, err := chromedp.Call(b.ctx, page.GetNavigationHistory, cdp.Empty{})
	require.NoError(b.t, err)
	for _, entry := range history.Entries {
		assert.NotContains(b.t, entry.URL, code)
	}
}

func TestALinkSignsTheBrowserInUntilItSignsOut(t *testing.T) {
	r := newRig(t)
	b := newTab(t, r.url, "401", "ERR_CONNECTION", "ERR_EMPTY_RESPONSE", "503")
	run, code := r.run("a", askSizes, events.TypeRunEnded), r.code()
	b.signIn(code)
	b.see("tbody", askSizes)
	b.assertNotInHistory(code)
	assert.Empty(t, eval[string](b, "document.cookie"))

	r.close()
	r.start()
	b.do(chromedp.Reload())
	b.see("tbody", askSizes)

	other := b.sibling("401")
	other.open("runs/" + run)
	other.see(".step", "half a size")

	other.click(`[title="Sign out"]`, "")
	other.see(".unlock", "kctl console")
	assert.Zero(t, eval[int](other, "localStorage.length + sessionStorage.length"))
	b.see(".unlock", "kctl console")
	b.seeNo("body", askSizes)
}

func TestALinkPastedOverTheConsoleKeepsItsPlace(t *testing.T) {
	r := newRig(t)
	used := r.code()
	newTab(t, r.url).signIn(used)

	b := newTab(t, r.url, "401")
	run := r.run("a", askSizes, events.TypeRunEnded)
	b.open("runs/" + run)
	b.see(".unlock", "kctl console")
	b.seeNo(".notice", "")
	b.paste(used)
	b.see(".notice", "That link was used already")
	b.look("sign-in")

	fresh := r.code()
	b.paste(fresh)
	b.see(".step", "half a size")
	b.assertNotInHistory(used)
	b.assertNotInHistory(fresh)

	b.do(chromedp.Navigate("about:blank"))
	b.signIn(used)
	b.see("tbody", askSizes) // A used link signs nobody out.
}

func TestATokenCanBeTyped(t *testing.T) {
	r := newRig(t, func(o *host.Options) { o.HTTPToken = "open-sesame" })
	b := newTab(t, r.url, "401")
	b.open("runs/" + r.run("a", askSizes, events.TypeRunEnded))
	b.focused("[name=token]")
	b.press("open\r")
	b.see(".notice", "the token is wrong")
	b.press("-sesame\r")
	b.see(".step", "half a size")
	b.do(chromedp.Reload())
	b.see(".step", "half a size")
}

func TestAnOpenRuntimeNeedsNoSignIn(t *testing.T) {
	r := newRig(t, func(o *host.Options) { o.Open = true })
	b := newTab(t, r.url)
	b.open("")
	b.see(".empty", "No runs yet")
	b.seeNo(`[title="Sign out"]`, "")
	b.goTo("keys?dialog=add")
	b.see("dialog", "kctl keys add") // A key made here would sign the page out before it was copied.
}
