package report

import (
	_ "embed"
	"html/template"
	"io"
	"strings"

	"github.com/keel-agents/keel/backtest"
	"github.com/keel-agents/keel/internal/regress"
	"github.com/keel-agents/keel/internal/text"
)

//go:embed page.html
var pageSource string

func pageFormat() format {
	page := template.Must(template.New("").Funcs(template.FuncMap{
		"headline": headline, "causeLine": causeLine, "totalRows": totalRows, "findings": findings,
		"resultRows": resultRows, "remarks": remarks, "steps": regress.Steps, "diffLines": diffLines,
		"plain": text.Printable, // The template escapes markup, and this the characters that reorder text.
	}).Parse(pageSource))
	return format{
		head: func(w io.Writer, r backtest.Report) error { return page.ExecuteTemplate(w, "head", r) },
		result: func(w io.Writer, r backtest.Result) error {
			if !isWorthShowing(r) {
				return nil
			}
			return page.ExecuteTemplate(w, "result", r)
		},
		foot: "</main>\n</body>\n</html>\n",
	}
}

type diffLine struct{ Class, Text string }

func diffLines(diff string) []diffLine {
	var lines []diffLine
	for line := range strings.Lines(diff) {
		class := ""
		switch line[0] {
		case '+':
			class = "added"
		case '-':
			class = "removed"
		}
		lines = append(lines, diffLine{class, text.Printable(line)})
	}
	return lines
}
