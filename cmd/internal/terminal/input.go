package terminal

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"sync"
	"syscall"
	"time"

	uv "github.com/charmbracelet/ultraviolet"
	"golang.org/x/term"

	"github.com/keel-agents/keel/internal/text"
)

const (
	// How long the keyboard must be still before a question: enough for keys
	// that are on their way, and for a person who is typing to have stopped.
	inFlightPause = 20 * time.Millisecond
	typingPause   = 600 * time.Millisecond

	// keyBuffer lets keys gather while the editor draws, so that it can take them together.
	keyBuffer = 4096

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
		c.keys = make(chan key, keyBuffer)
		go readKeys(c.in, c.keys)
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
func (c *Console) Remember(line string) { c.history.add(c.pastes.fold(line)) }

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
	line, err := c.edit(ctx, prompt, c.history)
	c.Remember(line)
	return line, err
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
	return c.edit(ctx, prompt, nil)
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
		timedOut := errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil
		if timedOut && len(c.keys) == 0 {
			return flushInput(c.in)
		}
		if err != nil && !timedOut {
			return err
		}
		pause = typingPause
	}
}

// nextKey returns the oldest key. Text that has already arrived comes as one, since
// a terminal that does not mark pastes sends thousands of keys at once.
func (c *Console) nextKey(ctx context.Context) (key, error) {
	isTyped := func(k key) bool { return k.text != "" && !k.pasted }
	for len(c.typeahead) == 0 || len(c.keys) > 0 && isTyped(c.typeahead[len(c.typeahead)-1]) {
		k, err := c.receive(ctx)
		if err != nil {
			return k, err
		}
		c.typeahead = append(c.typeahead, k)
	}
	k := c.typeahead[0]
	c.typeahead = c.typeahead[1:]
	for isTyped(k) && len(c.typeahead) > 0 && isTyped(c.typeahead[0]) {
		k.text, c.typeahead = k.text+c.typeahead[0].text, c.typeahead[1:]
	}
	return k, nil
}

func (c *Console) receive(ctx context.Context) (key, error) {
	k, err := next(ctx, c.keys)
	if k.name() == "ctrl+c" {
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

// key is one keystroke, or all of a paste.
type key struct {
	// text is what it types, if anything.
	text   string
	pasted bool
	press  uv.Key
}

// name is such as "enter" or "ctrl+c", and "" for text.
func (k key) name() string {
	if k.text != "" || k.pasted {
		return ""
	}
	return k.press.Keystroke()
}

// readKeys sends whole keys and pastes until the terminal is gone.
func readKeys(in io.Reader, keys chan<- key) {
	defer close(keys)
	events := make(chan uv.Event)
	go func() {
		defer close(events)
		_ = uv.NewTerminalReader(in, os.Getenv("TERM")).StreamEvents(context.Background(), events) // Any error is the end of the input.
	}()
	var last key
	for event := range events {
		var k key
		switch e := event.(type) {
		case uv.KeyPressEvent:
			k = key{text: e.Text, press: uv.Key(e)}
		case uv.PasteEvent:
			k = key{text: text.LF(e.Content), pasted: true}
		default:
			continue
		}
		if oneEnter := last.name() == "enter" && k.name() == "ctrl+j"; !oneEnter {
			keys <- k
		}
		last = k
	}
}
