package report

import (
	"cmp"
	"encoding/xml"
	"fmt"
	"io"
	"strings"

	"github.com/keel-agents/keel/backtest"
	"github.com/keel-agents/keel/internal/text"
)

func junitFormat() format {
	return format{head: junitHead, result: junitResult, foot: "</testsuite>\n</testsuites>\n"}
}

type testCase struct {
	XMLName xml.Name `xml:"testcase"`
	Class   string   `xml:"classname,attr"`
	Name    string   `xml:"name,attr"`
	Seconds string   `xml:"time,attr"`
	Failure *fault   `xml:"failure"`
	Error   *fault   `xml:"error"`
}

type fault struct {
	Message string `xml:"message,attr"`
	Type    string `xml:"type,attr"`
	Text    string `xml:",chardata"`
}

// junitHead adds a case of its own for a backtest that stopped early, which would otherwise look green.
func junitHead(w io.Writer, r backtest.Report) error {
	stopped := min(len(r.Stopped), 1)
	counts := fmt.Sprintf(`name="kctl backtest" tests="%d" failures="%d" errors="%d" time="%.3f"`,
		r.Summary.Runs+stopped, r.Summary.Failing, stopped, r.Finished.Sub(r.Started).Seconds())
	if _, err := fmt.Fprintf(w, "%s<testsuites %s>\n<testsuite %[2]s>\n", xml.Header, counts); err != nil || stopped == 0 {
		return err
	}
	return writeCase(w, testCase{Class: "backtest", Name: "every run is tested", Seconds: "0", Error: &fault{Message: r.Stopped, Type: "stopped"}})
}

func junitResult(w io.Writer, r backtest.Result) error {
	c := testCase{Class: text.Line(cmp.Or(r.Agent, "backtest"), lineWidth), Name: text.Line(r.Name(), lineWidth), Seconds: "0"}
	if r.After != nil {
		c.Seconds = fmt.Sprintf("%.3f", r.After.Seconds)
	}
	if r.Passes() {
		return writeCase(w, c)
	}
	lines := append([]string{"prompt: " + r.Input}, remarks(r)...)
	for _, row := range resultRows(r) {
		lines = append(lines, row.What+", old: "+row.Old, row.What+", new: "+row.New)
	}
	for _, change := range r.Changes {
		lines = append(lines, change.What+":\n"+change.Diff)
	}
	message := strings.Join(append(remarks(r), r.Causes...), "; ")
	c.Failure = &fault{Message: text.Line(message, lineWidth), Type: string(r.Outcome), Text: text.Printable(strings.Join(lines, "\n"))}
	return writeCase(w, c)
}

func writeCase(w io.Writer, c testCase) error {
	encoded, err := xml.Marshal(c)
	if err == nil {
		_, err = fmt.Fprintf(w, "%s\n", encoded)
	}
	return err
}
