package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// row is one measurement of the report. Its group's name, if it has one, chooses it too.
type row struct {
	name, group string
	// compares says that it measures the systems of -systems, and not Keel alone.
	compares bool
	measure  func(*bench, context.Context) error
}

var rows = []row{
	{"flushed", "compare", true, (*bench).flushed},
	{"unflushed", "compare", true, (*bench).unflushed},
	{"slow", "compare", true, (*bench).slowDisk},
	{"large", "compare", true, (*bench).large},
	{"sessions", "compare", true, (*bench).sessions},
	{"sustained", "", true, (*bench).sustained},
	{"fill", "", false, (*bench).fillOnly},
	{"stream", "scale", false, (*bench).streaming},
	{"stored", "scale", false, (*bench).storedRuns},
	{"waiting", "scale", false, (*bench).waitingRuns},
	{"steps", "scale", false, (*bench).longRuns},
}

type options struct {
	rows, names                 []string
	samples, atOnce             int
	warm, lone, load, delay     time.Duration
	streams, turns, steps       int
	stored, waiting             int
	streamFor, sustain, fillFor time.Duration
	postgresPool, sqlitePool    int
	count                       bool
	before, store               string
	cache, dir, profiles        string
}

func parseOptions(args []string, log io.Writer) (o options, err error) {
	var rowNames, systemNames []string
	for _, r := range rows {
		rowNames = append(rowNames, r.name)
	}
	for _, s := range o.allSystems() {
		systemNames = append(systemNames, s.name)
	}
	cache, _ := os.UserCacheDir()

	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(log)
	chosenRows := flags.String("rows", "compare", "a list of "+strings.Join(rowNames, ", ")+"; compare is the first five, and scale the last four")
	chosenSystems := flags.String("systems", "keel,dbos-postgres,dbos-sqlite,restate,langgraph,floor", "what to compare; there is also keel-request")
	flags.StringVar(&o.before, "before", "", "a build of ./workers/keel from another commit, to compare as one more system")
	flags.IntVar(&o.samples, "samples", 3, "samples of each figure")
	flags.IntVar(&o.atOnce, "at-once", 64, "runs at once under load")
	flags.DurationVar(&o.warm, "warm", time.Second, "a sample's warm-up")
	flags.DurationVar(&o.lone, "lone", 500*time.Millisecond, "a sample's time with one run at once")
	flags.DurationVar(&o.load, "load", 2*time.Second, "a sample's time under load")
	flags.DurationVar(&o.delay, "delay", 2*time.Millisecond, "slow: what is added to each flush")
	flags.BoolVar(&o.count, "count", true, "count flushes, in one more sample")
	flags.IntVar(&o.postgresPool, "postgres-pool", 20, "DBOS's connections to PostgreSQL")
	flags.IntVar(&o.sqlitePool, "sqlite-pool", 8, "DBOS's connections to SQLite")
	flags.IntVar(&o.turns, "turns", 10, "sessions: the turns of each session")
	flags.IntVar(&o.streams, "streams", 1000, "stream: runs that stream at once")
	flags.DurationVar(&o.streamFor, "stream-for", 5*time.Second, "stream: how long each streams")
	flags.DurationVar(&o.sustain, "sustain", 5*time.Minute, "sustained: how long each system is under load")
	flags.IntVar(&o.stored, "stored", targetStored, "fill, stored: ended runs to fill the store up to")
	flags.StringVar(&o.store, "store", "", "fill, stored: a folder that keeps the store, so that it is filled only once")
	flags.DurationVar(&o.fillFor, "fill-for", 2*time.Hour, "fill, stored: the longest to fill the store for; 0 measures -store as it is")
	flags.IntVar(&o.waiting, "waiting", targetWaiting, "waiting: runs that wait for approval")
	flags.IntVar(&o.steps, "steps", 100, "steps: the long run's steps; the short one has a tenth")
	flags.StringVar(&o.cache, "cache", filepath.Join(cache, "keel-bench"), "where the peers are installed")
	flags.StringVar(&o.dir, "dir", "/var/tmp", "a folder on the disk to measure")
	flags.StringVar(&o.profiles, "profiles", "", "a folder for CPU and heap profiles of Keel, which slow it a little")
	if err := flags.Parse(args); err != nil {
		return o, err
	}
	if flags.NArg() > 0 || min(o.samples, o.postgresPool, o.sqlitePool, o.atOnce, o.turns, o.streams, o.stored, o.waiting, o.steps/10) < 1 {
		return o, errors.New("it takes only flags; every number must be at least 1, and -steps at least 10")
	}

	for name := range strings.SplitSeq(*chosenRows, ",") {
		before := len(o.rows)
		for _, r := range rows {
			if name == r.name || name == r.group && name != "" {
				o.rows = append(o.rows, r.name)
			}
		}
		if len(o.rows) == before {
			return o, fmt.Errorf("there is no row %q, only compare, scale, %s", name, strings.Join(rowNames, ", "))
		}
	}
	o.names = strings.Split(*chosenSystems, ",")
	if o.before != "" {
		o.names = append(o.names, before)
	}
	for _, name := range o.names {
		if !slices.Contains(systemNames, name) {
			return o, fmt.Errorf("there is no system %q, only %s", name, strings.Join(systemNames, ", "))
		}
	}
	// Workers run in folders of their own.
	for _, path := range []*string{&o.before, &o.store, &o.cache, &o.dir, &o.profiles} {
		if *path != "" && err == nil {
			*path, err = filepath.Abs(*path)
		}
	}
	if o.profiles != "" && err == nil {
		err = os.MkdirAll(o.profiles, 0o755)
	}
	return o, err
}
