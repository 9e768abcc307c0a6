package console_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
)

// screenshots is a folder to save a picture of every page in, or "" for none.
var screenshots = os.Getenv("KEEL_TEST_SCREENSHOTS")

// look checks that the page fits a desktop and a phone.
func (b *tab) look(name string) {
	b.t.Helper()
	for _, screen := range []struct {
		name, scheme  string
		width, height int64
	}{{"narrow", "light", 390, 844}, {"dark", "dark", 1280, 1400}, {"light", "light", 1280, 800}} {
		_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
			Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: screen.scheme}},
		})
		require.NoError(b.t, err)
		b.do(chromedp.EmulateViewport(screen.width, screen.height))
		tooWide := eval[[]string](b, `[...document.querySelectorAll("html, nav, main, dialog")].filter((e) => e.scrollWidth > e.clientWidth).map((e) => e.tagName)`)
		assert.Empty(b.t, tooWide, "%s scrolls sideways on a %s screen", name, screen.name)
		if screenshots != "" {
			picture, err := chromedp.Run(b.ctx, chromedp.CaptureScreenshot())
			require.NoError(b.t, err)
			require.NoError(b.t, os.MkdirAll(screenshots, 0o750))
			require.NoError(b.t, os.WriteFile(filepath.Join(screenshots, name+"-"+screen.name+".png"), picture, 0o600))
		}
	}
}

func TestEveryPageFitsEveryScreen(t *testing.T) {
	r := newRig(t)
	b := r.newTab("404")
	visit := func(name, place, selector, text string) {
		t.Helper()
		eval[any](b, script("location.hash = %s", "#/"+place))
		b.see(selector, text)
		b.look(name)
	}
	b.open("")
	visit("no-runs", "runs", ".empty", "No runs yet")
	visit("no-approvals", "approvals", ".empty", "Nothing waits for you")
	visit("no-run", "runs/absent", ".empty", "There is no such run")

	r.run("customer-1187", askSizes, events.TypeRunEnded)
	failed := r.run("customer-2210", askFlaky, events.TypeRunEnded)
	unknown := r.run("customer-0932", askEmail, events.TypeRunEnded)
	r.run("customer-3344", askParcel, events.TypeRunEnded)
	refunded := r.refunded("customer-3344")
	waiting := r.run("customer-4102", askRefund, events.TypeApprovalRequested)
	r.run("customer-5071", askHidden, events.TypeApprovalRequested)
	r.run("customer-1187", askSlowly, events.TypeLLMChunk)
	r.run("customer-3344", askSlowly, events.TypeLLMChunk)

	visit("runs", "runs", "tr .badge.alarm", "1 unknown")
	visit("new-run", "runs?dialog=prompt", "dialog option", "support")
	visit("keys", "runs?dialog=keys", "dialog", "Go to approvals")
	visit("run", "runs/"+refunded, ".step", "I've refunded")
	b.click(".lane", "agent__policy")
	b.see(".child .step", "Goods damaged on arrival are refunded")
	b.look("child")
	visit("events", "runs/"+refunded+"?view=events", ".log", "run.ended")
	visit("fork", "runs/"+refunded+"?dialog=fork-2", "dialog", "Result of track_parcel")
	visit("waiting", "runs/"+waiting, ".approval", "refund needs approval")
	visit("unknown", "runs/"+unknown, ".call.unknown", "may or may not have had its effect")
	visit("failed", "runs/"+failed, ".notice.bad", "out of credit")
	visit("approvals", "approvals", ".approval", "Tent torn on arrival")
	visit("sessions", "sessions/support", "table", "customer-3344")
	visit("chat", "sessions/support/customer-3344", ".streaming", "They are light")
	visit("skills", "skills", ".cards", "house-style")
	visit("skill", "skills/payment-triage", ".step", "Look the order up")
	visit("triggers", "triggers", "table", "shop.payments.failed")
}
