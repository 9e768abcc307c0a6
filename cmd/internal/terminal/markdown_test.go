package terminal

import (
	"regexp"
	"strings"
	"testing"

	"github.com/charmbracelet/x/ansi"
	"github.com/stretchr/testify/assert"
)

func TestMarkdownLosesNoTextAndFitsTheWindow(t *testing.T) {
	for source, shown := range map[string]string{
		"a **bold** List<T> & more":       "a bold List<T> & more",
		"3. third":                        "3. third",
		"```go\nif a < b && c {\n\tx\n}":  "if a < b && c {",
		"[docs](https://example.com?a&b)": "https://example.com?a&b",
		strings.Repeat("长", 100):          strings.Repeat("长", 20),
	} {
		rows := renderMarkdown(source, 40)
		assert.Contains(t, ansi.Strip(strings.Join(rows, "\n")), shown)
		for _, row := range rows {
			assert.LessOrEqual(t, ansi.StringWidth(row), 40)
		}
	}
}

func TestMarkdownPassesOnNoEscapeOfItsSource(t *testing.T) {
	styles := regexp.MustCompile(`\x1b\[[\d;]*m`)
	for _, escape := range []string{"\x1b", "&#27;", "&#x1b;", "&amp;#27;", `&\#27;`, "&<b>#27;", "&#7;", "&#x202e;"} {
		for _, form := range []string{"X", "`X`", "```\nX\n```", "<div>\n```\nX", "[X](http://a/X)", "![X](X)", "| X |\n|-|\n| X |", "# X"} {
			rendered := strings.Join(renderMarkdown(strings.ReplaceAll(form, "X", escape+"[8m"), 80), "\n")
			assert.NotContains(t, rendered, "\x1b[8m", "%q in %q", escape, form)
			assert.NotRegexp(t, "[\x1b\a\u202e]", styles.ReplaceAllString(rendered, ""), "%q in %q", escape, form)
		}
	}
}

func TestABlockEndsOnlyWhereNoLaterTextCanChangeIt(t *testing.T) {
	for _, parts := range [][2]string{
		{"", "one\ntwo\n\n"},
		{"one\n\ntwo\n\n", "t"},
		{"", "- item\n\n  more of it"},
		{"one\n\n", "````\n```\n\ncode"},
		{"```\n\ncode\n```\n\n", "after"},
	} {
		assert.Equal(t, len(parts[0]), lastBlockStart(parts[0]+parts[1]), "%q", parts)
	}
}
