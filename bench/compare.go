package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/keel-agents/keel/bench/internal/work"
)

// patience is what a sample of the comparison may take beyond its planned time.
const patience = 3 * time.Minute

// comparison is the conditions that a row puts every system under.
type comparison struct {
	name, title string
	setup       work.Setup
	disk        disk
	// keelOnly leaves out all but the builds of Keel with their Go client.
	keelOnly bool
}

// cell is one system's samples in one row.
type cell struct {
	rate, cpu, p50, p99, memory, flushes, loneFlushes, held series
}

func (b *bench) flushed(ctx context.Context) error {
	return b.compare(ctx, comparison{name: "flushed", title: "Flushed", setup: work.Setup{Flush: true, Shape: work.Reference}})
}

func (b *bench) unflushed(ctx context.Context) error {
	return b.compare(ctx, comparison{name: "unflushed", title: "Flushing off, and Keel with `--sync 1s`", setup: work.Setup{Shape: work.Reference}})
}

func (b *bench) slowDisk(ctx context.Context) error {
	return b.compare(ctx, comparison{
		name: "slow", title: fmt.Sprintf("Flushed, with %v added to each flush", b.delay),
		setup: work.Setup{Flush: true, Shape: work.Reference}, disk: disk{counted: true, delay: b.delay},
	})
}

func (b *bench) large(ctx context.Context) error {
	shape := work.Shape{Input: letters(8000), Calls: 3, Padding: letters(4000)}
	return b.compare(ctx, comparison{name: "large", title: "Flushed, with 20 kB of prompt and results", setup: work.Setup{Flush: true, Shape: shape}})
}

func (b *bench) sessions(ctx context.Context) error {
	return b.compare(ctx, comparison{
		name: "sessions", title: fmt.Sprintf("Flushed, as turns of named sessions of %d, with the tool behind NATS", b.turns),
		setup: work.Setup{Flush: true, Shape: work.Reference, Turns: b.turns}, keelOnly: true,
	})
}

// letters is the same at every call, and unlike a repeated word does not compress to nothing.
func letters(n int) string {
	const alphabet = "abcdefghijklmnopqrstuvwxyz     "
	random, text := rand.New(rand.NewPCG(uint64(n), 0)), make([]byte, n)
	for i := range text {
		text[i] = alphabet[random.IntN(len(alphabet))]
	}
	return string(text)
}

func (b *bench) cell(row, system string) *cell {
	key := [2]string{row, system}
	b.compared[key] = cmp.Or(b.compared[key], &cell{})
	return b.compared[key]
}

// compare takes the systems in turns, with another going first each time, so that drift favours none.
func (b *bench) compare(ctx context.Context, c comparison) (err error) {
	systems := slices.DeleteFunc(slices.Clone(b.systems), func(s *system) bool { return c.keelOnly && s != b.keel && s.name != before })
	for turn := range b.samples {
		for i := range systems {
			s := systems[(i+turn)%len(systems)]
			b.progress("%s: %s, sample %d", c.name, s.name, turn+1)
			failed := b.sample(ctx, c, s)
			if failed == nil && turn == 0 && b.count && !c.disk.counted {
				failed = b.countFlushes(ctx, c, s)
			}
			if ctx.Err() != nil {
				return ctx.Err()
			} else if failed != nil {
				err = errors.Join(err, fmt.Errorf("%s: %w", s.name, failed))
			}
		}
	}
	header := []string{
		"System", fmt.Sprintf("Runs/s at %d", b.atOnce), "Keel's ratio", "CPU ms a run", "Alone, p50 ms", "Alone, p99 ms",
		"Flushes a run", "Flushes alone", "Memory MB",
	}
	if c.disk.counted {
		header = append(header, "Ms really added")
	}
	var lines [][]string
	for _, s := range systems {
		got := b.cell(c.name, s.name)
		lines = append(lines, []string{
			s.title, got.rate.String(), figure(b.cell(c.name, b.keel.name).rate.over(got.rate)), got.cpu.String(), got.p50.String(),
			figure(got.p99.median()), figure(got.flushes.median()), figure(got.loneFlushes.median()), figure(got.memory.median()), figure(got.held.median()),
		}[:len(header)])
	}
	b.table(c.title, header, lines)
	return err
}

// phases runs a new process through a warm-up, runs one at a time, and then the load.
func (b *bench) phases(ctx context.Context, c comparison, s *system, warm, lone, load time.Duration) (alone, loaded measured, err error) {
	ctx, cancel := context.WithTimeout(ctx, warm+lone+load+patience)
	defer cancel()
	err = b.inFolder(func(dir string) error {
		c.setup.Dir = dir
		p := startProcess(ctx, s, c.setup, c.disk)
		settle(dir)
		p.do(work.Order{Task: work.Load, AtOnce: b.atOnce, For: warm})
		alone = p.do(b.profiled(s, c.name+"-alone", work.Order{Task: work.Load, AtOnce: 1, For: lone}))
		loaded = p.do(b.profiled(s, c.name, work.Order{Task: work.Load, AtOnce: b.atOnce, For: load}))
		return p.stop()
	})
	return alone, loaded, err
}

func (b *bench) sample(ctx context.Context, c comparison, s *system) error {
	alone, loaded, err := b.phases(ctx, c, s, b.warm, b.lone, b.load)
	if err != nil {
		return err
	}
	got := b.cell(c.name, s.name)
	got.rate.add(loaded.rate())
	got.cpu.add(loaded.each(ms(loaded.cpu)))
	got.p50.add(ms(alone.P50))
	got.p99.add(ms(alone.P99))
	got.memory.add(megabytes(loaded.memory))
	if c.disk.counted {
		got.addFlushes(alone, loaded)
	}
	return nil
}

// countFlushes has a short sample to itself, because counting slows each flush.
func (b *bench) countFlushes(ctx context.Context, c comparison, s *system) error {
	got := b.cell(c.name, s.name)
	c.name, c.disk.counted = c.name+"-counted", true
	alone, loaded, err := b.phases(ctx, c, s, 0, b.lone, b.load/4)
	if err == nil {
		got.addFlushes(alone, loaded)
	}
	return err
}

func (c *cell) addFlushes(alone, loaded measured) {
	c.flushes.add(loaded.each(float64(loaded.flushes)))
	c.loneFlushes.add(alone.each(float64(alone.flushes)))
	c.held.add(ms(loaded.held) / float64(loaded.flushes))
}

// judgeComparison puts its targets before those of the scale rows.
func (b *bench) judgeComparison() {
	scale := b.targets
	b.targets = nil
	keel := func(row string) *cell { return b.cell(row, b.keel.name) }
	b.target("Runs/s, flushed, against Restate", keel("flushed").rate.over(b.cell("flushed", "restate").rate), atLeast, 1.15, "×")
	b.target("Flushes for a run alone", keel("flushed").loneFlushes.median(), atMost, 18, "")
	b.judgeRate("unflushed", 2.5)
	b.target(fmt.Sprintf("Runs/s with %v added to each flush, against without", b.delay), keel("slow").rate.over(keel("flushed").rate), atLeast, 0.5, "×")
	b.target("Time of one run alone, flushed, against DBOS on PostgreSQL", keel("flushed").p50.over(b.cell("flushed", "dbos-postgres").p50), atMost, 1, "×")
	b.reported(fmt.Sprintf("Runs/s, flushed for %v, against Restate", b.sustain), keel("sustained").rate.over(b.cell("sustained", "restate").rate))
	b.reported("Runs/s of named sessions with a tool behind NATS, against before", keel("sessions").rate.over(b.cell("sessions", before).rate))
	b.targets = append(b.targets, scale...)
}

func (b *bench) judgeRate(row string, ratio float64) {
	rate := func(s *system) series { return b.cell(row, s.name).rate }
	peers := slices.DeleteFunc(slices.Clone(b.systems), func(s *system) bool { return !s.peer || len(rate(s)) == 0 })
	if len(peers) == 0 {
		return
	}
	fastest := slices.MaxFunc(peers, func(a, b *system) int { return cmp.Compare(rate(a).median(), rate(b).median()) })
	measure := fmt.Sprintf("Runs/s, %s, against %s, the fastest of the peers measured (%d)", row, fastest.title, len(peers))
	b.target(measure, rate(b.keel).over(rate(fastest)), atLeast, ratio, "×")
}
