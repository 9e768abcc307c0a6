package httpapi

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"sync"
	"time"

	"github.com/keel-agents/keel/events"
)

// stallLimit is how long a reader may take over one message. It can resume.
const stallLimit = time.Minute

// stream writes server-sent events. It queues nothing: while a reader is slow, its
// events wait in the store.
type stream struct {
	api *API
	// ctx ends when the reader has gone, or the API ends its streams.
	ctx    context.Context
	end    context.CancelFunc
	detach func() bool
	opened bool
	// keeper is the goroutine that sends keep-alives.
	keeper sync.WaitGroup

	mu      sync.Mutex
	w       http.ResponseWriter
	control *http.ResponseController
}

func (a *API) newStream(w http.ResponseWriter, r *http.Request) *stream {
	s := &stream{api: a, w: w, control: http.NewResponseController(w)}
	s.ctx, s.end = context.WithCancel(r.Context())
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
	s.write(nil)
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

// send gives the message no event field, which would keep it from a browser's onmessage.
func (s *stream) send(id string, e events.Event) {
	s.open()
	var message bytes.Buffer
	if id != "" {
		message.WriteString("id: " + id + "\n")
	}
	message.WriteString("data: ")
	if err := json.NewEncoder(&message).Encode(e); err != nil { // It writes one line.
		_ = s.failed(err)
		return
	}
	s.write(append(message.Bytes(), '\n'))
}

// write ends the stream if it fails, so nothing is ever sent after a gap.
func (s *stream) write(p []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return
	}
	_ = s.control.SetWriteDeadline(time.Now().Add(stallLimit)) // A Go program's middleware may hide deadlines.
	_, err := s.w.Write(p)
	if errors.Join(err, s.control.Flush()) != nil {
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
	_ = s.control.SetWriteDeadline(time.Now().Add(stallLimit)) // For the end of the body.
}
