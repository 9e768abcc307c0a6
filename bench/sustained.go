package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/keel-agents/keel/bench/internal/work"
)

// periods is how many parts the sustained load is reported in: minutes, by default.
const periods = 5

// endurance is one system under the sustained load.
type endurance struct {
	periods [periods]measured
	disk    int
	// backlogs, one at the end of each period, and catchUp are measured only for Keel.
	backlogs [periods]work.Backlog
	catchUp  time.Duration
}

// total adds up the periods.
func (e *endurance) total() (m measured) {
	for _, period := range e.periods {
		m.Count, m.Elapsed, m.cpu = m.Count+period.Count, m.Elapsed+period.Elapsed, m.cpu+period.cpu
	}
	return m
}

// inEachPeriod lists a figure for each period.
func (e *endurance) inEachPeriod(get func(period int) float64) string {
	var figures []string
	for period := range e.periods {
		figures = append(figures, figure(get(period)))
	}
	return strings.Join(figures, ", ")
}

// sustained keeps each system under the flushed load for long enough to show its upkeep. It takes one sample.
func (b *bench) sustained(ctx context.Context) (err error) {
	var keel *endurance
	var lines [][]string
	for _, s := range b.systems { // Keel is the first, if it is there.
		e, failed := b.endure(ctx, s)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if failed != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", s.name, failed))
			continue
		}
		if s == b.keel {
			keel = e
		}
		total, got := e.total(), b.cell("sustained", s.name)
		got.rate.add(total.rate())
		lines = append(lines, []string{
			s.title, got.rate.String(), figure(b.cell("sustained", b.keel.name).rate.over(got.rate)), figure(total.each(ms(total.cpu))),
			e.inEachPeriod(func(i int) float64 { return e.periods[i].rate() }),
			e.inEachPeriod(func(i int) float64 { return megabytes(e.periods[i].memory) }), figure(megabytes(e.disk)),
		})
	}
	title, each := fmt.Sprintf("Flushed for %v", b.sustain), fmt.Sprintf(" in each %v", b.sustain/periods)
	b.table(title, []string{
		"System", fmt.Sprintf("Runs/s at %d", b.atOnce), "Keel's ratio", "CPU ms a run", "Runs/s" + each, "Memory MB" + each, "Disk MB",
	}, lines)
	if keel != nil {
		b.judgeEndurance(title, keel)
	}
	return err
}

func (b *bench) endure(ctx context.Context, s *system) (*endurance, error) {
	ctx, cancel := context.WithTimeout(ctx, b.warm+2*b.sustain+patience)
	defer cancel()
	e := &endurance{}
	return e, b.inFolder(func(dir string) error {
		p := startProcess(ctx, s, work.Setup{Dir: dir, Flush: true, Shape: work.Reference}, disk{})
		settle(dir)
		p.do(work.Order{Task: work.Load, AtOnce: b.atOnce, For: b.warm})
		for i := range periods {
			m := p.do(b.profiled(s, "sustained", work.Order{Task: work.Load, AtOnce: b.atOnce, For: b.sustain / periods}))
			e.periods[i] = m
			if s == b.keel {
				e.backlogs[i] = p.backlog()
			}
			b.progress("sustained: %s, %d of %d: %.0f runs a second, %.0f MB", s.name, i+1, periods, m.rate(), megabytes(m.memory))
		}
		if s == b.keel {
			e.catchUp = b.catchUp(p)
		}
		e.disk = sizeOf(dir)
		return p.stop()
	})
}

// judgeEndurance compares the last period's memory with the second's, since the first includes the growth from an empty store.
func (b *bench) judgeEndurance(title string, e *endurance) {
	b.printf("\nKeel's backlog at the end of each period, in messages: %s to seal, and %s to index. It caught up %s s after the load.\n",
		e.inEachPeriod(func(i int) float64 { return float64(e.backlogs[i].Sealing) }),
		e.inEachPeriod(func(i int) float64 { return float64(e.backlogs[i].Indexing) }), figure(e.catchUp.Seconds()))
	b.target(title+": memory in the last fifth against the second", float64(e.periods[periods-1].memory)/float64(e.periods[1].memory), atMost, 1.1, "×")
	b.target(title+": time for sealing and indexing to catch up, against the load's", 100*e.catchUp.Seconds()/e.total().Elapsed.Seconds(), atMost, 2, "%")
}
