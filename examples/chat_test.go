package examples_test

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestChat(t *testing.T) {
	t.Parallel()
	chromium, err := exec.LookPath(cmp.Or(os.Getenv("KEEL_TEST_CHROMIUM"), "chromium"))
	if err != nil {
		t.Skip("needs Chromium on PATH, or its path in KEEL_TEST_CHROMIUM")
	}
	if _, err := os.Stat("chat/node_modules/@ai-sdk/react"); err != nil {
		t.Skip("the AI SDK is not installed; run npm install in examples/chat")
	}
	out, err := exec.CommandContext(t.Context(), "npm", "--prefix", "chat", "run", "build").CombinedOutput()
	require.NoError(t, err, "%s", out)
	chat := build(t, ".", "./chat")
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(chromium), chromedp.DisableGPU,
		chromedp.Flag("disable-component-update", true), chromedp.StartTimeout(time.Minute))
	browser, stop := chromedp.NewExecAllocator(t.Context(), options...)
	defer stop()
	ctx, closeTab := chromedp.NewContext(browser)
	defer closeTab()
	require.NoError(t, chromedp.Do(ctx, chromedp.Navigate("about:blank")))

	t.Run("offline", func(t *testing.T) {
		url, stop := startChat(t, chat, nil)
		p := page{t, ctx}
		p.do(chromedp.Navigate(url))
		p.say("A hammock, <b>please</b>")
		p.press("blue")
		p.see(`order_hammock {"colour":"blue"}`)
		p.do(chromedp.Reload())
		p.press("Approve")
		p.see("Your blue hammock is on its way.")
		p.see("A hammock, <b>please</b>")

		p.say("Another hammock")
		p.press("red")
		p.press("Deny")
		p.see("I have ordered nothing.")
		p.say("A third hammock")
		p.until(button("red"))
		p.press("Cancel")
		p.see("Cancelled.")

		resp, err := http.Get(url + "/v1/runs")
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		assert.Equal(t, http.StatusNotFound, resp.StatusCode, "the site passes on only the page's own requests")
		assert.Equal(t, "ordered a hammock in \"blue\"\n", stop())
	})
	t.Run("a model server", func(t *testing.T) {
		url, stop := startChat(t, chat, modelServer(t, "You sell hammocks", "order_hammock", `{"colour": "green"}`, "I read %s"))
		p := page{t, ctx}
		p.do(chromedp.Navigate(url))
		p.say("One in green")
		p.press("Approve")
		p.see(`I read "Your green hammock is on its way."`)
		stop()
	})
}

// startChat returns the example's address, and a function that ends it and returns what else it printed.
func startChat(t *testing.T, program string, env []string) (url string, stop func() string) {
	cmd := exec.CommandContext(t.Context(), program)
	cmd.Dir, cmd.Stderr = "chat", t.Output()
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "TMPDIR=" + t.TempDir()}, env...)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	lines := bufio.NewReader(stdout)
	first, err := lines.ReadString('\n')
	require.NoError(t, err)
	return regexp.MustCompile(`http://[\d.:]+`).FindString(first), func() string {
		require.NoError(t, cmd.Process.Signal(os.Interrupt))
		rest, err := io.ReadAll(lines)
		require.NoError(t, err)
		require.NoError(t, cmd.Wait())
		return string(rest)
	}
}

// page is the chat in a real Chromium.
type page struct {
	t   *testing.T
	ctx context.Context
}

func (p page) do(steps ...chromedp.Action[chromedp.Void]) {
	p.t.Helper()
	ctx, cancel := context.WithTimeout(p.ctx, time.Minute)
	defer cancel()
	require.NoError(p.t, chromedp.Do(ctx, steps...))
}

// until waits for a JavaScript expression to be true.
func (p page) until(condition string) {
	p.t.Helper()
	_, err := chromedp.Run(p.ctx, chromedp.Poll[bool]("Boolean("+condition+")",
		chromedp.WithPollingInterval(25*time.Millisecond), chromedp.WithPollingTimeout(time.Minute)))
	if err != nil {
		shown, _ := chromedp.Run(p.ctx, chromedp.Evaluate[string]("document.body.innerText")) // It only explains the failure.
		require.NoError(p.t, err, "%s\n%s", condition, shown)
	}
}

func (p page) see(text string) {
	p.t.Helper()
	p.until(fmt.Sprintf("document.body.innerText.includes(%q)", text))
}

// button is JavaScript for a button that can be pressed.
func button(label string) string {
	return fmt.Sprintf("[...document.querySelectorAll('button:enabled')].find((b) => b.textContent === %q)", label)
}

// press waits until no answer is streaming, and clicks a button.
func (p page) press(label string) {
	p.t.Helper()
	p.until(fmt.Sprintf("%s && %s && !%[2]s.click()", button("Send"), button(label)))
}

func (p page) say(text string) {
	p.t.Helper()
	p.do(chromedp.SendKeys(chromedp.CSS("input[aria-label=Message]"), text))
	p.press("Send")
}
