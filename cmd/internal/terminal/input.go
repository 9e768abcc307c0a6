package terminal

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"
	"unicode"

	"golang.org/x/term"

	"github.com/keel-agents/keel/internal/text"
)

const (
	// How long the keyboard must be still before a question: enough for keys
	// that are on their way, and for a person who is typing to have stopped.
	inFlightPause = 20 * time.Millisecond
	typingPause   = 600 * time.Millisecond

	markPastes, stopMarkingPastes = "\x1b[?2004h", "\x1b[?2004l"
)

// ErrInterrupt is Ctrl-C, pressed while the console has the keyboard.
var ErrInterrupt = errors.New("interrupted")

// input is the reading half of a [Console].
type input struct {
	// A read of standard input cannot be cancelled, so one goroutine does them all.
	start sync.Once
	keys  chan key
	lines chan string

	captured  bool
	typeahead []key
	history   history
	pastes    pastes
}

// Capture takes the keyboard until release: keys are not echoed, and Ctrl-C is
// not a signal. It does nothing if the console is not interactive, or has the keyboard.
func (c *Console) Capture() (release func(), err error) {
	if c.captured || !c.Interactive() {
		return func() {}, nil
	}
	before, err := makeRaw(c.in)
	if err != nil {
		return nil, fmt.Errorf("set up the terminal: %w", err)
	}
	c.captured = true
	// Unless it is caught, SIGPIPE would end the process and leave the terminal raw.
	closedPipe := make(chan os.Signal, 1)
	signal.Notify(closedPipe, syscall.SIGPIPE)
	_, _ = c.screen.WriteString(markPastes)
	c.start.Do(func() {
		c.keys = make(chan key)
		go readKeys(bufio.NewReader(c.in), c.keys)
	})
	return func() {
		c.EndLine()
		_, _ = c.screen.WriteString(stopMarkingPastes)
		_ = term.Restore(int(c.in.Fd()), before) // It fails only if the terminal is gone.
		signal.Stop(closedPipe)
		c.captured = false
	}, nil
}

// Remember adds a line to those that the up arrow brings back.
func (c *Console) Remember(line string) { c.history.Add(c.pastes.fold(line)) }

// ReadLine returns the next line, which a paste may make several. Keys that were
// typed ahead begin it. It fails with [ErrInterrupt], [io.EOF] or the context's error.
func (c *Console) ReadLine(ctx context.Context, prompt string) (string, error) {
	if !c.Interactive() {
		return c.readPiped(ctx)
	}
	release, err := c.Capture()
	if err != nil {
		return "", err
	}
	defer release()
	return c.edit(ctx, prompt, &c.history)
}

// Question shows lines of text and reads an answer to them, as [Console.ReadLine]
// does. On a terminal, nothing that was typed before they appeared is part of it.
func (c *Console) Question(ctx context.Context, lines, prompt string) (string, error) {
	if !c.Interactive() {
		fmt.Fprint(c.Err, lines, prompt, "\n")
		return c.readPiped(ctx)
	}
	release, err := c.Capture()
	if err != nil {
		return "", err
	}
	defer release()
	if err := c.dropTypeahead(ctx); err != nil {
		return "", err
	}
	c.EndLine()
	if _, err := c.write([]byte(lines)); err != nil {
		return "", err
	}
	return c.edit(ctx, prompt, &history{})
}

// AwaitInterrupt returns [ErrInterrupt] on Ctrl-C, or else the context's error. It
// keeps other keys for the next [Console.ReadLine].
func (c *Console) AwaitInterrupt(ctx context.Context) error {
	for c.captured {
		k, err := c.receive(ctx)
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return err
		}
		c.typeahead = append(c.typeahead, k)
	}
	<-ctx.Done()
	return ctx.Err()
}

// dropTypeahead discards keys until the keyboard is still, so that a y typed for the
// next prompt approves no call.
func (c *Console) dropTypeahead(ctx context.Context) error {
	pause := inFlightPause
	if len(c.typeahead) > 0 {
		c.typeahead, pause = nil, typingPause
	}
	for {
		still, cancel := context.WithTimeout(ctx, pause)
		_, err := c.receive(still)
		cancel()
		if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
			return flushInput(c.in)
		}
		if err != nil {
			return err
		}
		pause = typingPause
	}
}

func (c *Console) nextKey(ctx context.Context) (k key, err error) {
	if len(c.typeahead) == 0 {
		return c.receive(ctx)
	}
	k, c.typeahead = c.typeahead[0], c.typeahead[1:]
	return k, nil
}

func (c *Console) receive(ctx context.Context) (key, error) {
	k, err := next(ctx, c.keys)
	if k == (key{text: ctrlC}) {
		c.typeahead, err = nil, ErrInterrupt
	}
	return k, err
}

// readPiped returns the next line of a file or a pipe.
func (c *Console) readPiped(ctx context.Context) (string, error) {
	c.start.Do(func() {
		c.lines = make(chan string)
		go readLines(bufio.NewReader(c.in), c.lines)
	})
	return next(ctx, c.lines)
}

func readLines(r *bufio.Reader, lines chan<- string) {
	defer close(lines)
	for {
		line, err := r.ReadString('\n')
		if line != "" {
			lines <- strings.TrimPrefix(strings.TrimRight(line, "\r\n"), "\uFEFF")
		}
		if err != nil {
			return
		}
	}
}

func next[T any](ctx context.Context, values <-chan T) (value T, err error) {
	if ctx.Err() != nil {
		return value, ctx.Err()
	}
	select {
	case <-ctx.Done():
		return value, ctx.Err()
	case value, open := <-values:
		if !open {
			return value, io.EOF
		}
		return value, nil
	}
}

const (
	// clearLine is Ctrl-E and Ctrl-U: go to the end, and delete to the start.
	clearLine = "\x05\x15"
	// longestInlinePaste keeps a paste from filling the screen.
	longestInlinePaste = 1000
)

// edit reads one line. If it fails, it leaves no trace on the screen.
func (c *Console) edit(ctx context.Context, prompt string, past *history) (string, error) {
	c.EndLine()
	link := &editorLink{ctx: ctx, console: c}
	link.editor = term.NewTerminal(link, prompt)
	link.editor.History = past
	link.resize()

	c.mu.Lock()
	c.editor = link.editor
	c.mu.Unlock()
	line, err := link.editor.ReadLine()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.editor = nil
	if err != nil {
		_, _ = c.screen.WriteString(eraseLine)
	}
	return c.pastes.unfold(line), err
}

// editorLink joins a line editor to the console. It hands over one key at a
// time, so that those after Enter stay for the next line.
type editorLink struct {
	ctx     context.Context
	console *Console
	editor  *term.Terminal
	unread  strings.Reader
}

func (l *editorLink) Read(p []byte) (int, error) {
	for l.unread.Len() == 0 {
		k, err := l.console.nextKey(l.ctx)
		if errors.Is(err, io.EOF) {
			return 0, err
		}
		if err != nil {
			return copy(p, clearLine), err
		}
		if k.pasted {
			k.text = l.console.pastes.fold(k.text)
		}
		l.unread.Reset(k.text)
		l.resize()
	}
	return l.unread.Read(p)
}

// Write drops the editor's carriage returns, since the terminal still adds its own.
func (l *editorLink) Write(p []byte) (int, error) {
	_, err := l.console.screen.Write(bytes.ReplaceAll(p, []byte("\r\n"), []byte("\n")))
	return len(p), err
}

// resize follows the window. The editor makes no use of its height.
func (l *editorLink) resize() { _ = l.editor.SetSize(l.console.Width(), 0) }

// pastes holds, as label and text in turn, what a one-line editor cannot show.
type pastes []string

// fold returns text if it can be edited as it is, and otherwise a label for it.
func (p *pastes) fold(text string) string {
	if len(text) <= longestInlinePaste && !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsGraphic(r) || r == unicode.ReplacementChar }) {
		return text
	}
	size := fmt.Sprint(len([]rune(text)), " characters")
	if breaks := strings.Count(strings.TrimSuffix(text, "\n"), "\n"); breaks > 0 {
		size = fmt.Sprint(breaks+1, " lines")
	}
	label := fmt.Sprintf("[paste %d: %s]", len(*p)/2+1, size)
	*p = append(*p, label, text)
	return label
}

// unfold puts each paste back in place of its label.
func (p *pastes) unfold(line string) string { return strings.NewReplacer(*p...).Replace(line) }

// history is a [term.History] without blank lines or repeats, newest first.
type history []string

func (h *history) Add(line string) {
	if strings.TrimSpace(line) != "" && (len(*h) == 0 || (*h)[0] != line) {
		*h = slices.Insert(*h, 0, line)
	}
}

func (h *history) Len() int        { return len(*h) }
func (h *history) At(i int) string { return (*h)[i] }

const (
	ctrlC                = "\x03"
	escape               = '\x1b'
	pasteStart, pasteEnd = "\x1b[200~", "\x1b[201~"
)

// key is one keystroke, or all of a paste.
type key struct {
	text   string
	pasted bool
}

// editorKeys gives the line editor's own sequence for keys that terminals send in other ways.
var editorKeys = map[string]string{
	"\x1b[1;5C": "\x1b[1;3C", "\x1b[1;5D": "\x1b[1;3D", // Ctrl with an arrow moves by a word, as Alt does.
	"\x1b[1~": "\x1b[H", "\x1b[4~": "\x1b[F", // Home and End.
}

// readKeys sends whole keys and pastes. The editor alone would submit a paste at its first
// line break, and take Ctrl-C for the end of the input.
func readKeys(r *bufio.Reader, keys chan<- key) {
	defer close(keys)
	var last key
	for {
		k, err := readKey(r)
		if err != nil {
			return
		}
		if oneEnter := last.text == "\r" && k.text == "\n"; !oneEnter {
			keys <- k
		}
		last = k
	}
}

func readKey(r *bufio.Reader) (key, error) {
	char, _, err := r.ReadRune()
	for char == escape {
		// Escape alone does nothing, and must not swallow the key after it.
		char, _, err = r.ReadRune()
		if char == '[' || char == 'O' {
			return readSequence(r)
		}
	}
	return key{text: string(char)}, err
}

// readSequence reads the rest of an escape sequence, whose parameters all come before '@'.
func readSequence(r *bufio.Reader) (key, error) {
	sequence := "\x1b["
	for final := false; !final; {
		b, err := r.ReadByte()
		if err != nil {
			return key{}, err
		}
		if b < ' ' { // Enter or Ctrl-C: it was no sequence after all.
			return key{text: string(b)}, nil
		}
		sequence, final = sequence+string(b), b >= '@'
	}
	if sequence == pasteStart {
		return readPaste(r)
	}
	return key{text: cmp.Or(editorKeys[sequence], sequence)}, nil
}

func readPaste(r *bufio.Reader) (key, error) {
	var paste []byte
	for !bytes.HasSuffix(paste, []byte(pasteEnd)) {
		more, err := r.ReadBytes('~')
		if err != nil {
			return key{}, err
		}
		paste = append(paste, more...)
	}
	lines := text.LF(strings.TrimSuffix(string(paste), pasteEnd))
	return key{text: strings.ToValidUTF8(lines, "\uFFFD"), pasted: true}, nil
}
