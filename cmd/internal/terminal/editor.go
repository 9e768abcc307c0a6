package terminal

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"time"

	"charm.land/bubbles/v2/textarea"
	tea "charm.land/bubbletea/v2"
	"github.com/charmbracelet/x/ansi"

	"github.com/keel-agents/keel/internal/text"
)

const (
	// resizePoll is how soon an idle editor follows its window. Not every system has a signal for that.
	resizePoll = 200 * time.Millisecond
	// minEditWidth is the least room beside a prompt. With less, the prompt gets a line of its own.
	minEditWidth = 16
	// A paste beyond these is shown as a label, so that it does not fill the screen.
	longestInlinePaste, mostInlineLines = 1000, 10
)

// editor is the text being entered. A [textarea.Model] edits and wraps it, and this adds
// history and the keys that end it. The console feeds it keys and draws it. A tea.Program for
// each line would read ahead, and so lose the keys after Enter or let them answer a question.
type editor struct {
	area   textarea.Model
	pastes *pastes
	// lines is the draft and then the history, newest first, and shown the index of the one being edited.
	lines []string
	shown int
}

// edit reads one entry. If it fails, it leaves no trace on the screen.
func (c *Console) edit(ctx context.Context, prompt string, past history) (string, error) {
	c.EndLine()
	if ansi.StringWidth(prompt) > max(c.Width()-minEditWidth, 2) {
		_, _ = c.write([]byte(prompt + "\n"))
		prompt = "  "
	}
	e := newEditor(past, &c.pastes)
	err := c.runEditor(ctx, e, prompt)

	c.mu.Lock()
	defer c.mu.Unlock()
	c.editing = false
	if err != nil {
		c.show(nil)
		return "", err
	}
	// What stays is left to the terminal to wrap, so that it can be copied as it was typed.
	c.show(overlayOf(prompt, strings.Split(e.area.Value(), "\n")))
	c.overlay = nil
	_, err = c.put([]byte("\n"))
	return c.pastes.unfold(e.area.Value()), err
}

func (c *Console) runEditor(ctx context.Context, e *editor, prompt string) error {
	for {
		width, height := c.size()
		view := e.view(prompt, width, height)
		c.mu.Lock()
		c.editing = true
		if now := c.overlay; now == nil || now.x != view.x || now.y != view.y || !slices.Equal(now.rows, view.rows) {
			c.show(view)
		}
		c.mu.Unlock()

		k, err := c.awaitKeyOrResize(ctx, width, height)
		if err != nil {
			return err
		}
		if entered, err := e.press(k); entered || err != nil {
			return err
		}
	}
}

// awaitKeyOrResize returns no key if the window has changed from the given size.
func (c *Console) awaitKeyOrResize(ctx context.Context, width, height int) (key, error) {
	for {
		poll, cancel := context.WithTimeout(ctx, resizePoll)
		k, err := c.nextKey(poll)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
			return k, err
		}
		if w, h := c.size(); w != width || h != height {
			return key{}, nil
		}
	}
}

func newEditor(past history, pasted *pastes) *editor {
	area := textarea.New()
	area.Prompt, area.ShowLineNumbers, area.MaxWidth = "", false, 0
	area.DynamicHeight, area.MaxContentHeight = true, math.MaxInt32 // MaxHeight then bounds only what is in view.
	area.SetStyles(textarea.Styles{Focused: textarea.StyleState{Selection: area.Styles().Focused.Selection}})
	area.SetVirtualCursor(false)
	area.Focus()
	return &editor{area: area, pastes: pasted, lines: append([]string{""}, past...)}
}

// view lays the text out for a window. It leaves the last column free, where terminals differ on wrapping.
func (e *editor) view(prompt string, width, height int) *overlay {
	e.area.MaxHeight = max(height-2, 1)
	e.area.SetWidth(width - ansi.StringWidth(prompt) - 1)
	e.area, _ = e.area.Update(nil) // It scrolls to the cursor.
	rows := strings.Split(e.area.View(), "\n")
	for i, row := range rows {
		rows[i] = trimPadding(row)
	}
	cursor := e.area.Cursor()
	return &overlay{prompt: prompt, rows: rows, x: cursor.X, y: min(max(cursor.Y, 0), len(rows)-1)}
}

// press applies a key, and reports whether it ends the entry. Ctrl-D with no text is [io.EOF].
func (e *editor) press(k key) (entered bool, err error) {
	value, row := e.area.Value(), e.area.LineInfo()
	switch name := k.name(); {
	case k.pasted:
		e.area.InsertString(e.pastes.fold(k.text))
	case k.text != "":
		e.area.InsertString(k.text)
	case name == "ctrl+d" && value == "":
		return false, io.EOF
	case name == "alt+enter", name == "shift+enter":
		e.area.InsertString("\n")
	case name == "enter", name == "ctrl+j":
		start, continues := strings.CutSuffix(value, `\`)
		if !continues {
			return true, nil
		}
		e.area.SetValue(start + "\n")
	case (name == "up" || name == "ctrl+p") && e.area.Line() == 0 && row.RowOffset == 0:
		e.recall(e.shown + 1)
	case (name == "down" || name == "ctrl+n") && e.area.Line() == e.area.LineCount()-1 && row.RowOffset == row.Height-1:
		e.recall(e.shown - 1)
	default:
		e.area, _ = e.area.Update(tea.KeyPressMsg(k.press))
	}
	return false, nil
}

// recall shows another line of the history, and keeps the edits to this one.
func (e *editor) recall(index int) {
	if index >= 0 && index < len(e.lines) {
		e.lines[e.shown], e.shown = e.area.Value(), index
		e.area.SetValue(e.lines[index])
	}
}

// pastes holds, as label and text in turn, what is too long to show or would not survive the editor, such as tabs.
type pastes []string

// fold returns pasted if it can be edited as it is, and otherwise a label for it.
func (p *pastes) fold(pasted string) string {
	lines := strings.Count(strings.TrimSuffix(pasted, "\n"), "\n") + 1
	editable := text.Printable(pasted) == pasted && !strings.ContainsAny(pasted, "\t\uFFFD")
	if editable && len(pasted) <= longestInlinePaste && lines <= mostInlineLines {
		return pasted
	}
	size := text.Count(len([]rune(pasted)), "character")
	if lines > 1 {
		size = text.Count(lines, "line")
	}
	label := fmt.Sprintf("[paste %d: %s]", len(*p)/2+1, size)
	*p = append(*p, label, pasted)
	return label
}

// unfold puts each paste back in place of its label.
func (p *pastes) unfold(line string) string { return strings.NewReplacer(*p...).Replace(line) }

// history is earlier entries without blanks or repeats, newest first.
type history []string

func (h *history) add(line string) {
	if strings.TrimSpace(line) != "" && (len(*h) == 0 || (*h)[0] != line) {
		*h = slices.Insert(*h, 0, line)
	}
}
