package console_test

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
)

// lossyTab reaches the runtime through a proxy, which cuts the connection in place of the reply to a POST while losing is set.
func (r *rig) lossyTab() (b *tab, losing *atomic.Bool) {
	target, err := url.Parse(r.url)
	require.NoError(r.t, err)
	losing = new(atomic.Bool)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.ModifyResponse = func(reply *http.Response) error {
		if reply.Request.Method == http.MethodPost && losing.Load() {
			return errors.New("lost")
		}
		return nil
	}
	proxy.ErrorHandler = func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) }
	server := httptest.NewServer(proxy)
	r.t.Cleanup(server.Close)
	b = newTab(r.t, server.URL, "ERR_EMPTY_RESPONSE", "404")
	b.signIn(r.code())
	return b, losing
}

// settledRuns waits for every run to end, and counts them.
func (r *rig) settledRuns() int {
	n := 0
	for run, err := range r.host.Client().Runs(r.ctx(), keel.Filter{}) {
		require.NoError(r.t, err)
		r.await(run.ID, events.TypeRunEnded)
		n++
	}
	return n
}

const unanswered = "may have started the run"

func TestASecondTryOfAForkMakesOneFork(t *testing.T) {
	r := newRig(t)
	b, losing := r.lossyTab()
	place := "runs/" + r.run("a", askParcel, events.TypeRunEnded) + "?dialog=fork-2"
	b.open(place)
	losing.Store(true)
	b.click("dialog button.primary", "Fork")
	b.see("dialog .notice", unanswered)
	b.do(chromedp.Reload())
	losing.Store(false)
	b.click("dialog button.primary", "Fork")
	b.see(".side", "Fork at step 2")
	require.Equal(t, 2, r.settledRuns())

	b.open(place)
	b.click("dialog button.primary", "Fork")
	b.see(".side", "Fork at step 2")
	assert.Equal(t, 3, r.settledRuns(), "once answered, the same fork can be made again")
}

func TestASecondTryOfARetryMakesOneRunThoughThatHasFailed(t *testing.T) {
	r := newRig(t)
	b, losing := r.lossyTab()
	failed := r.run("a", askFlaky, events.TypeRunEnded)
	b.open("runs/" + failed)
	losing.Store(true)
	b.click("button", "Retry")
	b.see(".notice", unanswered)
	require.Equal(t, 2, r.settledRuns())
	losing.Store(false)
	b.click("button", "Retry")
	b.see(".facts", "Retry of"+failed)
	assert.Equal(t, 2, r.settledRuns())
}

func TestASecondTryOfAPromptMakesOneRun(t *testing.T) {
	r := newRig(t)
	b, losing := r.lossyTab()
	send := func() {
		b.press("n")
		b.focused("textarea")
		b.press(askSizes + "\r")
	}
	losing.Store(true)
	send()
	b.see("dialog .notice", unanswered)
	b.click(".dialog-head button", "")
	b.seeNo("dialog", "")
	losing.Store(false)
	send()
	b.see(".step", "half a size")
	require.Equal(t, 1, r.settledRuns())

	b.open("sessions/support/a")
	b.focused(".composer textarea")
	losing.Store(true)
	b.press(askSizes + "\r")
	b.see(".notice", unanswered)
	losing.Store(false)
	b.press("\r")
	b.until(`document.querySelector(".composer textarea").value === ""`)
	require.Equal(t, 2, r.settledRuns())

	b.press(askSizes + "\r")
	b.until(`document.querySelector(".composer textarea").value === ""`)
	assert.Equal(t, 3, r.settledRuns(), "once answered, the same words are a new prompt")
}
