package console

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/term"
)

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
	if c.editor = nil; err != nil {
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
