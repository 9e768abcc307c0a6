package console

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

	"golang.org/x/term"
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
	// A read of standard input cannot be called off, so one goroutine does them all.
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
	// Unheard, a closed pipe would end the process and leave the terminal raw.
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
		return c.readScript(ctx)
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
		return c.readScript(ctx)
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

func (c *Console) dropTypeahead(ctx context.Context) error {
	pause := inFlightPause
	if len(c.typeahead) > 0 {
		c.typeahead, pause = nil, typingPause
	}
	for ; ; pause = typingPause {
		still, cancel := context.WithTimeout(ctx, pause)
		_, err := c.receive(still)
		cancel()
		if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
			return flushInput(c.in)
		}
		if err != nil {
			return err
		}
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

// readScript returns the next line of a file or a pipe.
func (c *Console) readScript(ctx context.Context) (string, error) {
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
