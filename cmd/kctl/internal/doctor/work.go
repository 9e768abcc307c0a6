package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

func (v *visit) checkTriggers(ctx context.Context) error {
	triggers, err := v.client.Triggers(ctx)
	if err != nil {
		return err
	}
	for _, t := range triggers {
		switch {
		case t.Problem != "":
			v.say(Fail, t.ID+" is not running: "+t.Problem, "mend its skill or its stream; it is tried again each second")
		case t.Paused:
			v.say(Warn, fmt.Sprintf("%s is paused; events in line: %d", t.ID, t.Lag), "kctl triggers resume "+t.ID)
		}
	}
	v.otherwise(fmt.Sprintf("%d set, and none has a problem", len(triggers)))
	return nil
}

// checkRuns finds the runs that are not waiting for anything, and have stopped all the same.
func (v *visit) checkRuns(ctx context.Context) error {
	runs, err := v.bus.Runs.Unended(ctx)
	if err != nil {
		return err
	}
	stuck := 0
	for _, id := range runs {
		last, err := v.bus.Runs.LastEvent(ctx, id)
		var run keel.Run
		if err == nil && time.Since(last.Event.Time) > v.StuckAfter {
			run, err = v.client.Run(ctx, id)
		}
		if err != nil && !errors.Is(err, bus.ErrNotFound) && !errors.Is(err, keel.ErrUnknownRun) {
			return err
		}
		if run.Status != events.StatusRunning {
			continue
		}
		if stuck++; stuck <= mostListed {
			v.say(Fail, fmt.Sprintf("%s has had no event for %s, since %s", id, time.Since(last.Event.Time).Round(time.Second), strings.TrimSpace(string(last.Event.Type())+" "+last.Event.Tool())),
				"see that a runtime has its agent and tool (kctl agents --live, kctl tools), or kctl cancel "+id)
		}
	}
	if stuck > mostListed {
		v.say(Fail, fmt.Sprintf("and %d more", stuck-mostListed), "kctl runs --status running lists them")
	}
	v.otherwise(fmt.Sprintf("%d under way or waiting, and none is stuck", len(runs)))
	return nil
}

func (v *visit) checkAsides(ctx context.Context) error {
	asides, err := v.bus.Store.Asides(ctx)
	if err != nil && !errors.Is(err, bus.ErrNoStreams) {
		return err
	}
	const fix = "find who wrote it, or check the disk; kctl retry takes up a run that it ended, and kctl doctor --clear forgets these"
	slices.Reverse(asides)
	for _, a := range asides[:min(len(asides), mostListed)] {
		where := strings.TrimSpace(a.Stream + " " + a.Subject)
		if a.Seq > 0 {
			where += fmt.Sprintf(" (message %d)", a.Seq)
		}
		v.say(Fail, where+": "+a.Reason, fix)
	}
	if len(asides) > mostListed {
		v.say(Fail, fmt.Sprintf("and %d more", len(asides)-mostListed), "the stream KEEL_ASIDE has them all")
	}
	v.otherwise("nothing was found damaged or lost")
	return nil
}
