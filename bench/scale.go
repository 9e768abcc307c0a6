package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/keel-agents/keel/bench/internal/work"
)

// sheet is a table of figures, by line and column, whose lines are in the order of their first sample.
type sheet struct {
	lines   []string
	figures map[string]*[2]series
}

func (s *sheet) line(name string) *[2]series {
	if !slices.Contains(s.lines, name) {
		if s.figures == nil {
			s.figures = map[string]*[2]series{}
		}
		s.lines, s.figures[name] = append(s.lines, name), &[2]series{}
	}
	return s.figures[name]
}

func (s *sheet) add(line string, column int, x float64) { s.line(line)[column].add(x) }

// ratio is the second column over the first.
func (s *sheet) ratio(line string) float64 { return s.line(line)[1].over(s.line(line)[0]) }

// highest is the highest median in the second column of some lines. It skips those that have no sample.
func (s *sheet) highest(lines ...string) float64 {
	var medians []float64
	for _, name := range lines {
		if figures := s.figures[name]; figures != nil {
			medians = append(medians, figures[1].median())
		}
	}
	return slices.Max(medians)
}

func (b *bench) printSheet(title string, s *sheet, first, second string) {
	var lines [][]string
	for _, name := range s.lines {
		lines = append(lines, []string{name, s.line(name)[0].String(), s.line(name)[1].String(), figure(s.ratio(name))})
	}
	b.table(title, []string{"", first, second, "Ratio"}, lines)
}

// inTurns samples two columns, each going first in every other turn.
func (b *bench) inTurns(row string, sample func(turn, column int) error) error {
	for turn := range b.samples {
		b.progress("%s: sample %d", row, turn+1)
		for i := range 2 {
			if err := sample(turn, (i+turn)%2); err != nil {
				return err
			}
		}
	}
	return nil
}

// startKeel uses --sync 1s, because waiting for the disk would hide a cost that grows.
func (b *bench) startKeel(ctx context.Context, dir string, shape work.Shape) *process {
	return startProcess(ctx, b.keel, work.Setup{Dir: dir, Shape: shape}, disk{})
}

func (b *bench) streaming(ctx context.Context) error {
	var p50, p99, cpu, memory series
	for turn := range b.samples {
		b.progress("stream: sample %d", turn+1)
		err := b.inFolder(func(dir string) error {
			p := startProcess(ctx, b.keel, work.Setup{Dir: dir, Flush: true, Shape: work.Reference}, disk{})
			m := p.do(b.profiled(b.keel, "stream", work.Order{Task: work.Stream, AtOnce: b.streams, For: b.streamFor}))
			p50.add(ms(m.P50))
			p99.add(ms(m.P99))
			cpu.add(m.each(ms(m.cpu) * 1000))
			memory.add(megabytes(m.memory))
			return p.stop()
		})
		if err != nil {
			return err
		}
	}
	title := fmt.Sprintf("%d runs streaming 50 tokens a second", b.streams)
	b.table(title, []string{"Delay, p50 ms", "Delay, p99 ms", "CPU µs a token", "Memory MB"},
		[][]string{{p50.String(), p99.String(), cpu.String(), memory.String()}})
	b.target(title+": delay at p99", p99.median(), atMost, 50, " ms")
	b.target(title+": memory", memory.median(), under, 400, " MB")
	return nil
}

func (b *bench) longRuns(ctx context.Context) error {
	const stored, cpu, alone = "Bytes stored a step", "CPU ms a step", "Ms a step, alone"
	var s sheet
	steps := [2]int{b.steps / 10, b.steps}
	err := b.inTurns("steps", func(_, column int) error {
		return b.inFolder(func(dir string) error {
			perRun := float64(steps[column])
			p := b.startKeel(ctx, dir, work.Shape{Input: work.Reference.Input, Calls: steps[column] - 1})
			p.do(work.Order{Task: work.Load, AtOnce: 1, For: b.warm})
			before := sizeOf(dir)
			m := p.do(b.profiled(b.keel, fmt.Sprintf("steps-%d", steps[column]), work.Order{Task: work.Load, AtOnce: 1, For: b.load}))
			s.add(stored, column, m.each(float64(sizeOf(dir)-before))/perRun)
			s.add(cpu, column, m.each(ms(m.cpu))/perRun)
			s.add(alone, column, ms(m.P50)/perRun)
			return p.stop()
		})
	})
	if err != nil {
		return err
	}
	b.printSheet("Long runs", &s, fmt.Sprintf("%d steps", steps[0]), fmt.Sprintf("%d steps", steps[1]))
	for _, line := range s.lines {
		b.target(fmt.Sprintf("%d steps against %d: %s", steps[1], steps[0], line), s.ratio(line), atMost, 1.5, "×")
	}
	return nil
}
