package bus

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// maxChunk keeps a chunk's data inline even if JSON escapes all of it.
const maxChunk = 32 << 10

// ChunkWriter publishes the chunks of one model call. It merges what arrives
// until its turn with the [chunkSender] comes, so a fast model never waits for the server.
type ChunkWriter struct {
	ctx  context.Context
	runs *Runs
	// subject is where the chunks go, and last is the event that the next one follows. Only its sender uses them.
	subject string
	last    events.Event

	mu      sync.Mutex
	pending []events.LLMChunk
	// sending says that the writer waits for its turn, or has chunks in flight.
	sending bool
	failed  bool
	// drained, if set, is closed when sending ends.
	drained chan struct{}
}

// Chunks returns the writer for the chunks that follow a logged event. The caller must close
// it. After a failed publish, or once ctx ends, it drops the rest without an error.
func (r *Runs) Chunks(ctx context.Context, follows events.Event) *ChunkWriter {
	return &ChunkWriter{ctx: ctx, runs: r, last: follows}
}

// Write queues a chunk. It does not block, and must not be called after [ChunkWriter.Close].
func (w *ChunkWriter) Write(chunk events.LLMChunk) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.failed {
		return
	}
	w.queue(chunk.Attempt, chunk.Reasoning, func(c *events.LLMChunk) *string { return &c.Reasoning })
	w.queue(chunk.Attempt, chunk.Text, func(c *events.LLMChunk) *string { return &c.Text })
	if chunk.ToolCall != nil {
		w.queueCall(chunk.Attempt, *chunk.ToolCall)
	}
	if !w.sending && len(w.pending) > 0 {
		w.sending = true
		w.runs.chunks.enqueue(w)
	}
}

// queue adds s to the last pending chunk while that is of the same kind and has room.
func (w *ChunkWriter) queue(attempt int, s string, kind func(*events.LLMChunk) *string) {
	for s != "" {
		piece := text.Prefix(s, maxChunk)
		s = s[len(piece):]
		last := len(w.pending) - 1
		if last < 0 || *kind(&w.pending[last]) == "" || len(*kind(&w.pending[last]))+len(piece) > maxChunk {
			w.pending = append(w.pending, events.LLMChunk{Attempt: attempt})
			last++
		}
		*kind(&w.pending[last]) += piece
	}
}

// maxCallName bounds the id and the name that each chunk of a call repeats, which a model chooses.
const maxCallName = 128

// queueCall adds a call's arguments to the last pending chunk while that is of the same call
// and has room. A piece with no arguments is queued too, since it names the call.
func (w *ChunkWriter) queueCall(attempt int, call events.ToolCallChunk) {
	call.CallID, call.Name = text.Prefix(call.CallID, maxCallName), text.Prefix(call.Name, maxCallName)
	for rest, more := call.Arguments, true; more; more = rest != "" {
		piece := call
		piece.Arguments = text.Prefix(rest, maxChunk)
		rest = rest[len(piece.Arguments):]
		var last *events.ToolCallChunk
		if n := len(w.pending); n > 0 {
			last = w.pending[n-1].ToolCall
		}
		if last == nil || last.Index != call.Index || len(last.Arguments)+len(piece.Arguments) > maxChunk {
			w.pending = append(w.pending, events.LLMChunk{Attempt: attempt, ToolCall: &piece})
			continue
		}
		piece.Arguments = last.Arguments + piece.Arguments
		*last = piece
	}
}

// Close waits until the last chunk is stored, or its context ends. Without that wait,
// llm.response overtakes the chunk on the way to subscribers.
func (w *ChunkWriter) Close() {
	w.mu.Lock()
	if !w.sending {
		w.mu.Unlock()
		return
	}
	drained := make(chan struct{})
	w.drained = drained
	w.mu.Unlock()
	select {
	case <-drained:
	case <-w.ctx.Done():
	}
}

// appendPending takes the pending chunks, and adds their messages to msgs.
func (w *ChunkWriter) appendPending(msgs []*nats.Msg) []*nats.Msg {
	w.mu.Lock()
	chunks := w.pending
	w.pending = nil
	w.mu.Unlock()
	if w.ctx.Err() != nil {
		return msgs
	}
	if w.subject == "" {
		w.subject = chunkSubject(w.last.Ref, w.last.Sequence.Number)
	}
	for _, chunk := range chunks {
		w.last.Sequence.Chunk++
		w.last.Time, w.last.Data = time.Now().UTC(), chunk
		msg, _ := eventMsg(w.subject, w.last) // A chunk has only text and numbers, which always encode.
		msgs = append(msgs, msg)
	}
	return msgs
}

// endTurn queues the writer again if more has come meanwhile. After an error it drops the
// rest, which readers could not use after a gap. llm.response has it all.
func (w *ChunkWriter) endTurn(err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err != nil {
		w.failed, w.pending = true, nil
	}
	if len(w.pending) > 0 {
		w.runs.chunks.enqueue(w)
		return
	}
	w.sending = false
	if w.drained != nil {
		close(w.drained)
	}
}

const (
	// chunkRounds is how many rounds may be in flight: the server stores one while the next is encoded.
	// With more, chunks would wait in the server's queue, where later deltas cannot join them.
	chunkRounds = 2
	// roundWriters is the most writers in a round.
	roundWriters = 256
)

// chunkSender publishes the chunks of all of a bus's writers, which take turns. It sends them
// in rounds, and asks the server to acknowledge only the last chunk of each, which
// saves a message for each of the others. The zero value is ready.
type chunkSender struct {
	mu      sync.Mutex
	waiting []*ChunkWriter
	// running counts the goroutines that send rounds.
	running int
}

func (s *chunkSender) enqueue(w *ChunkWriter) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiting = append(s.waiting, w)
	if s.running < chunkRounds {
		s.running++
		go s.run(w.runs.streams)
	}
}

// run sends rounds until no writer waits.
func (s *chunkSender) run(streams *Streams) {
	for {
		writers := s.take()
		if len(writers) == 0 {
			return
		}
		var msgs []*nats.Msg
		for _, w := range writers {
			msgs = w.appendPending(msgs)
		}
		err := streams.publishRound(msgs)
		for _, w := range writers {
			w.endTurn(err)
		}
	}
}

// take returns the writers of the next round. If there are none, the caller no longer counts as running.
func (s *chunkSender) take() []*ChunkWriter {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := min(len(s.waiting), roundWriters)
	if n == 0 {
		s.running--
	}
	writers := slices.Clone(s.waiting[:n])
	s.waiting = slices.Delete(s.waiting, 0, n)
	return writers
}

// publishRound returns once a stream has stored the last of msgs, and so has dealt with the others.
func (s *Streams) publishRound(msgs []*nats.Msg) error {
	if len(msgs) == 0 {
		return nil
	}
	last := len(msgs) - 1
	for _, msg := range msgs[:last] {
		if err := s.nc.PublishMsg(msg); err != nil {
			return err
		}
	}
	// A retry of the last alone would hide that the others found no stream.
	_, err := s.publish(context.Background(), msgs[last], jetstream.WithRetryAttempts(0))
	return err
}

// StreamedText returns up to limit bytes of the text in the chunks that follow a run's event
// with a number. It stops at a chunk that is lost. Beside an error it returns what it had read.
func (r *Runs) StreamedText(ctx context.Context, ref events.Ref, follows, limit int) (string, error) {
	var streamed strings.Builder
	due := 1
	for rec, err := range r.records(ctx, ChunkStream, r.streams.Walk(ctx, ChunkStream, chunkSubject(ref, follows), 0)) {
		if err != nil {
			return text.Prefix(streamed.String(), limit), err
		}
		chunk, _ := rec.Event.Data.(events.LLMChunk)
		if rec.Event.Sequence.Chunk != due || streamed.Len() >= limit {
			break
		}
		streamed.WriteString(chunk.Text)
		due++
	}
	return text.Prefix(streamed.String(), limit), nil
}
