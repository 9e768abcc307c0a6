package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/keel-agents/keel/bench/internal/work"
)

// The lines that targets refer to.
const (
	lineRate     = "Runs/s"
	lineReady    = "Seconds until ready"
	lineKilled   = "Seconds until ready, after kill -9"
	lineReplay   = "Ms to replay an old run"
	lineList     = "Ms to list the newest 50"
	lineGet      = "Ms to list them by `GET /v1/runs`"
	lineMemory   = "Memory MB under load"
	lineRoutines = "Goroutines when the store was filled"
	lineFilling  = "Memory MB while the store was filled"
)

// repeats is how often a sample repeats a quick read, for its median.
const repeats = 15

// withStores fills two stores with real runs, and then has each sample start a new process on a copy of one.
func (b *bench) withStores(ctx context.Context, row string, task work.Task, sizes [2]int, s *sheet, sample func(p *process, column int)) error {
	return b.inFolder("", func(parent string) error {
		stores := [2]string{filepath.Join(parent, "first"), filepath.Join(parent, "second")}
		for column, dir := range stores {
			b.progress("%s: making %d runs", row, sizes[column])
			if err := os.Mkdir(dir, 0o700); err != nil {
				return err
			}
			p := b.startKeel(ctx, dir, work.Reference)
			if sizes[column] > 0 {
				filled := p.do(b.profiled(b.keel, row+"-fill", work.Order{Task: task, AtOnce: b.atOnce, Count: sizes[column]}))
				s.add(lineFilling, column, megabytes(filled.memory))
			}
			s.add(lineRoutines, column, float64(p.do(work.Order{Task: work.Rest, For: b.warm}).Goroutines))
			if err := p.stop(); err != nil {
				return err
			}
			s.add("MB stored", column, megabytes(sizeOf(dir)))
		}
		return b.inTurns(row, func(column int) error {
			return b.inFolder(stores[column], func(dir string) error {
				p := b.startKeel(ctx, dir, work.Reference)
				s.add(lineReady, column, p.ready.Elapsed.Seconds())
				sample(p, column)
				if err := p.kill(); err != nil {
					return err
				}
				p = b.startKeel(ctx, dir, work.Reference)
				s.add(lineKilled, column, p.ready.Elapsed.Seconds())
				return p.kill()
			})
		})
	})
}

func (b *bench) addLoad(p *process, profile string, s *sheet, column int) {
	p.do(work.Order{Task: work.Load, AtOnce: b.atOnce, For: b.warm})
	m := p.do(b.profiled(b.keel, profile, work.Order{Task: work.Load, AtOnce: b.atOnce, For: b.load}))
	s.add(lineRate, column, m.rate())
	s.add("CPU ms a run", column, m.each(ms(m.cpu)))
	s.add(lineMemory, column, megabytes(m.memory))
}

// read returns the median milliseconds of a task that reads a store of so many runs.
func (b *bench) read(p *process, task work.Task, stored, count int) float64 {
	return ms(p.do(b.profiled(b.keel, fmt.Sprintf("%s-%d", task, stored), work.Order{Task: task, Count: count, Stored: stored})).P50)
}

func (b *bench) storedRuns(ctx context.Context) error {
	var s sheet
	sizes := [2]int{b.few, b.many}
	err := b.withStores(ctx, "stored", work.Fill, sizes, &s, func(p *process, column int) {
		s.add(lineReplay, column, b.read(p, work.Replay, sizes[column], repeats))
		s.add(lineList, column, b.read(p, work.List, sizes[column], repeats))
		s.add(lineGet, column, b.read(p, work.ListHTTP, sizes[column], repeats))
		b.addLoad(p, fmt.Sprintf("stored-%d", sizes[column]), &s, column)
	})
	if err != nil {
		return err
	}
	b.printSheet("Stored runs", &s, fmt.Sprintf("%d runs", b.few), fmt.Sprintf("%d runs", b.many))
	against := fmt.Sprintf("%d stored runs against %d: ", b.many, b.few)
	b.target(against+lineRate, s.ratio(lineRate), atLeast, 0.8, "×")
	for _, line := range []string{lineReplay, lineList, lineGet} {
		b.target(against+line, s.ratio(line), atMost, 2, "×")
	}
	for _, line := range []string{lineReady, lineKilled} {
		b.target(fmt.Sprintf("%d stored runs: %s", b.many, line), s.line(line)[1].median(), under, 3, " s")
	}
	return nil
}

func (b *bench) waitingRuns(ctx context.Context) error {
	var s sheet
	sizes := [2]int{0, b.many}
	err := b.withStores(ctx, "waiting", work.Park, sizes, &s, func(p *process, column int) {
		b.addLoad(p, fmt.Sprintf("waiting-%d", sizes[column]), &s, column)
		if sizes[column] > 0 {
			s.add("Ms to list the newest 50 that wait", column, b.read(p, work.ListWaiting, b.many, 1))
			s.add("Ms to list every approval", column, b.read(p, work.ListApprovals, b.many, 1))
			s.add("Ms from approving an old run to its end", column, b.read(p, work.Approve, b.many, min(repeats, b.many)))
		}
	})
	if err != nil {
		return err
	}
	title := fmt.Sprintf("%d runs waiting for approval", b.many)
	b.printSheet("Waiting runs", &s, "None", title)
	routines := s.line(lineRoutines)
	b.target(title+": goroutines for each", (routines[1].median()-routines[0].median())/float64(b.many), under, 0.01, "")
	b.target(title+": memory", max(s.line(lineFilling)[1].median(), s.line(lineMemory)[1].median()), under, 400, " MB")
	b.target(title+": time of new runs under load", 1/s.ratio(lineRate), atMost, 1.2, "×")
	return nil
}
