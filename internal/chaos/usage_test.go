//go:build linux

package chaos

import (
	"context"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// judgeUsage checks that the totals of usage are those of the logs. After a power cut they may be
// higher, since a call that was counted stays so if the log loses it.
func (u *users) judgeUsage(byJob map[string]*storedRun, afterPowerCut bool) {
	var runs, tokens int
	for _, run := range byJob {
		if started := keeltest.All[events.RunStarted](run.Log)[0]; started.Refused == "" && started.Cancelled == nil {
			runs++
		}
		for _, step := range keeltest.All[events.StepEnd](run.Log) {
			tokens += step.Usage.Input + step.Usage.Output
		}
		for _, result := range keeltest.All[events.ToolResult](run.Log) {
			tokens -= result.Usage.Input + result.Usage.Output // The sub-agent's own log has that.
		}
	}
	ctx, cancel := context.WithTimeout(u.ctx, keeltest.Patience)
	defer cancel()
	var totals []keel.UsageTotal
	var err error
	answered := u.retry(ctx, func(try context.Context) error {
		totals, err = u.client.Usage(try, keel.UsageFilter{})
		return err
	})
	for _, total := range totals {
		runs, tokens = runs-total.Runs, tokens-total.Tokens
	}
	if !answered || runs > 0 || tokens > 0 || (runs < 0 || tokens < 0) && !afterPowerCut {
		u.find(miscounted, "the logs have %d runs and %d tokens more than the totals %+v (%v)", runs, tokens, totals, err)
	}
}
