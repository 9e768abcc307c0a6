// Package proctree runs a command so that nothing it starts outlives it, or the
// process that ran it.
//
// On Unix the command's parent is a supervisor: this same executable, entered
// from an init function, which ends the tree when a pipe from its own parent
// closes. The system closes that pipe however the parent dies. On Windows a job
// object does the same.
package proctree

import (
	"fmt"
	"io"
	"os"
	"sync"
	"time"
)

// drainTimeout bounds the wait for output that an escaped process holds open.
const drainTimeout = 2 * time.Second

// Command is a program to run.
type Command struct {
	// Args begins with the program, which is looked for on the PATH of Env.
	Args []string
	Dir  string
	Env  Env
	// Stdin is empty if it is nil.
	Stdin *os.File
	// Stdout and Stderr share one pipe, and so keep their order, if they are equal.
	Stdout, Stderr io.Writer
	// Grace is how long processes have between SIGTERM and SIGKILL.
	Grace time.Duration
	// Sandbox, if it is not nil, confines the command.
	Sandbox *Sandbox
}

// Exit is how a command ended.
type Exit struct {
	// Code is -1 if a signal ended it.
	Code   int
	Signal string
}

func (e Exit) String() string {
	if e.Signal != "" {
		return "signal: " + e.Signal
	}
	return fmt.Sprintf("exit code %d", e.Code)
}

// Tree is a running command and all that it has started. It ends when the
// command does.
type Tree struct {
	stop func()
	done chan struct{}
	exit Exit
}

// Start returns once the program runs, or with the reason that it cannot.
func Start(cmd Command) (*Tree, error) {
	path, err := lookPath(cmd.Args[0], cmd.Dir, cmd.Env)
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(cmd.Dir); cmd.Dir != "" && err != nil {
		return nil, fmt.Errorf("the folder to run in: %w", err)
	}
	stop, wait, err := start(path, cmd)
	if err != nil {
		return nil, err
	}
	t := &Tree{stop: sync.OnceFunc(stop), done: make(chan struct{})}
	go func() {
		defer close(t.done)
		t.exit = wait()
		t.stop()
	}()
	return t, nil
}

// Stop begins to end the tree. It may be called at any time, and again.
func (t *Tree) Stop() { t.stop() }

// Done is closed once every process has gone and the output has been written.
func (t *Tree) Done() <-chan struct{} { return t.done }

// Wait waits until the tree is done.
func (t *Tree) Wait() Exit {
	<-t.done
	return t.exit
}
