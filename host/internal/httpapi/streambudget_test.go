package httpapi_test

import (
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestStalledReadersAreDroppedWhenMemoryIsShort(t *testing.T) {
	keeltest.Heavy(t)
	// No socket's buffers hold an answer of this size, and the budget holds five.
	const size, fit, stalled = 12 << 20, 5, 8
	// The budget is the process's, so this test must not run beside others that stall.
	r := newRig(struct{ testing.TB }{t}, host.Options{}, func(_ keeltest.Request, reply *keeltest.Reply) {
		for range size >> 20 {
			reply.Text(strings.Repeat("x", 1<<20))
		}
		reply.Finish("stop")
	})
	run := r.prompt("go")
	require.Len(t, r.stream(eventsOf(run)+"?types=step.end").rest(), 1)

	// Each returns with the answer's first bytes, so the last ones had to make room.
	var readers []*reader
	for range stalled {
		readers = append(readers, r.stream(eventsOf(run)+"?types="+string(events.TypeLLMResponse)))
		_, err := readers[len(readers)-1].lines.Peek(1)
		require.NoError(t, err)
	}
	whole := func(s *reader) bool {
		n, _ := io.Copy(io.Discard, s.lines)
		return n > size
	}
	assert.True(t, whole(r.stream(eventsOf(run)+"?types=llm.response")), "a reader that reads is served")
	held := 0
	for _, s := range readers {
		if whole(s) {
			held++
		}
	}
	assert.LessOrEqual(t, held, fit)
}
