package terminal

import (
	"strings"

	"github.com/charmbracelet/x/ansi"
)

// overlay is text below all that has been written, which is redrawn as it changes: a status, the
// end of an answer that is still streaming, or the line being edited. It must fit the screen.
type overlay struct {
	// prompt comes before the first row, and the other rows are indented to match.
	prompt string
	rows   []string
	// x and y are the cursor's column and row, after the prompt.
	x, y int
}

// overlayOf returns rows with the cursor at their end.
func overlayOf(prompt string, rows []string) *overlay {
	last := len(rows) - 1
	return &overlay{prompt: prompt, rows: rows, x: ansi.StringWidth(rows[last]), y: last}
}

// show replaces the overlay on the screen with next, which may be nil. The caller holds mu.
func (c *Console) show(next *overlay) {
	var out strings.Builder
	before := c.overlay
	keepsPrompt := before != nil && next != nil && before.prompt == next.prompt
	if before != nil {
		if up := before.linesAboveCursor(c.Width()); up > 0 {
			out.WriteString(ansi.CursorUp(up))
		}
		out.WriteString("\r")
		if keepsPrompt {
			out.WriteString(forward(ansi.StringWidth(before.prompt)))
		}
		out.WriteString(ansi.EraseScreenBelow)
	}
	if next != nil {
		if !keepsPrompt {
			out.WriteString(next.prompt)
		}
		out.WriteString(next.draw())
	}
	c.overlay = next
	if out.Len() > 0 {
		_, _ = c.screen.WriteString(out.String())
	}
}

// draw returns what writes the rows after the prompt, and places the cursor.
func (o *overlay) draw() string {
	indent, last := ansi.StringWidth(o.prompt), len(o.rows)-1
	out := strings.Join(o.rows, "\n"+strings.Repeat(" ", indent))
	if o.y < last {
		out += ansi.CursorUp(last - o.y)
	}
	if o.y < last || o.x != ansi.StringWidth(o.rows[last]) {
		out += "\r" + forward(indent+o.x)
	}
	return out
}

// linesAboveCursor counts the screen's lines, which are more than the rows once the
// window has been made narrower and the terminal has wrapped them.
func (o *overlay) linesAboveCursor(width int) int {
	indent := ansi.StringWidth(o.prompt)
	lines := 0
	for _, row := range o.rows[:o.y] {
		lines += strings.Count(ansi.Hardwrap(o.prompt+row, width, true), "\n") + 1
	}
	column := indent + o.x
	if o.x >= ansi.StringWidth(o.rows[o.y]) {
		column-- // After a full line the cursor stays on that line.
	}
	return lines + max(column, 0)/width
}

func forward(columns int) string {
	if columns == 0 {
		return "" // To a terminal, 0 would mean 1.
	}
	return ansi.CursorForward(columns)
}
