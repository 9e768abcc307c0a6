//go:build linux

package chaos

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/stretchr/testify/require"
)

// crashPoint is a moment in a worker's traffic.
type crashPoint struct {
	// write is a subject and how often it has been written to, which stays the same
	// when writes that run in parallel change places.
	write string
	// stored says that the server gets the write. The worker never hears back.
	stored bool
}

func (p crashPoint) String() string {
	if p.stored {
		return "after " + p.write
	}
	return "before " + p.write
}

var (
	// writes matches whatever changes what the server holds, less what goes by the
	// clock and not by the run: advertisements, leases, checkpoints, and chunks, which merge.
	writes  = regexp.MustCompile(`^(keel\.|\$KV\.|\$O\.|\$JS\.API\.STREAM\.(MSG\.DELETE|PURGE)\.)`)
	byClock = regexp.MustCompile(`^(keel\.chunk|keel\.progress\.checkpoint|\$KV\.KEEL_REGISTRY|\$KV\.KEEL_LEASES)\.`)
	// An ack's subject ends in numbers that differ from run to run.
	acks = regexp.MustCompile(`^(\$JS\.ACK\..+?)(\.\d+){5}`)
	// So does a hash, if what it is of names the trial's folder.
	hash = regexp.MustCompile(`[0-9a-f]{32}`)
)

// tripwire is a proxy for one worker. It lists the writes, and at a crash
// point it lets nothing more through, in either direction.
type tripwire struct {
	address string
	at      crashPoint
	armed   atomic.Bool
	deaf    atomic.Bool
	tripped chan struct{}

	mu     sync.Mutex
	counts map[string]int
	seen   []string
}

func (tr *trial) tripwire(server string, at crashPoint) *tripwire {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(tr.t, err)
	tr.t.Cleanup(func() { _ = listener.Close() })
	w := &tripwire{address: listener.Addr().String(), at: at, tripped: make(chan struct{}), counts: map[string]int{}}
	go func() {
		for worker, err := listener.Accept(); err == nil; worker, err = listener.Accept() {
			go w.serve(worker, server)
		}
	}()
	return w
}

// serve carries one connection. On a busy machine a worker may make several.
func (w *tripwire) serve(worker net.Conn, server string) {
	defer worker.Close()
	upstream, err := net.Dial("tcp", server)
	if err != nil {
		return
	}
	defer upstream.Close()
	go w.answer(worker, upstream)
	if w.forward(upstream, bufio.NewReader(worker)); w.deaf.Load() {
		_, _ = io.Copy(io.Discard, worker) // Until it is killed.
	}
}

func (w *tripwire) answer(worker io.Writer, server io.Reader) {
	buf := make([]byte, 32<<10)
	for n, err := server.Read(buf); err == nil; n, err = server.Read(buf) {
		if !w.deaf.Load() {
			_, _ = worker.Write(buf[:n])
		}
	}
}

func (w *tripwire) forward(server io.Writer, worker *bufio.Reader) {
	for {
		op, subject, body, err := readOp(worker)
		if err != nil || w.deaf.Load() {
			return
		}
		if write := w.name(subject, body); write != "" && write == w.at.write {
			if w.deaf.Store(true); w.at.stored {
				_, _ = server.Write(op)
			}
			close(w.tripped)
			return
		}
		if _, err := server.Write(op); err != nil {
			return
		}
	}
}

// readOp reads one operation of the client protocol. Only PUB and HPUB have a subject.
func readOp(r *bufio.Reader) (op []byte, subject string, body []byte, err error) {
	line, err := r.ReadBytes('\n')
	fields := strings.Fields(string(line))
	if err != nil || len(fields) < 3 || fields[0] != "PUB" && fields[0] != "HPUB" {
		return line, "", nil, err
	}
	size, err := strconv.Atoi(fields[len(fields)-1])
	if err != nil {
		return nil, "", nil, err
	}
	body = make([]byte, size+len("\r\n"))
	_, err = io.ReadFull(r, body)
	return append(line, body...), fields[1], body[:size], err
}

// name returns what a publish is called as a write, or "" if it is none.
func (w *tripwire) name(subject string, body []byte) string {
	if ack := acks.FindStringSubmatch(subject); ack != nil && bytes.HasPrefix(body, []byte("+ACK")) {
		subject = ack[1]
	} else if !writes.MatchString(subject) || byClock.MatchString(subject) {
		return ""
	}
	if !w.armed.Load() {
		return ""
	}
	subject = hash.ReplaceAllString(subject, "HASH")
	if session, _, isTurn := strings.Cut(subject, ".turn."); isTurn {
		subject = session + ".turn" // Its id differs from play to play.
	}
	if strings.HasPrefix(subject, "keel.progress.receipt.") {
		subject = "keel.progress.receipt" // Its name has the time in it.
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.counts[subject]++
	write := fmt.Sprintf("%s #%d", subject, w.counts[subject])
	w.seen = append(w.seen, write)
	return write
}

func (w *tripwire) list() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.seen)
}
