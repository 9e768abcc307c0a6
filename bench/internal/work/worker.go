package work

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/pprof"
	"time"
)

// Setup is the first line that a worker reads. Orders follow, one a line. It
// answers each line with [Figures], and stops when its input ends.
type Setup struct {
	// Dir is the worker's own folder.
	Dir string
	// Flush says that a write is on the disk before it counts.
	Flush bool
	Shape Shape
	// Turns, if set, makes Keel's runs the turns of named sessions of that length, and its tool a NATS service.
	Turns int
	// Variant chooses among the systems that one worker can be.
	Variant string
	// Server is the path of the server program, if the system needs one.
	Server string
	// Pool is how many connections a database gets.
	Pool int
}

// Task names something to measure.
type Task string

// Every worker does Load. The rest are Keel's.
const (
	Load          Task = "load"
	Stream        Task = "stream"
	Rest          Task = "rest"
	Fill          Task = "fill"
	Park          Task = "park"
	Replay        Task = "replay"
	List          Task = "list"
	ListHTTP      Task = "list-http"
	ListApprovals Task = "list-approvals"
	Approve       Task = "approve"
	ReadBacklog   Task = "backlog"
)

// Page is how many runs a listing takes.
const Page = 50

// Order asks for a task. See [Repeat] for the numbers.
type Order struct {
	Task   Task
	AtOnce int
	Count  int
	For    time.Duration
	// First is the number of the first run to make or approve, and Stored how many numbered runs the store holds.
	First, Stored int
	// Query is one of GET /v1/runs. In it, {word}, {session} and {time} stand for those of an old run.
	Query string
	// Finds is how many runs or approvals a listing must have.
	Finds int
	// Profile, if set, begins the paths of a CPU and a heap profile of the task.
	Profile string
}

// Figures is what a worker measured.
type Figures struct {
	Count             int
	Elapsed, P50, P99 time.Duration
	// Goroutines is counted after the task.
	Goroutines int
	Backlog    Backlog
}

// Backlog is how many stored messages are due to be sealed, and to be indexed.
type Backlog struct{ Sealing, Indexing int }

func (b Backlog) String() string {
	return fmt.Sprintf("%d messages to seal and %d to index", b.Sealing, b.Indexing)
}

// Handler carries out the orders for one task.
type Handler func(context.Context, Order) (Figures, error)

// System is a started system.
type System struct {
	Tasks map[Task]Handler
	Close func() error
}

// Loading returns a system whose only task is [Load].
func Loading(run Run, closeIt func() error) System {
	return System{Tasks: map[Task]Handler{Load: run.Load}, Close: closeIt}
}

// Main is a worker's main function.
func Main(start func(context.Context, Setup) (System, error)) {
	if err := serve(context.Background(), start); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func serve(ctx context.Context, start func(context.Context, Setup) (System, error)) (err error) {
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	var setup Setup
	if err := in.Decode(&setup); err != nil {
		return err
	}
	system, err := start(ctx, setup)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, system.Close()) }()

	for figures := (Figures{}); ; {
		figures.Goroutines = runtime.NumGoroutine()
		var order Order
		if err := out.Encode(figures); err != nil {
			return err
		}
		if err := in.Decode(&order); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		figures, err = system.do(ctx, order)
		if err != nil {
			return fmt.Errorf("%s: %w", order.Task, err)
		}
	}
}

func (s System) do(ctx context.Context, o Order) (Figures, error) {
	task := s.Tasks[o.Task]
	if task == nil {
		return Figures{}, errors.New("this system has no such task")
	}
	if o.Profile == "" {
		return task(ctx, o)
	}
	cpu, err := os.Create(o.Profile + ".cpu.pprof")
	if err != nil {
		return Figures{}, err
	}
	defer cpu.Close()
	heap, err := os.Create(o.Profile + ".heap.pprof")
	if err != nil {
		return Figures{}, err
	}
	defer heap.Close()
	if err := pprof.StartCPUProfile(cpu); err != nil {
		return Figures{}, err
	}
	figures, err := task(ctx, o)
	pprof.StopCPUProfile()
	// With no collection first, it shows the heap at the last one, while the task ran.
	return figures, errors.Join(err, pprof.WriteHeapProfile(heap))
}
