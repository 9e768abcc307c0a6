package report

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/keel-agents/keel/backtest"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/internal/text"
)

// How much of a text the terminal shows. The page has the rest.
const (
	columnWidth = 48
	cellLines   = 8
	detailLines = 12
	lineWidth   = 300
)

// Terminal prints a backtest for people.
type Terminal struct {
	Out     io.Writer
	Palette cli.Palette
}

// Result prints a run that differs or fails a check, with its old and new course side by side.
func (t Terminal) Result(r backtest.Result) {
	if !isWorthShowing(r) {
		return
	}
	var out strings.Builder
	fmt.Fprintf(&out, "%s %s  %s\n", t.Palette.Bold(fmt.Sprintf("%-8s", r.Outcome)), text.Line(r.Name(), lineWidth), t.Palette.Dim(text.Line(r.Input, 60)))
	if rows := resultRows(r); rows != nil {
		table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
		fmt.Fprintln(table, "\t\tOLD\t│ NEW")
		for _, row := range rows {
			left, right := wrap(row.Old), wrap(row.New)
			for i := range max(len(left), len(right)) {
				fmt.Fprintf(table, "\t%s\t%s\t│ %s\n", lineAt([]string{row.What}, i), lineAt(left, i), lineAt(right, i))
			}
		}
		_ = table.Flush() // A builder takes everything.
	}
	for _, remark := range remarks(r) {
		fmt.Fprintln(&out, " ", text.Line(remark, lineWidth))
	}
	fmt.Fprintln(t.Out, out.String())
}

// wrap breaks a text into the lines of a column.
func wrap(s string) []string {
	var lines []string
	for line := range strings.Lines(s) {
		for rest := []rune(text.Line(line, cellLines*columnWidth+1)); len(rest) > 0; {
			if len(lines) == cellLines {
				return append(lines, "…")
			}
			end := min(len(rest), columnWidth)
			lines, rest = append(lines, string(rest[:end])), rest[end:]
		}
	}
	return lines
}

func lineAt(lines []string, i int) string {
	if i < len(lines) {
		return lines[i]
	}
	return ""
}

// Summary prints the outcomes, the causes with an example of each, and the totals.
func (t Terminal) Summary(r backtest.Report) {
	s := r.Summary
	fmt.Fprintln(t.Out, t.Palette.Bold(headline(s)))
	for _, c := range s.Causes {
		fmt.Fprintf(t.Out, "\n%s  %s\n", text.Line(causeLine(c, s.Runs), lineWidth), t.Palette.Dim("(such as "+text.Line(c.Examples[0], lineWidth)+")"))
		t.detail(c.Detail)
	}
	fmt.Fprintln(t.Out)
	if rows := totalRows(s); rows != nil {
		table := tabwriter.NewWriter(t.Out, 0, 0, 2, ' ', 0)
		fmt.Fprintln(table, "\tOLD\tNEW")
		for _, row := range rows {
			fmt.Fprintf(table, "%s\t%s\t%s\n", text.Line(row.What, 70), row.Old, row.New)
		}
		fmt.Fprintln(table)
		_ = table.Flush() // As with any other line, a closed output is no error of the backtest's.
	}
	for _, line := range findings(r) {
		fmt.Fprintln(t.Out, text.Line(line, 2*lineWidth))
	}
}

// detail prints an error, or the lines that a diff changes.
func (t Terminal) detail(detail string) {
	isDiff, shown := strings.HasPrefix(detail, "@@"), 0
	for line := range strings.Lines(detail) {
		if isDiff && line[0] != '+' && line[0] != '-' {
			continue
		}
		if shown == detailLines {
			fmt.Fprintln(t.Out, "    …")
			return
		}
		shown++
		safe := text.Line(line, lineWidth)
		switch {
		case isDiff && line[0] == '+':
			safe = t.Palette.Green(safe)
		case isDiff:
			safe = t.Palette.Red(safe)
		}
		fmt.Fprintln(t.Out, "   ", safe)
	}
}
