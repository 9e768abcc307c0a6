package console_test

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/keeltest"
)

// tab is a page in a real Chromium. Any error in its console fails the test, as a breach of the policy is one.
type tab struct {
	t   *testing.T
	ctx context.Context
	// base is the console's address.
	base string
}

func chromium(t *testing.T) string {
	for _, name := range []string{cmp.Or(os.Getenv("KEEL_TEST_CHROMIUM"), "chromium"), "chromium-browser", "google-chrome"} {
		path, err := exec.LookPath(name)
		if err == nil {
			return path
		}
		require.Empty(t, os.Getenv("KEEL_TEST_CHROMIUM"), "KEEL_TEST_CHROMIUM: %v", err)
	}
	t.Skip("needs Chromium on PATH, or its path in KEEL_TEST_CHROMIUM")
	return ""
}

// browser is the one Chromium of all the tests. It starts when the first needs it.
var browser struct {
	once sync.Once
	ctx  context.Context
	err  error
	stop func()
}

func startBrowser(path string) {
	// chromedp adds --no-sandbox only for root.
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(path), chromedp.DisableGPU,
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("force-prefers-reduced-motion", true), // With no GPU, animations are costly.
		chromedp.WindowSize(1280, 800), chromedp.StartTimeout(keeltest.Patience))
	allocator, stop := chromedp.NewExecAllocator(context.Background(), options...)
	ctx, closeFirst := chromedp.NewContext(allocator)
	browser.ctx, browser.stop = ctx, func() { closeFirst(); stop() }
	browser.err = chromedp.Do(ctx, chromedp.Navigate("about:blank"))
}

// newTab opens a window with storage of its own. It lets a test name the requests that it
// makes fail, by what the browser says of them.
func newTab(t *testing.T, base string, failures ...string) *tab {
	path := chromium(t)
	browser.once.Do(func() { startBrowser(path) })
	require.NoError(t, browser.err)
	ctx, closeTab := chromedp.NewContext(browser.ctx, chromedp.WithNewBrowserContext())
	return attach(ctx, t, closeTab, base, failures)
}

// sibling opens another window that shares this one's storage.
func (b *tab) sibling(failures ...string) *tab {
	ctx, closeTab := chromedp.NewContext(b.ctx)
	return attach(ctx, b.t, closeTab, b.base, failures)
}

func attach(ctx context.Context, t *testing.T, closeTab func(), base string, failures []string) *tab {
	messages, read := chromedp.Console(ctx), make(chan struct{})
	go func() {
		defer close(read)
		for m, err := range messages {
			if err != nil {
				return
			}
			expected := m.Source == "network" && slices.ContainsFunc(failures, func(part string) bool { return strings.Contains(m.Text, part) })
			if !expected && m.Type != chromedp.ConsoleDebug {
				t.Errorf("the browser's console has %v (%s:%d)", m, m.URL, m.Line+1)
			}
		}
	}()
	t.Cleanup(func() { closeTab(); <-read })
	return &tab{t: t, ctx: ctx, base: base}
}

func (b *tab) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, keeltest.Patience)
	defer cancel()
	require.NoError(b.t, chromedp.Do(ctx, steps...))
}

// script fills each %s of a JavaScript expression with a string.
func script(format string, texts ...string) string {
	literals := make([]any, len(texts))
	for i, text := range texts {
		literals[i], _ = json.Marshal(text)
	}
	return fmt.Sprintf(format, literals...)
}

func eval[T any](b *tab, expression string) T {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, keeltest.Patience)
	defer cancel()
	value, err := chromedp.Run(ctx, chromedp.Evaluate[T](expression, chromedp.EvalAwaitPromise))
	require.NoError(b.t, err, expression)
	return value
}

// open loads the console anew, at a place such as "runs?status=error".
func (b *tab) open(place string) {
	b.t.Helper()
	b.do(chromedp.Navigate("about:blank"), chromedp.Navigate(b.base+"/#/"+place))
}

// signIn opens a one-time link, and waits for the console.
func (b *tab) signIn(code string) {
	b.t.Helper()
	b.do(chromedp.Navigate(b.base + "/#code=" + code))
	b.see(".empty, table", "")
}

func (b *tab) until(condition string) {
	b.t.Helper()
	for deadline := time.Now().Add(keeltest.Patience); !eval[bool](b, "Boolean("+condition+")"); time.Sleep(25 * time.Millisecond) {
		if time.Now().After(deadline) {
			require.FailNow(b.t, "still waiting for "+condition, eval[string](b, "document.body.innerText"))
		}
	}
}

// element is JavaScript for the first element that matches a selector and has some text.
func element(selector, text string) string {
	return script("[...document.querySelectorAll(%s)].find((e) => e.textContent.includes(%s))", selector, text)
}

func (b *tab) see(selector, text string) {
	b.t.Helper()
	b.until(element(selector, text))
}

func (b *tab) seeNo(selector, text string) {
	b.t.Helper()
	b.until("!" + element(selector, text))
}

// text waits for an element, and returns its text.
func (b *tab) text(selector string) string {
	b.t.Helper()
	b.see(selector, "")
	return eval[string](b, element(selector, "")+".textContent")
}

func (b *tab) focused(selector string) {
	b.t.Helper()
	b.until(script("document.activeElement.matches(%s)", selector))
}

// seeAsText checks that markup is on the page as it was written, and that none became an element.
func (b *tab) seeAsText(selector string) {
	b.t.Helper()
	b.see(selector, markup)
	assert.False(b.t, eval[bool](b, `Boolean(document.querySelector("#injected"))`))
}
