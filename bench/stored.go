package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/bench/internal/work"
)

// The lines that targets refer to.
const (
	lineRate    = "Runs/s"
	lineKilled  = "Seconds until ready, after kill -9"
	lineReplay  = "Ms to read an old run"
	lineMemory  = "Memory MB under load"
	lineFilling = "Memory MB while the store was filled"
)

// The sizes that the targets are set for.
const targetStored, targetWaiting = 1_000_000, 100_000

// A sample repeats each read this often for its median, or for readTime if that is less.
const repeats, readTime = 31, time.Second

// listing is a query of GET /v1/runs, as [work.Order] describes it, and how many runs its first page has.
type listing struct {
	query string
	finds int
}

// Every run has "hello" in its tool calls, and only one has each {word} in its prompt.
var listings = []listing{
	{"", work.Page},
	{"agent=reference", work.Page},
	{"session={session}", 1},
	{"status=error,cancelled", 0},
	{"until={time}", work.Page},
	{"tool=echo", work.Page},
	{"model=instant/model", work.Page},
	{"agent=reference&skill=none", 0},
	{"sort=cost", work.Page},
	{"sort=time", work.Page},
	{"search={word}", 1},
	{"search=hello", work.Page},
	{"search=hello+{word}", 1},
	{"search=hello&until={time}", work.Page},
	{"search=hello&status=error", 0},
}

// fillOnly prepares the store for a later run of the row stored.
func (b *bench) fillOnly(ctx context.Context) error {
	if b.store == "" {
		return errors.New("set -store to the folder that is to keep the runs")
	}
	st, err := openStore(b.store)
	if err != nil {
		return err
	}
	filled, err := b.fill(ctx, st, work.Fill, b.stored, b.fillFor)
	if err != nil {
		return err
	}
	b.table("Filling", []string{"Runs stored", "Memory MB", "Seconds to catch up"},
		[][]string{{fmt.Sprint(st.runs()), figure(megabytes(filled.memory)), figure(filled.catchUp.Seconds())}})
	return nil
}

// storedRuns measures a store of ended runs in place, in turns with a new and empty one.
func (b *bench) storedRuns(ctx context.Context) error {
	st, err := openStore(cmp.Or(b.store, filepath.Join(b.scratch, "stored")))
	if err != nil {
		return err
	}
	filled, err := b.fill(ctx, st, work.Fill, b.stored, b.fillFor)
	if err != nil {
		return err
	}
	if st.Numbered == 0 {
		return errors.New("the store is empty; give -fill-for the time to fill it")
	}
	runs, sizes := st.runs(), sizesIn(st.data())

	var s, lists sheet
	if filled.memory > 0 {
		s.add(lineFilling, 1, megabytes(filled.memory))
	}
	err = b.againstEmpty(ctx, "stored", st, &s, func(p *process, _ int) {
		s.add(lineReplay, 1, ms(b.read(p, st, work.Replay, listing{}).P50))
		for _, l := range listings {
			lists.add(l.line(), 0, ms(b.read(p, st, work.List, l).P50))
			lists.add(l.line(), 1, ms(b.read(p, st, work.ListHTTP, l).P50))
		}
	})
	if err != nil {
		return err
	}
	title := fmt.Sprintf("%d ended runs", runs)
	b.printSheet("Stored runs", &s, "None", title)
	b.printSheet("Ms for a page of "+title, &lists, "By the client", "Over HTTP")
	perRun := b.printDisk(sizes, runs)

	title += ifFewer(runs, targetStored)
	b.target(title+": memory under load", s.highest(lineMemory, lineFilling), atMost, 350, " MB")
	b.target(title+": disk for each", perRun/1000, atMost, 3, " kB")
	b.target(title+": ready after kill -9", s.highest(lineKilled), atMost, 3, " s")
	b.target(title+": runs/s against an empty store", s.ratio(lineRate), atLeast, 0.9, "×")
	b.target(title+": an old run read", s.highest(lineReplay), atMost, 15, " ms")
	b.judgeSlowest(title+": the slowest list", &lists, false)
	b.judgeSlowest(title+": the slowest search", &lists, true)
	return nil
}

// waitingRuns measures a store whose runs wait for approval, in turns with a new and empty one.
func (b *bench) waitingRuns(ctx context.Context) error {
	const lineApprovals, lineListing, lineRoutines = "Seconds to list every approval", "Memory MB while listing them", "Goroutines when the store was filled"
	var s sheet
	var st *store
	for column, size := range [2]int{0, b.waiting} {
		var err error
		st, err = openStore(filepath.Join(b.scratch, fmt.Sprint("waiting-", size)))
		if err != nil {
			return err
		}
		filled, err := b.fill(ctx, st, work.Park, size, math.MaxInt64)
		if err != nil {
			return err
		}
		s.add(lineRoutines, column, float64(filled.goroutines))
		if size > 0 {
			s.add(lineFilling, column, megabytes(filled.memory))
			s.add("MB stored", column, megabytes(sizeOf(st.data())))
		}
	}
	if st.Numbered <= b.samples {
		return fmt.Errorf("%d waiting runs are too few for each sample to approve one", st.Numbered)
	}
	// Each sample approves a few of the oldest, and all of them together at most a hundredth.
	each := max(min(repeats, st.Numbered/100/b.samples), 1)
	err := b.againstEmpty(ctx, "waiting", st, &s, func(p *process, turn int) {
		approved := turn * each
		all := p.do(b.profiled(b.keel, "approvals", work.Order{Task: work.ListApprovals, Finds: st.Numbered - approved}))
		s.add(lineApprovals, 1, all.Elapsed.Seconds())
		s.add(lineListing, 1, megabytes(all.memory))
		s.add("Ms for a page of those that wait", 1, ms(b.read(p, st, work.List, listing{"status=waiting", work.Page}).P50))
		s.add("Ms from approving an old run to its end", 1, ms(p.do(work.Order{Task: work.Approve, First: approved, Count: each}).P50))
	})
	if err != nil {
		return err
	}
	title := fmt.Sprintf("%d runs waiting for approval", st.Numbered)
	b.printSheet("Waiting runs", &s, "None", title)

	title += ifFewer(st.Numbered, targetWaiting)
	routines := s.line(lineRoutines)
	b.target(title+": memory", s.highest(lineFilling, lineListing, lineMemory), atMost, 300, " MB")
	b.target(title+": listing them all", s.highest(lineApprovals), atMost, 3, " s")
	b.target(title+": goroutines for each", (routines[1].median()-routines[0].median())/float64(st.Numbered), under, 0.01, "")
	b.target(title+": time of new runs under load", 1/s.ratio(lineRate), atMost, 1.2, "×")
	return nil
}

// ifFewer keeps a verdict on a small store from passing for one on the target's.
func ifFewer(runs, target int) string {
	if runs >= target {
		return ""
	}
	return fmt.Sprintf(" (the target is for %d)", target)
}

// againstEmpty samples an empty store for the first column, and st for the second. A sample of st begins with its reads.
func (b *bench) againstEmpty(ctx context.Context, row string, st *store, s *sheet, reads func(p *process, turn int)) error {
	return b.inTurns(row, func(turn, column int) error {
		if column == 0 {
			return b.inFolder(func(dir string) error {
				_, err := b.sampleStore(ctx, row+"-empty", dir, s, column, func(*process) {})
				return err
			})
		}
		settle(st.dir)
		added, err := b.sampleStore(ctx, row, st.data(), s, column, func(p *process) { reads(p, turn) })
		st.Others += added
		return errors.Join(err, st.save())
	})
}

// sampleStore starts a process, has it read, loads it, kills it and starts another. It returns how many runs it added.
func (b *bench) sampleStore(ctx context.Context, profile, dir string, s *sheet, column int, reads func(*process)) (added int, err error) {
	p := b.startKeel(ctx, dir, work.Reference)
	s.add("Seconds until ready", column, p.ready.Elapsed.Seconds())
	b.catchUp(p) // Until the index is ready, a list reads the store instead.
	reads(p)
	warm := p.do(work.Order{Task: work.Load, AtOnce: b.atOnce, For: b.warm})
	loaded := p.do(b.profiled(b.keel, profile, work.Order{Task: work.Load, AtOnce: b.atOnce, For: b.load}))
	s.add(lineRate, column, loaded.rate())
	s.add("CPU ms a run", column, loaded.each(ms(loaded.cpu)))
	s.add(lineMemory, column, megabytes(max(warm.memory, loaded.memory)))
	added = warm.Count + loaded.Count
	if err := p.kill(); err != nil {
		return added, err
	}

	p = b.startKeel(ctx, dir, work.Reference)
	s.add(lineKilled, column, p.ready.Elapsed.Seconds())
	// A runtime could be ready early by leaving its recovery to the first run or list.
	first := p.do(work.Order{Task: work.Load, Count: 1})
	s.add("Ms for the first run after that", column, ms(first.Elapsed))
	s.add("Ms for the first list after that", column, ms(p.do(work.Order{Task: work.List, Count: 1, Finds: work.Page}).P50))
	b.catchUp(p) // The next sample must not pay for this one's load.
	return added + first.Count, p.stop()
}

func (b *bench) read(p *process, st *store, task work.Task, l listing) measured {
	return p.do(work.Order{Task: task, Count: repeats, For: readTime, Stored: st.Numbered, Query: l.query, Finds: l.finds})
}

func (l listing) line() string {
	if l.query == "" {
		return "The newest"
	}
	return "`" + l.query + "`"
}

// judgeSlowest judges the slowest of the searches, or of the other listings, by the client or over HTTP.
func (b *bench) judgeSlowest(measure string, lists *sheet, searches bool) {
	lines := slices.DeleteFunc(slices.Clone(lists.lines), func(line string) bool { return strings.Contains(line, "search=") != searches })
	slower := func(line string) float64 { return max(lists.line(line)[0].median(), lists.line(line)[1].median()) }
	slowest := slices.MaxFunc(lines, func(a, b string) int { return cmp.Compare(slower(a), slower(b)) })
	b.target(fmt.Sprintf("%s (%s)", measure, slowest), slower(slowest), atMost, 100, " ms")
}

// printDisk lists the parts of a data folder, largest first, and returns the bytes of the whole for each run.
func (b *bench) printDisk(sizes map[string]int, runs int) float64 {
	const smallPart = 100_000
	line := func(part string, bytes int) []string {
		return []string{part, figure(megabytes(bytes)), figure(float64(bytes) / float64(runs))}
	}
	var lines [][]string
	total, rest := 0, 0
	for _, part := range slices.SortedFunc(maps.Keys(sizes), func(a, b string) int { return sizes[b] - sizes[a] }) {
		total += sizes[part]
		if sizes[part] < smallPart {
			rest += sizes[part]
			continue
		}
		lines = append(lines, line("`"+part+"`", sizes[part]))
	}
	lines = append(lines, line("The rest", rest), line("The whole folder", total))
	b.table(fmt.Sprintf("Disk for %d ended runs", runs), []string{"", "MB", "Bytes a run"}, lines)
	return float64(total) / float64(runs)
}
