package index

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/listing"
	"github.com/keel-agents/keel/internal/text"
)

const (
	// followEvery is how often the index catches up when nobody asks it.
	followEvery = time.Second
	// The pause before another try doubles from firstPause to longestPause.
	firstPause   = 100 * time.Millisecond
	longestPause = time.Minute
	// leastSpare is the room that the index leaves to a store on the same disk.
	leastSpare = 32 << 20
)

var (
	// errStale means that the file does not describe the store, and must be built again.
	errStale = errors.New("it is out of step with the store")
	// errNoRoom means that the store needs the disk more.
	errNoRoom = errors.New("the disk is nearly full")
)

// Options configures an [Index].
type Options struct {
	Bus *bus.Bus
	// Dir holds the index. Processes may share it, and each takes a file of its own.
	Dir string
	// Replicas is for [bus.ErasureStream], if that is missing.
	Replicas int
	Logger   *slog.Logger

	// fewMatches lowers the constant of that name, so that a small test reaches both ways to sort.
	fewMatches int
}

// Index follows the log, and answers on NATS while it is up to date.
type Index struct {
	bus        *bus.Bus
	dir        string
	replicas   int
	fewMatches int
	log        *slog.Logger

	// questions leads to the one goroutine that has the file.
	questions chan question
	ready     atomic.Bool
	cursor    atomic.Uint64
	// served says that the latest try got as far as to answer.
	served bool
	// gaveUp is the size of the file that was last removed for want of room.
	gaveUp int64

	stop    context.CancelFunc
	stopped chan struct{}
}

type question struct {
	listing.Request
	asked time.Time
	// rest is set in a question that has been answered in part.
	rest   *scan
	answer chan<- answer
}

// answer is a page, an error, or the work that is left.
type answer struct {
	page listing.Page
	err  error
	rest *scan
}

func answerOf(page listing.Page, err error) answer { return answer{page: page, err: err} }

// Start starts an index, and returns at once. It has no error: an index that cannot work logs
// why, and keeps trying.
func Start(opts Options) *Index {
	ctx, stop := context.WithCancel(context.Background())
	x := &Index{
		bus: opts.Bus, dir: opts.Dir, replicas: opts.Replicas, log: opts.Logger, fewMatches: cmp.Or(opts.fewMatches, fewMatches),
		questions: make(chan question), stop: stop, stopped: make(chan struct{}),
	}
	go func() {
		defer close(x.stopped)
		x.run(ctx)
	}()
	return x
}

// Stop stops the index, and closes its file.
func (x *Index) Stop() {
	x.stop()
	<-x.stopped
}

// Ready reports whether the index answers.
func (x *Index) Ready() bool { return x.ready.Load() }

// Cursor returns the sequence of the log up to which it has read.
func (x *Index) Cursor() uint64 { return x.cursor.Load() }

func (x *Index) run(ctx context.Context) {
	warned := false
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		err := x.open(ctx)
		if ctx.Err() != nil {
			return
		}
		if x.served {
			x.served = false
			pause, warned = firstPause, false
		}
		// One failure is routine, as when the file is removed. Only one that lasts needs a person.
		if pause == longestPause && !warned {
			warned = true
			x.log.Warn("the index cannot work, so lists read the store, which is slower", "error", err, "folder", x.dir)
		} else if pause == firstPause {
			x.log.Info("lists read the store until the index is ready again", "reason", err, "folder", x.dir)
		}
		if err := bus.Pause(ctx, pause); err != nil {
			return
		}
	}
}

// open serves from the file until that fails, and removes it if it is the cause.
func (x *Index) open(ctx context.Context) error {
	// Twice its size, or removing the file would make just the room to build it again.
	if x.bus.Streams.Spare() < leastSpare+2*x.gaveUp {
		return errors.Join(errNoRoom, removeUnused(x.dir))
	}
	if err := x.bus.Store.ProvisionErasures(ctx, x.replicas); err != nil {
		return err
	}
	f, err := claimFile(x.dir)
	if err != nil {
		return err
	}
	defer f.release()
	err = x.serve(ctx, f)
	x.gaveUp = 0
	if errors.Is(err, errNoRoom) {
		x.gaveUp = f.size()
	}
	if errors.Is(err, errStale) || errors.Is(err, errNoRoom) || fromSQLite(err) {
		return errors.Join(err, f.remove())
	}
	return err
}

// serve catches up with the log, and then stays caught up and answers questions. It always returns an error.
func (x *Index) serve(ctx context.Context, f *file) error {
	db, err := openDatabase(ctx, f)
	if err != nil {
		return err
	}
	defer db.close()
	db.fewMatches = x.fewMatches
	follower := &follower{bus: x.bus, db: db, file: f, progress: &x.cursor}
	// The first pass may take minutes, and the second reads what came meanwhile.
	for range 2 {
		if err := follower.catchUp(ctx); err != nil {
			return err
		}
	}
	stopListening, err := x.listen(ctx)
	if err != nil {
		return err
	}
	defer stopListening()
	x.served = true
	ticker := time.NewTicker(followEvery)
	defer ticker.Stop()
	for err == nil {
		select {
		case <-ctx.Done():
			err = ctx.Err()
		case <-ticker.C:
			err = follower.catchUp(ctx)
		case q := <-x.questions:
			err = x.answer(ctx, follower, q)
		}
	}
	return err
}

// answer returns an error only if the index cannot go on.
func (x *Index) answer(ctx context.Context, f *follower, q question) error {
	// Questions that waited together share one pass.
	if !f.caughtUp.After(q.asked) {
		if err := f.catchUp(ctx); err != nil {
			q.answer <- answer{err: err}
			return err
		}
	}
	var a answer
	if q.rest != nil {
		a = q.rest.step(ctx)
	} else {
		a = f.db.query(ctx, q.Request, int(x.bus.JetStream().Conn().MaxPayload()))
	}
	q.answer <- a
	if isCorrupt(a.err) {
		return fmt.Errorf("%w: %w", errStale, a.err)
	}
	return nil
}

// listen subscribes under a new id, until stop is called.
func (x *Index) listen(ctx context.Context) (stop func(), _ error) {
	ctx, cancel := context.WithCancel(ctx)
	id, requests := rand.Text(), x.bus.Requests
	asks, err := requests.Serve(listing.AskPrefix+id, "", func(_ string, body []byte) ([]byte, error) { return x.ask(ctx, body) })
	if err != nil {
		cancel()
		return nil, err
	}
	finds, err := requests.Serve(listing.FindSubject, "", func(string, []byte) ([]byte, error) { return []byte(id), nil })
	if err != nil {
		cancel()
		requests.Drain(ctx, asks)
		return nil, err
	}
	stop = func() {
		x.ready.Store(false)
		cancel()
		// Those who are waiting get an error, and need not wait out their timeout.
		draining, done := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer done()
		requests.Drain(draining, finds, asks)
	}
	if err := x.bus.Flush(ctx); err != nil {
		stop()
		return nil, err
	}
	x.ready.Store(true)
	return stop, nil
}

func (x *Index) ask(ctx context.Context, body []byte) ([]byte, error) {
	answered := make(chan answer, 1)
	q := question{asked: time.Now(), answer: answered}
	if err := json.Unmarshal(body, &q.Request); err != nil {
		return nil, fmt.Errorf("%w: %w", bus.ErrBadControl, err)
	}
	if err := q.Filter.Check(); err != nil {
		return nil, fmt.Errorf("%w: %w", bus.ErrBadControl, err)
	}
	ctx, cancel := context.WithTimeout(ctx, listing.AskTimeout)
	defer cancel()
	for {
		select {
		case x.questions <- q:
		case <-ctx.Done():
			return nil, fmt.Errorf("the index cannot answer: %w", ctx.Err())
		}
		a := <-answered
		if a.err != nil {
			return nil, a.err
		}
		if a.rest == nil {
			return text.JSON(a.page)
		}
		q.rest = a.rest // It queues again, behind those that have come meanwhile.
	}
}
