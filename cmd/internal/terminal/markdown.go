package terminal

import (
	"io"
	"regexp"
	"strings"
	"sync"
	"time"

	"charm.land/glamour/v2"
	style "charm.land/glamour/v2/ansi"
	"charm.land/glamour/v2/styles"
	"github.com/charmbracelet/x/ansi"

	"github.com/keel-agents/keel/internal/text"
)

// redrawEvery bounds how often an unfinished block is rendered, however fast its text comes.
const redrawEvery = 50 * time.Millisecond

// Markdown renders text on the screen as it streams. Each block, such as a paragraph or a table,
// is redrawn while it grows, and written for good once the next begins. Nothing else but the
// log may be written to the console between a Write and the next [Markdown.Flush].
type Markdown struct {
	console *Console

	mu sync.Mutex
	// pending is the text that has not been written for good, and continues says that some before it has.
	pending   string
	continues bool
	redraw    *time.Timer
}

// Markdown returns a writer that renders to Out. It returns Out itself unless that may be coloured.
func (c *Console) Markdown() io.Writer {
	if !c.outColour {
		return c.Out
	}
	return &Markdown{console: c}
}

// Write takes any piece of the text.
func (m *Markdown) Write(p []byte) (int, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.pending += string(p)
	if m.redraw == nil {
		m.redraw = time.AfterFunc(redrawEvery, m.draw)
	}
	return len(p), nil
}

// Flush writes all the text for good. The next Write begins another document.
func (m *Markdown) Flush() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.commit(len(m.pending))
	m.continues = false
}

func (m *Markdown) draw() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.redraw = nil
	m.commit(lastBlockStart(m.pending))
	rows := m.render(m.pending)
	if len(rows) == 0 {
		return
	}
	c := m.console
	_, height := c.size()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.show(overlayOf("", rows[max(len(rows)-max(height-2, 1), 0):])) // Rows that scroll off could not be redrawn.
}

// commit writes the first n bytes of what is pending for good.
func (m *Markdown) commit(n int) {
	if rows := m.render(m.pending[:n]); len(rows) > 0 {
		_, _ = m.console.write([]byte(strings.Join(rows, "\n") + "\n"))
		m.continues = true
	}
	m.pending = m.pending[n:]
}

func (m *Markdown) render(source string) []string {
	if strings.TrimSpace(source) == "" {
		return nil
	}
	rows := renderMarkdown(source, max(m.console.Width()-1, 1))
	if m.continues {
		rows = append([]string{""}, rows...)
	}
	return rows
}

// lastBlockStart returns where the last block begins that no later text can join to the one before:
// at a line that is not indented, after a blank line outside any code block.
func lastBlockStart(source string) (start int) {
	var code fence
	offset, afterBlank := 0, false
	for line := range strings.Lines(source) {
		blank := strings.TrimSpace(line) == ""
		if afterBlank && !blank && line[0] != ' ' && line[0] != '\t' {
			start = offset
		}
		code.read(line)
		offset, afterBlank = offset+len(line), blank && code == ""
	}
	return start
}

// fence is the backticks or tildes that opened the code block being read, or "" outside one.
type fence string

var fenceLine = regexp.MustCompile("^\\s*(```+|~~~+)([^`]*)$")

func (f *fence) read(line string) {
	switch match := fenceLine.FindStringSubmatch(line); {
	case match == nil:
	case *f == "":
		*f = fence(match[1])
	case strings.HasPrefix(match[1], string(*f)) && strings.TrimSpace(match[2]) == "":
		*f = ""
	}
}

// The renderer decodes entities, so that &#27; would become an escape, and it drops what looks like
// HTML, such as the <T> of List<T>. So it gets characters for private use in place of & and <.
const ampersand, lessThan = "\U000F0026", "\U000F003C"

var (
	hideEntities = strings.NewReplacer("& ", "& ", "&", ampersand)
	reveal       = strings.NewReplacer(ampersand, "&", lessThan, "<")
	// hyperlink is an escape sequence that would carry the model's URL, which is shown as text anyway.
	hyperlink = regexp.MustCompile(`\x1b]8;[^\a\x1b]*(\a|\x1b\\)`)
)

// renderMarkdown returns the rows of a document, in which the only escape sequences are the renderer's styles.
func renderMarkdown(source string, width int) []string {
	source = text.Printable(source)
	var hidden strings.Builder
	var code fence
	for line := range strings.Lines(hideEntities.Replace(source)) {
		code.read(line)
		if code == "" {
			line = strings.ReplaceAll(line, "<", lessThan)
		}
		hidden.WriteString(line)
	}
	rendered, err := runGlamour(hidden.String(), width)
	if err != nil {
		rendered = source
	}
	rendered = strings.ReplaceAll(reveal.Replace(hyperlink.ReplaceAllString(rendered, "")), "\t", "    ")

	var rows []string
	for row := range strings.SplitSeq(rendered, "\n") {
		row = trimPadding(row)
		if row != "" || len(rows) > 0 {
			rows = append(rows, strings.Split(ansi.Hardwrap(row, width, true), "\n")...)
		}
	}
	for len(rows) > 0 && rows[len(rows)-1] == "" {
		rows = rows[:len(rows)-1]
	}
	return rows
}

func runGlamour(source string, width int) (string, error) {
	renderer, err := glamour.NewTermRenderer(
		glamour.WithStyles(markdownStyle()), glamour.WithWordWrap(width), glamour.WithPreservedNewLines(), glamour.WithChromaFormatter("terminal16"))
	if err != nil {
		return "", err
	}
	return renderer.Render(source)
}

// markdownStyle uses only the terminal's own colours, so that it suits a light background and a dark one.
func markdownStyle() style.StyleConfig {
	colour := func(c string) style.StylePrimitive { return style.StylePrimitive{Color: &c} }
	s := styles.DarkStyleConfig
	s.Document, s.H1, s.H6 = style.StyleBlock{}, style.StyleBlock{}, style.StyleBlock{}
	s.H2.Prefix, s.H3.Prefix, s.H4.Prefix, s.H5.Prefix = "", "", "", ""
	s.Heading.Color, s.HorizontalRule.Color = new("5"), nil
	s.Link.Color, s.LinkText.Color, s.Image.Color, s.ImageText.Color = new("4"), nil, new("4"), nil
	s.Code = style.StyleBlock{StylePrimitive: colour("6")}
	s.CodeBlock = style.StyleCodeBlock{StyleBlock: style.StyleBlock{Margin: new(uint(2))}, Chroma: &style.Chroma{
		Keyword: colour("#7f007f"), LiteralString: colour("#007f00"), LiteralNumber: colour("#007f7f"), Comment: colour("#555555"),
		GenericInserted: colour("#007f00"), GenericDeleted: colour("#7f0000"),
	}}
	return s
}

// padding is the spaces, and the styles among them, with which a renderer fills a row.
var padding = regexp.MustCompile(`(?: |\x1b\[[\d;]*m)+$`)

// trimPadding removes that, since a window that is made narrower would wrap it.
func trimPadding(row string) string {
	row = padding.ReplaceAllString(row, "")
	if strings.Contains(row, "\x1b") {
		row += ansi.ResetStyle
	}
	return row
}
