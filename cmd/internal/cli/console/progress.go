package console

import (
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/keel-agents/keel/internal/text"
)

// progressTick is also how long work may take and show nothing.
const progressTick = 300 * time.Millisecond

// Progress keeps what describe says, and the time so far, on the terminal's last line
// until stop is called. It shows nothing unless standard error is a terminal. Describe
// is called from another goroutine, and stop may be called twice.
func (c *Console) Progress(describe func() string) (stop func()) {
	if c.screen != os.Stderr || os.Getenv("TERM") == "dumb" {
		return func() {}
	}
	began, done := time.Now(), make(chan struct{})
	var showing sync.WaitGroup
	showing.Go(func() {
		for ticks := time.Tick(progressTick); ; {
			select {
			case <-ticks:
				line := fmt.Sprintf("%s (%s)", describe(), time.Since(began).Truncate(time.Second))
				c.Status(text.Line(line, max(c.Width()-1, 1))) // A line that wraps could not be erased.
			case <-done:
				return
			}
		}
	})
	return sync.OnceFunc(func() {
		close(done)
		showing.Wait()
		c.EndLine()
	})
}
