package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/keel-agents/keel/bench/internal/work"
)

type bench struct {
	options
	out, log io.Writer
	began    time.Time
	scratch  string
	systems  []*system
	keel     *system
	// compared holds the comparison's samples, by row and system.
	compared map[[2]string]*cell
	targets  [][]string
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := measure(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func measure(ctx context.Context, args []string, out, log io.Writer) (err error) {
	b := &bench{out: out, log: log, began: time.Now(), compared: map[[2]string]*cell{}}
	b.options, err = parseOptions(args, log)
	if err != nil {
		return err
	}
	b.scratch, err = scratchIn(b.dir)
	if err != nil {
		return err
	}
	defer os.RemoveAll(b.scratch)
	b.printf("Measured with %s on %s. Samples of each figure: %d. It is their median, with the lowest and highest in brackets.\n",
		runtime.Version(), machine(), b.samples)
	if err := b.prepareSystems(ctx); err != nil {
		return err
	}
	// A row that fails costs no other row its figures.
	for _, r := range rows {
		if slices.Contains(b.rows, r.name) && ctx.Err() == nil {
			if failed := r.measure(b, ctx); failed != nil {
				b.printf("\nThe row %s failed.\n", r.name)
				err = errors.Join(err, fmt.Errorf("%s: %w", r.name, failed))
			}
		}
	}
	b.judgeComparison()
	if len(b.targets) > 0 {
		b.table("Targets", []string{"Measure", "Target", "Measured", "Verdict"}, b.targets)
	}
	b.progress("done")
	return errors.Join(err, ctx.Err())
}

// prepareSystems leaves out a peer that cannot be had, and says so.
func (b *bench) prepareSystems(ctx context.Context) error {
	comparing := slices.ContainsFunc(rows, func(r row) bool { return r.compares && slices.Contains(b.rows, r.name) })
	scaling := slices.ContainsFunc(rows, func(r row) bool { return !r.compares && slices.Contains(b.rows, r.name) })
	all := b.allSystems()
	b.keel = all[0]
	for _, s := range all {
		compared := comparing && slices.Contains(b.names, s.name)
		if !compared && (s != b.keel || !scaling) {
			continue
		}
		b.progress("preparing %s", s.name)
		err := b.prepare(ctx, s)
		switch {
		case err != nil && !s.peer:
			return err
		case err != nil:
			reason, _, _ := strings.Cut(err.Error(), "\n")
			b.printf("\n**%s was skipped:** %s\n", s.title, reason)
			b.progress("%v", err)
		case compared:
			b.systems = append(b.systems, s)
		}
	}
	return nil
}

func scratchIn(dir string) (string, error) {
	var fs unix.Statfs_t
	if err := unix.Statfs(dir, &fs); err != nil {
		return "", fmt.Errorf("-dir %s: %w", dir, err)
	}
	if fs.Type == unix.TMPFS_MAGIC {
		return "", fmt.Errorf("%s is in memory, where a flush is free; set -dir to a folder on a disk", dir)
	}
	scratch, err := os.MkdirTemp(dir, "keel-bench-")
	if err != nil {
		return "", err
	}
	return scratch, os.Chmod(scratch, 0o711) // PostgreSQL may run as another user.
}

// inFolder calls use with a new folder, and removes it afterwards.
func (b *bench) inFolder(use func(dir string) error) error {
	dir, err := os.MkdirTemp(b.scratch, "")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	settle(dir)
	return use(dir)
}

// settle writes out what came before a measurement, which would otherwise slow its flushes.
func settle(dir string) {
	if f, err := os.Open(dir); err == nil {
		_ = unix.Syncfs(int(f.Fd()))
		_ = f.Close()
	}
}

// profiled has Keel profile an order, if profiles are wanted. The last sample's are kept.
func (b *bench) profiled(s *system, name string, o work.Order) work.Order {
	if b.profiles != "" && s.worker == b.keel.worker {
		o.Profile = filepath.Join(b.profiles, s.name+"-"+name)
	}
	return o
}

func machine() string {
	info, _ := os.ReadFile("/proc/cpuinfo")
	_, model, _ := strings.Cut(string(info), "model name\t: ")
	model, _, _ = strings.Cut(model, "\n")
	load, _ := os.ReadFile("/proc/loadavg")
	before, _, _ := strings.Cut(string(load), " ")
	return fmt.Sprintf("%d cores of %s (%s), at a load of %s beforehand", runtime.NumCPU(), model, runtime.GOARCH, before)
}

func (b *bench) progress(format string, args ...any) {
	fmt.Fprintf(b.log, "%4.0f s  %s\n", time.Since(b.began).Seconds(), fmt.Sprintf(format, args...))
}
