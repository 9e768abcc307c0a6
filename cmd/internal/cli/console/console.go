// Package console is a command's standard streams, and the terminal behind them
// if there is one. It keeps streamed text, log lines and the line that is being
// edited out of each other's way.
package console

import (
	"bytes"
	"cmp"
	"io"
	"os"
	"sync"

	"golang.org/x/term"

	"github.com/keel-agents/keel/internal/text"
)

const (
	defaultWidth = 100
	eraseLine    = "\r\x1b[J"
)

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

	mu      sync.Mutex
	editor  *term.Terminal // Set while a line is being edited.
	midLine bool
	busy    bool // The cursor's line holds only a status.
	heldLog bytes.Buffer
}

// New returns the console of this process. It leaves the terminal as it is.
func New() *Console {
	c := &Console{Out: os.Stdout, Err: os.Stderr, Log: writerFunc(logToStderr), in: os.Stdin}
	colour := os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
	if isScreen(os.Stdout) {
		c.screen, c.Out, c.outColour = os.Stdout, writerFunc(c.write), colour
	}
	if isScreen(os.Stderr) {
		c.screen, c.Err, c.Log = os.Stderr, writerFunc(c.write), writerFunc(c.log)
		c.errColour = colour
	}
	return c
}

func isScreen(f *os.File) bool { return term.IsTerminal(int(f.Fd())) && obeyEscapes(f) }

// Interactive reports whether a person can be shown a question, and answer it.
func (c *Console) Interactive() bool { return c.screen != nil && term.IsTerminal(int(c.in.Fd())) }

// Colour reports whether what goes to Err may be coloured.
func (c *Console) Colour() bool { return c.errColour }

// OutColour reports whether what goes to Out may be coloured.
func (c *Console) OutColour() bool { return c.outColour }

// Width returns how many characters fit on a line.
func (c *Console) Width() int {
	if c.screen == nil {
		return defaultWidth
	}
	width, _, _ := term.GetSize(int(c.screen.Fd())) // It is 0 if it is not known.
	return cmp.Or(width, defaultWidth)
}

// Status shows a few words until anything else is written.
func (c *Console) Status(words string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.screen != nil && c.editor == nil && !c.midLine {
		c.clearStatus()
		_, _ = c.screen.WriteString(words)
		c.busy = true
	}
}

// EndLine puts the cursor at the start of an empty line.
func (c *Console) EndLine() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.clearStatus(); c.midLine {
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
	c.heldLog.WriteString(text.EscapeControls(string(p)))
	return len(p), c.releaseLog()
}

// logToStderr escapes too, since a file of logs is read on a terminal later.
func logToStderr(p []byte) (int, error) {
	_, err := os.Stderr.WriteString(text.EscapeControls(string(p)))
	return len(p), err
}

func (c *Console) put(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	n, err := c.clearedScreen().Write(p)
	c.midLine = p[len(p)-1] != '\n'
	return n, cmp.Or(err, c.releaseLog())
}

func (c *Console) releaseLog() (err error) {
	if !c.midLine && c.heldLog.Len() > 0 {
		_, err = c.heldLog.WriteTo(c.clearedScreen())
	}
	return err
}

// clearedScreen returns a writer that writes over no status and no edited line.
func (c *Console) clearedScreen() io.Writer {
	if c.clearStatus(); c.editor != nil {
		return c.editor
	}
	return c.screen
}

func (c *Console) clearStatus() {
	if c.busy {
		_, _ = c.screen.WriteString(eraseLine)
		c.busy = false
	}
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }
