//go:build unix

package proctree

import (
	"encoding/gob"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"
)

// A helper is this executable, run again under a name that an init function
// recognises. It gets an order on one pipe, and reports on another.
type helper struct {
	orders, reports *os.File
	encoder         *gob.Encoder
	decoder         *gob.Decoder
}

// order is the part of a [Command] that crosses to a helper. It travels as gob,
// since paths and arguments need not be UTF-8. Gob leaves out the function in [Walls].
type order struct {
	Path, Dir string
	Args, Env []string
	Grace     time.Duration
	Sandbox   *Sandbox
}

// report says that a command could not start, that it has, or how it ended.
type report struct {
	Failure string
	Exit    Exit
}

// startHelper starts cmd, which lacks only its program, as the helper of a name.
func startHelper(name string, cmd *exec.Cmd, o order) (*helper, error) {
	self, err := executable()
	if err != nil {
		return nil, err
	}
	theirOrders, orders, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	reports, theirReports, err := os.Pipe()
	if err != nil {
		closeAll(theirOrders, orders)
		return nil, err
	}
	cmd.Path, cmd.Args, cmd.ExtraFiles = self, []string{name}, append([]*os.File{theirOrders, theirReports}, cmd.ExtraFiles...)
	err = cmd.Start()
	closeAll(theirOrders, theirReports)
	if err != nil {
		closeAll(orders, reports)
		return nil, fmt.Errorf("start %s: %w", name, err)
	}
	h := &helper{orders: orders, reports: reports, encoder: gob.NewEncoder(orders), decoder: gob.NewDecoder(reports)}
	_ = h.encoder.Encode(o) // If the helper has died, its missing report shows it.
	return h, nil
}

func (h *helper) next() (report, error) {
	var r report
	err := h.decoder.Decode(&r)
	return r, err
}

func closeAll(files ...*os.File) {
	for _, file := range files {
		file.Close()
	}
}

// parent is the process that started this one as a helper.
type parent struct {
	decoder *gob.Decoder
	encoder *gob.Encoder
}

func (p parent) tell(r report) { _ = p.encoder.Encode(r) } // A parent that has died needs no report.

// become turns this process into the helper of a name, and never returns, if
// that is what it was started as.
func become(name string, work func(order, parent) error) {
	if len(os.Args) != 1 || os.Args[0] != name {
		return
	}
	const ordersFD, reportsFD = 3, 4
	syscall.CloseOnExec(ordersFD)
	syscall.CloseOnExec(reportsFD)
	p := parent{decoder: gob.NewDecoder(os.NewFile(ordersFD, "orders")), encoder: gob.NewEncoder(os.NewFile(reportsFD, "reports"))}
	var o order
	err := p.decoder.Decode(&o)
	if err == nil {
		err = work(o, p)
	}
	if err != nil {
		p.tell(report{Failure: err.Error()})
	}
	syscall.Exit(0) // os.Exit would run the hooks of the race detector and of coverage.
}
