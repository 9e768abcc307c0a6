package console_test

import (
	"fmt"
	"strings"
	"time"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/keeltest"
)

// The mouse, a finger and the keyboard, as the browser gets them from the system.

type point struct{ X, Y float64 }

// aim returns the middle of an element, once it has stopped moving, nothing covers it, and it is not dimmed.
func (b *tab) aim(selector, text string) point {
	b.t.Helper()
	var at *point
	b.see(selector, text)
	keeltest.Eventually(b.t, "a clear click on "+selector, func() bool {
		at = eval[*point](b, `(async (e) => {
			if (!e) return null;
			e.scrollIntoView({block: "nearest"});
			const {x, y, width, height} = e.getBoundingClientRect();
			await new Promise(requestAnimationFrame);
			await new Promise(requestAnimationFrame);
			const [X, Y] = [x + width / 2, y + height / 2];
			return e.contains(document.elementFromPoint(X, Y)) && !e.closest("[aria-disabled]") ? {X, Y} : null;
		})(`+element(selector, text)+`)`)
		return at != nil
	})
	return *at
}

// click clicks again if the page moved the element at the last moment, so that the click was refused or missed it.
func (b *tab) click(selector, text string) {
	b.t.Helper()
	keeltest.Eventually(b.t, "a click on "+selector+" to be taken", func() bool {
		at := b.aim(selector, text)
		eval[any](b, `window.taken = false;
			window.aiming = new AbortController();
			document.addEventListener("click", (event) => {
				window.taken = Boolean(`+element(selector, text)+`?.contains(event.target));
				if (window.taken) return;
				event.preventDefault();
				event.stopPropagation();
			}, {once: true, capture: true, signal: window.aiming.signal})`)
		b.clickAt(at, time.Now(), 1)
		return eval[bool](b, "window.aiming?.abort(), window.taken")
	})
}

// stamp waits for a moment, and returns it as an event's time. So the page sees the gaps that a test
// means, however late a loaded machine delivers the events.
func stamp(moment time.Time) input.TimeSinceEpoch {
	time.Sleep(time.Until(moment))
	return input.TimeSinceEpoch(float64(moment.UnixMicro()) / 1e6)
}

// mouse sends one event. The count is 2 for what the system takes to be the second half of a double click.
func (b *tab) mouse(kind input.DispatchMouseEventType, at point, moment time.Time, count int64) {
	b.t.Helper()
	_, err := chromedp.Call(b.ctx, input.DispatchMouseEvent, input.DispatchMouseEventParams{
		Type: kind, X: at.X, Y: at.Y, Button: input.MouseButtonLeft, ClickCount: count, Timestamp: stamp(moment),
	})
	require.NoError(b.t, err)
}

func (b *tab) clickAt(at point, moment time.Time, count int64) {
	b.t.Helper()
	b.mouse("mousePressed", at, moment, count)
	b.mouse("mouseReleased", at, moment, count)
}

// tapAt returns once the page has had the click, which comes some time after the touch.
func (b *tab) tapAt(at point, moment time.Time) {
	b.t.Helper()
	eval[any](b, `window.tapped = false; addEventListener("mouseup", () => { window.tapped = true }, {once: true, capture: true})`)
	for _, event := range []input.DispatchTouchEventParams{
		{Type: "touchStart", TouchPoints: []*input.TouchPoint{{X: at.X, Y: at.Y}}},
		{Type: "touchEnd", TouchPoints: []*input.TouchPoint{}},
	} {
		event.Timestamp = stamp(moment)
		_, err := chromedp.Call(b.ctx, input.DispatchTouchEvent, event)
		require.NoError(b.t, err)
	}
	b.until("window.tapped")
}

// press sends keys to whatever has the focus. A last "\r" is Enter.
func (b *tab) press(keys string) {
	b.t.Helper()
	keys, enter := strings.CutSuffix(keys, "\r")
	b.do(chromedp.KeyEvent(keys))
	if enter {
		// KeyEvent would type the line break even if the page prevents it, which a keyboard does not.
		b.stroke('\r', time.Now())
	}
}

func (b *tab) stroke(key rune, moment time.Time) {
	b.t.Helper()
	b.key("keyDown", key, moment, false)
	b.key("keyUp", key, moment, false)
}

// key sends one event of Enter, Space or a letter.
func (b *tab) key(kind input.DispatchKeyEventType, key rune, moment time.Time, repeat bool) {
	b.t.Helper()
	text := string(key)
	_, err := chromedp.Call(b.ctx, input.DispatchKeyEvent, input.DispatchKeyEventParams{
		Type: kind, Key: strings.Replace(text, "\r", "Enter", 1), Text: text, WindowsVirtualKeyCode: int64(strings.ToUpper(text)[0]),
		AutoRepeat: &repeat, Timestamp: stamp(moment),
	})
	require.NoError(b.t, err)
}

// seeAt waits until a button with some text is under a point.
func (b *tab) seeAt(at point, text string) {
	b.t.Helper()
	b.until(fmt.Sprintf(`document.elementFromPoint(%f, %f).closest("button, a")?.textContent === %q`, at.X, at.Y, text))
}
