package httpapi

import (
	"cmp"
	"context"
	"net/http"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// sequenceFormat is an event's position in its run, written so that it sorts as text.
var sequenceFormat = regexp.MustCompile(`^\d{8}(\.\d{6})?$`)

// followRun keeps nothing for a reader: the id of a message is a position in the log,
// which any process can go on from.
func (a *API) followRun(w http.ResponseWriter, r *http.Request) error {
	id := r.PathValue("run")
	wanted, err := readTypes(r)
	if err != nil {
		return err
	}
	// A CloudEvent's own id, which is the run and the sequence, does as well.
	after := strings.TrimPrefix(cmp.Or(r.Header.Get("Last-Event-ID"), r.URL.Query().Get("after")), id+"-")
	if after != "" && !sequenceFormat.MatchString(after) {
		return invalid("%q is not the id of one of this run's messages, such as 00000003", text.Line(after, 80))
	}
	ctx, cancel := context.WithTimeout(r.Context(), requestTimeout)
	ended, err := clientOf(r).Ended(ctx, id)
	cancel()
	if err != nil {
		return err
	}

	s := a.newStream(w, r)
	defer s.close()
	if !ended {
		s.open()
	}
	for e, err := range clientOf(r).Follow(s.ctx, id) {
		if err != nil {
			return s.failed(err)
		}
		if sequence := e.Sequence.String(); e.Data != nil && sequence > after && wanted(e.Type()) {
			s.send(sequence, e)
		}
		s.doneWith(e)
	}
	if !s.opened {
		w.WriteHeader(http.StatusNoContent) // After any 200, a browser would connect again.
	}
	return nil
}

func (a *API) watch(w http.ResponseWriter, r *http.Request) error {
	wanted, err := readTypes(r)
	if err != nil {
		return err
	}
	s := a.newStream(w, r)
	defer s.close()
	all := clientOf(r).Watch(s.ctx) // Before the headers, so that whoever has them misses nothing later.
	s.open()
	for e, err := range all {
		if err != nil {
			return s.failed(err)
		}
		if e.Data != nil && e.Type() != events.TypeLLMChunk && wanted(e.Type()) {
			s.send("", e)
		}
		s.doneWith(e)
	}
	return nil
}

// readTypes takes types that it does not know, since a newer worker may log them.
func readTypes(r *http.Request) (func(events.Type) bool, error) {
	patterns := strings.FieldsFunc(strings.Join(r.URL.Query()["types"], ","), func(c rune) bool { return c == ',' || c == ' ' })
	for _, pattern := range patterns {
		if _, err := path.Match(pattern, ""); err != nil || !strings.ContainsAny(pattern, ".*") || strings.Contains(pattern, ">") {
			return nil, invalid("%q is not a type or a glob pattern; types is like llm.chunk,tool.*", text.Line(pattern, 40))
		}
	}
	return func(t events.Type) bool { return len(patterns) == 0 || text.MatchesAny(patterns, string(t)) }, nil
}

const (
	// stallLimit is how long a reader may take over one message. It can resume.
	stallLimit = time.Minute
	// stallGrace is how long it may take over one piece of a message, while memory is short.
	stallGrace = 2 * time.Second
	pieceSize  = 32 << 10
)

// stream writes server-sent events. It holds one at a time, within the [budget]:
// while a reader is slow, the rest wait in the store.
type stream struct {
	api *API
	// ctx ends when the reader has gone, or the API ends its streams.
	ctx    context.Context
	end    context.CancelFunc
	detach func() bool
	opened bool
	// background is the goroutines that send keep-alives, and that watch for a stall.
	background sync.WaitGroup
	share      share
	// stalled fires once a piece has taken [stallGrace], and sending says that it is still not sent.
	stalled *time.Timer
	sending atomic.Bool

	mu      sync.Mutex
	w       http.ResponseWriter
	control *http.ResponseController
}

func (a *API) newStream(w http.ResponseWriter, r *http.Request) *stream {
	s := &stream{api: a, w: w, control: http.NewResponseController(w)}
	s.ctx, s.end = context.WithCancel(r.Context())
	s.ctx = bus.WithAdmit(s.ctx, func(size int) error { return s.share.acquire(s.ctx, size) })
	s.detach = context.AfterFunc(a.streaming, s.end)
	return s
}

// open sends the headers, unless it has.
func (s *stream) open() {
	if s.opened {
		return
	}
	s.opened = true
	s.w.Header().Set("Content-Type", "text/event-stream")
	s.w.Header().Set("X-Accel-Buffering", "no") // For nginx.
	s.stalled = time.NewTimer(stallGrace)
	s.background.Go(s.dropIfStalled)
	s.write()
	s.background.Go(func() {
		tick := time.Tick(s.api.opts.KeepAlive)
		for {
			select {
			case <-tick:
				s.write([]byte(": keep-alive\n\n"))
			case <-s.ctx.Done():
				return
			}
		}
	})
}

// dropIfStalled frees the memory of a reader that has stopped reading, once that is needed.
func (s *stream) dropIfStalled() {
	for {
		select {
		case <-s.ctx.Done():
			return
		case <-s.stalled.C:
		}
		switch {
		case !s.sending.Load():
		case s.share.overdrawn():
			s.end()
			_ = s.control.SetWriteDeadline(time.Now()) // It fails the write that is under way.
		default:
			s.stalled.Reset(stallGrace / 8)
		}
	}
}

// send gives the message no event field, which would keep it from a browser's onmessage.
func (s *stream) send(id string, e events.Event) {
	s.open()
	data, err := e.MarshalJSON() // An Encoder would make two more copies of it.
	if err != nil {
		_ = s.failed(err)
		return
	}
	for i, c := range data {
		if c == '\n' || c == '\r' {
			data[i] = ' ' // In JSON it can only be spacing, and here it would end the line.
		}
	}
	head := "data: "
	if id != "" {
		head = "id: " + id + "\n" + head
	}
	s.share.tryAcquire(len(data))
	s.write([]byte(head), data, []byte("\n\n"))
}

// doneWith gives back the memory of an event, sent or not. Chunks may come between the
// loading of a logged event and its turn, so memory that was acquired for that is kept.
func (s *stream) doneWith(e events.Event) {
	if e.Data == nil || e.Type() != events.TypeLLMChunk || !s.share.loaded {
		s.share.release()
	}
}

// write ends the stream if it fails, so nothing is ever sent after a gap.
func (s *stream) write(parts ...[]byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return
	}
	_ = s.control.SetWriteDeadline(time.Now().Add(stallLimit)) // A Go program's middleware may hide deadlines.
	s.stalled.Reset(stallGrace)
	s.sending.Store(true)
	defer s.sending.Store(false)
	for _, part := range parts {
		for piece := range slices.Chunk(part, pieceSize) {
			if _, err := s.w.Write(piece); err != nil {
				s.end()
				return
			}
			s.stalled.Reset(stallGrace)
		}
	}
	if err := s.control.Flush(); err != nil {
		s.end()
	}
}

// failed ends the stream, and returns the error if it is not too late to answer with it.
func (s *stream) failed(err error) error {
	defer s.end()
	switch {
	case s.ctx.Err() != nil:
		s.open() // An empty stream has a browser try again, where an error would stop it for good.
	case s.opened:
		s.api.opts.Logger.Warn("a stream of events broke off", "error", err)
	default:
		return err
	}
	return nil
}

func (s *stream) close() {
	s.detach()
	s.end()
	s.background.Wait()
	s.share.release()
	_ = s.control.SetWriteDeadline(time.Now().Add(stallLimit)) // For the end of the body.
}

const (
	// streamMemory bounds what a process's streams hold while they wait for their readers.
	streamMemory = 128 << 20
	// readAhead is how much of a log a stream may have read beyond the event that it sends.
	readAhead = 1 << 20
)

// budget is the memory of all streams. It is the process's, however many APIs that has.
var budget = streamBudget{free: semaphore.NewWeighted(streamMemory)}

type streamBudget struct {
	free *semaphore.Weighted
	// waiting counts the streams that wait for memory.
	waiting atomic.Int32
}

// share is what one stream has of the budget. Only its handler changes it.
type share struct {
	bytes atomic.Int64
	// exceeds says that the stream holds an event for which the budget had no memory left.
	exceeds atomic.Bool
	// loaded says that the bytes are for an event whose data was stored as a blob.
	loaded bool
}

// cost counts an event twice, since it is held both decoded and encoded.
func cost(size int) int64 { return min(readAhead+2*int64(size), streamMemory) }

// acquire waits until there is memory for an event that is not loaded yet.
func (s *share) acquire(ctx context.Context, size int) error {
	s.release()
	acquired := budget.free.TryAcquire(cost(size))
	if !acquired {
		budget.waiting.Add(1)
		defer budget.waiting.Add(-1)
		if err := budget.free.Acquire(ctx, cost(size)); err != nil {
			return err
		}
	}
	s.bytes.Store(cost(size))
	s.loaded = true
	return nil
}

// tryAcquire is for an event that is in memory already, so that waiting would save nothing.
func (s *share) tryAcquire(size int) {
	if s.loaded {
		return
	}
	acquired := budget.free.TryAcquire(cost(size))
	if acquired {
		s.bytes.Store(cost(size))
	} else {
		s.exceeds.Store(true)
	}
}

func (s *share) release() {
	s.loaded = false
	s.exceeds.Store(false)
	budget.free.Release(s.bytes.Swap(0))
}

// overdrawn reports whether the stream holds memory that the budget lacks, or that another waits for.
func (s *share) overdrawn() bool {
	return s.exceeds.Load() || s.bytes.Load() > 0 && budget.waiting.Load() > 0
}
