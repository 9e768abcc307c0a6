//go:build linux

package chaos

import (
	"bufio"
	"bytes"
	"cmp"
	"flag"
	"fmt"
	"io"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

var stride = flag.Uint64("stride", 0, "crash at one write in so many, from one that the seed chooses; 1 is every write (default 16, or 8 in a long pass)")

func chosenStride() uint64 { return cmp.Or(*stride, forPass[uint64](16, 8)) }

// crashesAtOnce is many, since a case mostly waits for its delivery to expire.
const crashesAtOnce = 12

// mixedPlan has each kind of call, each way in, a cancel, and a prompt that must queue and be repaired.
func mixedPlan() plan {
	return plan{
		{name: "busy", agent: events.DefaultAgent, entrance: byPublish, caller: keptUser, jobs: []*job{
			{name: "job-1", steps: [][]action{{look, pay, nap}, {refund, delegate, await}}, shipAt: events.TypeApprovalRequested},
			{name: "job-2", resends: []string{"job-1"}, refused: true},
		}},
		{name: "ordered", agent: events.DefaultAgent, entrance: byTrigger, jobs: []*job{{name: "job-3"}}},
		{name: "cancelled", agent: "limited", entrance: byClient, jobs: []*job{
			{name: "job-4", steps: [][]action{{hang}}, cancelAt: events.TypeToolCall},
		}},
	}
}

// scenario is what a sweep plays, and at which writes it crashes: one in stride, and those that always matches.
type scenario struct {
	plan   func() plan
	seals  bool
	stride uint64
	always *regexp.Regexp
}

// crash plays a scenario, kills the worker at a point, and starts another. It
// returns the first one's writes, and whether it got to that point.
func crash(t *testing.T, runtime string, s scenario, at crashPoint) (u *users, writes []string, crashed bool) {
	p, server := s.plan(), keeltest.Server(t)
	tr := newTrial(t, runtime, p, 0)
	if s.seals {
		tr.seal()
	}
	u = tr.connectUsers(server)
	wire := tr.crashProxy(strings.TrimPrefix(server.URL, "nats://"), at)
	victim, successor := tr.worker("victim", "--nats", wire.address), tr.worker("successor", "--nats", server.URL)
	victim.start()
	disarm := wire.arm(victim, successor)
	defer func() { crashed = disarm() }()
	u.play(p, 0, func() {})
	runs := u.judge(p)
	u.judgeLists(runs)
	u.judgeUsage(runs, false)
	return u, wire.list(), crashed
}

// sweep crashes a worker on each side of each write that an undisturbed one makes,
// for as long as check returns true. It returns the points that were never reached.
func sweep(t *testing.T, runtime string, s scenario, check func(*users, crashPoint) bool) (points int, missed []string) {
	var writes []string
	var done atomic.Bool
	require.True(t, t.Run("no crash", func(t *testing.T) {
		var u *users
		u, writes, _ = crash(t, runtime, s, crashPoint{})
		done.Store(!check(u, crashPoint{}))
	}))

	var mu sync.Mutex
	var cases sync.WaitGroup
	slots := make(chan struct{}, crashesAtOnce)
	for i, write := range writes {
		if (uint64(i)+*seed)%s.stride != 0 && (s.always == nil || !s.always.MatchString(write)) {
			continue
		}
		for _, at := range []crashPoint{{write, false}, {write, true}} {
			slots <- struct{}{}
			if done.Load() {
				cases.Wait()
				return points, missed
			}
			cases.Go(func() {
				defer func() { <-slots }()
				t.Run(at.String(), func(t *testing.T) {
					u, _, crashed := crash(t, runtime, s, at)
					if !check(u, at) {
						done.Store(true)
					}
					mu.Lock()
					defer mu.Unlock()
					points++
					if !crashed {
						missed = append(missed, at.String())
					}
				})
			})
		}
	}
	cases.Wait()
	return points, missed
}

func TestACrashAtEveryWrite(t *testing.T) {
	t.Parallel()
	points, missed := sweep(t, runtimeBinary, scenario{plan: mixedPlan, stride: chosenStride()}, func(u *users, _ crashPoint) bool {
		u.mustBeClean()
		return true
	})
	t.Logf("crashed at %d points; not reached: %q", points-len(missed), missed)
	// A write that lost a race in one play, and so was made twice, need not be in the next.
	assert.LessOrEqual(t, len(missed), 6+points/20)
}

// crashPoint is a moment in a worker's traffic.
type crashPoint struct {
	// write is a subject and how often it has been written to, which stays the same
	// when writes that run in parallel change places. With no subject, it counts all writes.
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
	writes  = regexp.MustCompile(`^(keel\.|\$KV\.|\$O\.|\$JS\.API\.STREAM\.(MSG\.DELETE|PURGE|CREATE|UPDATE)\.)`)
	byClock = regexp.MustCompile(`^(keel\.chunk|keel\.progress\.checkpoint|\$KV\.KEEL_OUTBOX\.endpoint|\$KV\.KEEL_REGISTRY|\$KV\.KEEL_LEASES)\.`)
	// An ack's subject ends in numbers that differ from run to run.
	acks = regexp.MustCompile(`^(\$JS\.ACK\..+?)(\.\d+){5}`)
	// So does a hash, if what it is of names the trial's folder.
	hash = regexp.MustCompile(`[0-9a-f]{32}`)
	// And which record or page comes last in a batch.
	sealingBatch = regexp.MustCompile(`^keel\.(archive|directory\.page)`)
)

// crashProxy is a proxy for one worker. It lists the writes, and at a crash
// point it lets nothing more through, in either direction.
type crashProxy struct {
	address string
	at      crashPoint
	armed   atomic.Bool
	deaf    atomic.Bool
	tripped chan struct{}

	mu     sync.Mutex
	counts map[string]int
	seen   []string
}

// arm has the victim killed at the proxy's point, and its successor started. disarm waits until
// any such replacement is over, and reports whether there was one.
func (w *crashProxy) arm(victim, successor *process) (disarm func() (crashed bool)) {
	w.armed.Store(true)
	over, crashed := make(chan struct{}), false
	var replacing sync.WaitGroup
	replacing.Go(func() {
		select {
		case <-w.tripped:
			crashed = true
			victim.stop(syscall.SIGKILL)
			successor.start()
		case <-over:
		}
	})
	return func() bool {
		close(over)
		replacing.Wait()
		return crashed
	}
}

func (tr *trial) crashProxy(server string, at crashPoint) *crashProxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(tr.t, err)
	tr.t.Cleanup(func() { _ = listener.Close() })
	w := &crashProxy{address: listener.Addr().String(), at: at, tripped: make(chan struct{}), counts: map[string]int{}}
	go func() {
		for worker, err := listener.Accept(); err == nil; worker, err = listener.Accept() {
			go w.serve(worker, server)
		}
	}()
	return w
}

// serve carries one connection. On a busy machine a worker may make several.
func (w *crashProxy) serve(worker net.Conn, server string) {
	defer worker.Close()
	upstream, err := net.Dial("tcp", server)
	if err != nil {
		return
	}
	defer upstream.Close()
	go w.answer(worker, upstream)
	w.forward(upstream, bufio.NewReader(worker))
	if w.deaf.Load() {
		_, _ = io.Copy(io.Discard, worker) // Until it is killed.
	}
}

func (w *crashProxy) answer(worker io.Writer, server io.Reader) {
	buf := make([]byte, 32<<10)
	for n, err := server.Read(buf); err == nil; n, err = server.Read(buf) {
		if !w.deaf.Load() {
			_, _ = worker.Write(buf[:n])
		}
	}
}

func (w *crashProxy) forward(server io.Writer, worker *bufio.Reader) {
	for {
		op, subject, body, err := readOp(worker)
		if err != nil || w.deaf.Load() {
			return
		}
		write := w.name(subject, body)
		if write != "" && (write == w.at.write || fmt.Sprint("#", len(w.list())) == w.at.write) {
			w.deaf.Store(true)
			if w.at.stored {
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
func (w *crashProxy) name(subject string, body []byte) string {
	if ack := acks.FindStringSubmatch(subject); ack != nil && bytes.HasPrefix(body, []byte("+ACK")) {
		subject = ack[1]
	} else if !writes.MatchString(subject) || byClock.MatchString(subject) {
		return ""
	}
	if !w.armed.Load() {
		return ""
	}
	if step := cmp.Or(sealingBatch.FindString(subject), batchSubject.FindString(subject)); step != "" {
		if bytes.Contains(body, []byte("Nats-Batch-Id")) && !bytes.Contains(body, []byte("Nats-Batch-Commit")) {
			return "" // Nothing of a batch is stored before its last message.
		}
		subject = step
	}
	subject = hash.ReplaceAllString(subject, "HASH")
	if session, _, isTurn := strings.Cut(subject, ".turn."); isTurn {
		subject = session + ".turn" // Its id differs from play to play.
	}
	subject, _, _ = strings.Cut(subject, ".msg_") // A delivery's id has the time in it.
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

func (w *crashProxy) list() []string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.seen)
}
