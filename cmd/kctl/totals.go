package main

import (
	"context"
	"fmt"
	"os"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/cmd/internal/cli"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// totals is what some runs cost together. They are added newest first.
type totals struct {
	Runs  int          `json:"runs"`
	Usage events.Usage `json:"usage"`
	// byParent is what ended sub-agents spent. It counts only if their parent, which includes it, does not come.
	byParent map[string]events.Usage
}

func (t *totals) add(run keel.Run) {
	if t.Runs++; t.byParent == nil {
		t.byParent = map[string]events.Usage{}
	}
	delete(t.byParent, run.ID)
	if run.ParentRun != "" && !run.Ended.IsZero() {
		t.byParent[run.ParentRun] = t.byParent[run.ParentRun].Plus(run.Usage)
	} else {
		t.Usage = t.Usage.Plus(run.Usage)
	}
}

func (t *totals) settled() totals {
	all := totals{Runs: t.Runs, Usage: t.Usage}
	for _, usage := range t.byParent {
		all.Usage = all.Usage.Plus(usage)
	}
	return all
}

func (t *totals) String() string {
	usage := t.settled().Usage
	line := fmt.Sprintf("%s, %d tokens in, %d out", text.Count(t.Runs, "run"), usage.Input, usage.Output)
	if dollars := cli.Dollars(usage.Dollars); dollars != "" {
		line += ", " + dollars
	}
	return line + cli.EstimateMark(usage)
}

func (a *app) totalRuns(ctx context.Context, client *keel.Client, filter keel.Filter) error {
	var sum totals
	for run, err := range client.Runs(ctx, filter) {
		if err != nil {
			return err
		}
		sum.add(run)
	}
	if a.json {
		cli.PrintJSON(os.Stdout, sum.settled())
	} else {
		fmt.Println(sum.String())
	}
	return nil
}
