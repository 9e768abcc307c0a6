package httpapi

import (
	"context"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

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
	// keeper is the goroutines that send keep-alives, and that watch for a stall.
	keeper sync.WaitGroup
	share  share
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
	s.keeper.Go(s.dropIfStalled)
	s.write()
	s.keeper.Go(func() {
		for tick := time.Tick(s.api.opts.KeepAlive); ; {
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
	if e.Type() != events.TypeLLMChunk || !s.share.loaded {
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
	s.keeper.Wait()
	s.share.release()
	_ = s.control.SetWriteDeadline(time.Now().Add(stallLimit)) // For the end of the body.
}
