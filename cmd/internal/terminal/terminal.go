// Package terminal is a command's standard streams, and the terminal behind them
// if there is one. It keeps streamed text, log lines and the line that is being
// edited out of each other's way.
//
// Begin with [New]. This file has the output. input.go has [Console.ReadLine]: reads that can be
// cancelled, and questions that keys typed beforehand cannot answer. editor.go edits the line,
// markdown.go renders an answer as it streams, and overlay.go redraws both in place.
package terminal

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/term"

	"github.com/keel-agents/keel/internal/text"
)

const defaultWidth, defaultHeight = 100, 24

// Console may be written to from any goroutine, and read by one at a time.
type Console struct {
	// Out takes results, and Err takes progress.
	Out, Err io.Writer
	// Log takes whole lines that may come at any time. It does not split a line of text,
	// and escapes control characters so that a line of JSON keeps its value.
	Log io.Writer

	in     *os.File
	screen *os.File // Standard error, or else output, if it is a terminal.
	// Each stream is coloured only if it goes to the terminal itself.
	outColour, errColour bool
	input

	mu         sync.Mutex
	overlay    *overlay     // What is on show below the output, if anything.
	editing    bool         // That is a line being edited.
	midLine    bool         // Streamed text has begun a line, and not ended it.
	pendingLog bytes.Buffer // Log lines that wait for that line to end.
}

// New returns the console of this process. It does not take the keyboard: see [Console.Capture].
func New() *Console {
	c := &Console{Out: os.Stdout, Err: os.Stderr, Log: writerFunc(logToStderr), in: os.Stdin}
	colour := os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
	outIsScreen, errIsScreen := setUpScreen(os.Stdout), setUpScreen(os.Stderr)
	if outIsScreen {
		c.screen, c.Out, c.outColour = os.Stdout, writerFunc(c.write), colour
	}
	if errIsScreen {
		c.screen, c.Err, c.Log = os.Stderr, writerFunc(c.write), writerFunc(c.log)
		c.errColour = colour
	}
	return c
}

// setUpScreen turns on escape sequences if f is a terminal, and reports whether it now obeys them.
func setUpScreen(f *os.File) bool {
	if !term.IsTerminal(int(f.Fd())) {
		return false
	}
	return enableEscapes(f)
}

// Interactive reports whether a person can be shown a question, and answer it.
func (c *Console) Interactive() bool { return c.screen != nil && term.IsTerminal(int(c.in.Fd())) }

// Colour reports whether what goes to Err may be coloured.
func (c *Console) Colour() bool { return c.errColour }

// OutColour reports whether what goes to Out may be coloured.
func (c *Console) OutColour() bool { return c.outColour }

// Width returns how many characters fit on a line, or 100 if that is not known.
func (c *Console) Width() int {
	width, _ := c.size()
	return width
}

func (c *Console) size() (width, height int) {
	if c.screen != nil {
		width, height, _ = term.GetSize(int(c.screen.Fd())) // They are 0 if they are not known.
	}
	return cmp.Or(width, defaultWidth), cmp.Or(height, defaultHeight)
}

// Status shows a few words until anything else is written. It does nothing without a
// terminal, or while a line is being streamed or edited.
func (c *Console) Status(words string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.screen != nil && !c.editing && !c.midLine {
		c.show(overlayOf("", []string{words}))
	}
}

// EndLine puts the cursor at the start of an empty line.
func (c *Console) EndLine() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.editing {
		c.show(nil)
	}
	if c.midLine {
		_, _ = c.put([]byte("\n"))
	}
}

func (c *Console) write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.put(p)
}

func (c *Console) log(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pendingLog.WriteString(text.EscapeControls(string(p)))
	return len(p), c.flushLog()
}

// logToStderr escapes too, since a file of logs is read on a terminal later.
func logToStderr(p []byte) (int, error) {
	_, err := os.Stderr.WriteString(text.EscapeControls(string(p)))
	return len(p), err
}

// put writes to the screen, in place of a status and above a line being edited. The caller holds mu.
func (c *Console) put(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	if c.editing {
		defer c.show(c.overlay)
	}
	c.show(nil)
	n, err := c.screen.Write(p)
	c.midLine = p[len(p)-1] != '\n'
	return n, cmp.Or(err, c.flushLog())
}

// flushLog writes above the overlay.
func (c *Console) flushLog() error {
	if c.midLine || c.pendingLog.Len() == 0 {
		return nil
	}
	defer c.show(c.overlay)
	c.show(nil)
	_, err := c.pendingLog.WriteTo(c.screen)
	return err
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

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
		ticks := time.Tick(progressTick)
		for {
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
