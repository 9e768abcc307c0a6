// Package probe measures a tree of processes from outside, on Linux. Begin with [Tree];
// [StartCounting] also counts its flushes to disk.
package probe

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// tick is the unit of the times in /proc, which is fixed by Linux's ABI.
const tick = 10 * time.Millisecond

// Tree is a process, by its id, and all that descend from it.
type Tree int

// each visits the processes with their folders in /proc. One that has just ended reads as empty.
func (t Tree) each(visit func(dir string)) {
	dir := fmt.Sprintf("/proc/%d", t)
	visit(dir)
	threads, _ := filepath.Glob(dir + "/task/*/children")
	for _, children := range threads {
		for child := range strings.FieldsSeq(read(children)) {
			Tree(number(child)).each(visit)
		}
	}
}

// CPU is the user and system time so far, that of ended children included.
func (t Tree) CPU() (total time.Duration) {
	t.each(func(dir string) {
		stat := read(dir + "/stat")
		if fields := strings.Fields(stat[strings.LastIndex(stat, ")")+1:]); len(fields) >= 15 {
			for _, ticks := range fields[11:15] { // utime, stime, cutime, cstime
				total += time.Duration(number(ticks)) * tick
			}
		}
	})
	return total
}

// Memory is the proportional set size in bytes, in which a shared page counts once.
func (t Tree) Memory() (total int) {
	t.each(func(dir string) {
		if _, rest, found := strings.Cut(read(dir+"/smaps_rollup"), "\nPss:"); found {
			total += number(strings.Fields(rest)[0]) << 10
		}
	})
	return total
}

// WatchMemory samples Memory until peak is called.
func (t Tree) WatchMemory() (peak func() int) {
	stop, most := make(chan struct{}), make(chan int)
	go func() {
		for seen := 0; ; {
			select {
			case <-time.After(500 * time.Millisecond):
				seen = max(seen, t.Memory())
			case <-stop:
				most <- max(seen, t.Memory())
				return
			}
		}
	}()
	return func() int {
		close(stop)
		return <-most
	}
}

func read(path string) string {
	data, _ := os.ReadFile(path)
	return string(data)
}

func number(text string) int {
	n, _ := strconv.Atoi(text)
	return n
}
