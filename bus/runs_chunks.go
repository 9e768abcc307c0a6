package bus

import (
	"context"
	"strings"
	"sync"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// maxChunk keeps a chunk's data inline even if JSON escapes all of it.
const maxChunk = 32 << 10

// ChunkWriter publishes the chunks of one model call. It merges what arrives
// while a publish is in flight, so a fast model never waits for the server.
type ChunkWriter struct {
	mu      sync.Mutex
	pending []events.LLMChunk
	wake    chan struct{}
	done    chan struct{}
}

// Chunks returns the writer for the chunks that follow a logged event. The caller must close
// it. After a failed publish, or once ctx ends, it drops the rest without an error.
func (r *Runs) Chunks(ctx context.Context, follows events.Event) *ChunkWriter {
	w := &ChunkWriter{wake: make(chan struct{}, 1), done: make(chan struct{})}
	go func() {
		defer close(w.done)
		e, subject := follows, chunkSubject(follows.Ref, follows.Sequence.Number)
		for range w.wake {
			for _, chunk := range w.take() {
				e.Sequence.Chunk++
				e.Time, e.Data = time.Now().UTC(), chunk
				msg, err := eventMsg(subject, e)
				if err == nil {
					_, err = r.streams.publish(ctx, msg)
				}
				if err != nil {
					return // What was stored stays a prefix of the answer, and llm.response has it all.
				}
			}
		}
	}()
	return w
}

// Write queues a chunk. It does not block, and must not be called after [ChunkWriter.Close].
func (w *ChunkWriter) Write(chunk events.LLMChunk) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.queue(chunk.Attempt, chunk.Reasoning, func(c *events.LLMChunk) *string { return &c.Reasoning })
	w.queue(chunk.Attempt, chunk.Text, func(c *events.LLMChunk) *string { return &c.Text })
	if chunk.ToolCall != nil {
		w.queueCall(chunk.Attempt, *chunk.ToolCall)
	}
	select {
	case w.wake <- struct{}{}:
	default:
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

func (w *ChunkWriter) take() []events.LLMChunk {
	w.mu.Lock()
	defer w.mu.Unlock()
	chunks := w.pending
	w.pending = nil
	return chunks
}

// Close waits until the last chunk is stored. Without that wait, llm.response
// overtakes it on the way to subscribers.
func (w *ChunkWriter) Close() {
	close(w.wake)
	<-w.done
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
