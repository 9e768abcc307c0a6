package main

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
)

// series is the samples of one figure.
type series []float64

func (s *series) add(x float64) { *s = append(*s, x) }

// median is NaN if there are no samples.
func (s series) median() float64 {
	if len(s) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(s))
	return (sorted[(len(s)-1)/2] + sorted[len(s)/2]) / 2
}

func (s series) String() string {
	if len(s) < 2 {
		return figure(s.median())
	}
	return fmt.Sprintf("%s (%s–%s)", figure(s.median()), figure(slices.Min(s)), figure(slices.Max(s)))
}

// over is the ratio of the medians.
func (s series) over(other series) float64 { return s.median() / other.median() }

// figure keeps about three digits.
func figure(x float64) string {
	switch size := math.Abs(x); {
	case math.IsNaN(x) || math.IsInf(x, 0):
		return "–"
	case size >= 100 || x == math.Trunc(x):
		return strconv.FormatFloat(x, 'f', 0, 64)
	case size >= 10:
		return strconv.FormatFloat(x, 'f', 1, 64)
	default:
		return strconv.FormatFloat(x, 'f', 2, 64)
	}
}

func ms(d time.Duration) float64 { return d.Seconds() * 1000 }

func megabytes(bytes int) float64 { return float64(bytes) / 1e6 }

func (b *bench) printf(format string, args ...any) { fmt.Fprintf(b.out, format, args...) }

func (b *bench) table(title string, header []string, lines [][]string) {
	b.printf("\n### %s\n\n| %s |\n|%s\n", title, strings.Join(header, " | "), strings.Repeat("---|", len(header)))
	for _, line := range lines {
		b.printf("| %s |\n", strings.Join(line, " | "))
	}
}

// bound is how a figure must stand to its target.
type bound string

const (
	atLeast bound = "at least"
	atMost  bound = "at most"
	under   bound = "under"
)

// target notes a verdict for the last table, unless the figure was not measured.
func (b *bench) target(measure string, got float64, must bound, limit float64, unit string) {
	if math.IsNaN(got) {
		return
	}
	verdict := "**missed**"
	if must == atLeast && got >= limit || must == atMost && got <= limit || must == under && got < limit {
		verdict = "met"
	}
	b.targets = append(b.targets, []string{measure, fmt.Sprintf("%s %g%s", must, limit, unit), figure(got) + unit, verdict})
}

// reported notes a ratio that has no target for the last table, unless it was not measured.
func (b *bench) reported(measure string, ratio float64) {
	if !math.IsNaN(ratio) {
		b.targets = append(b.targets, []string{measure, "none", figure(ratio) + "×", "reported"})
	}
}
