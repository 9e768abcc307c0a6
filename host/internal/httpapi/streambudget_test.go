package httpapi_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/host/internal/httpapi"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestStalledReadersAreDroppedWhenMemoryIsShort(t *testing.T) {
	// The sockets' buffers cannot hold an answer of this size, and the budget holds five.
	const size, fit, stalled = 1 << 20, 5, 8
	httpapi.LimitStreamMemory(t, 16<<20)
	// The budget is the process's, so this test must not run beside others that stall.
	r := newRig(struct{ testing.TB }{t}, host.Options{}, func(_ keeltest.Request, reply *keeltest.Reply) {
		reply.Text(strings.Repeat("x", size))
		reply.Finish("stop")
	})
	r.useSmallSocketBuffers()
	run := r.prompt("go")
	require.Len(t, r.stream(eventsOf(run)+"?types=step.end").rest(), 1)

	// Each returns with the answer's first bytes, so the last ones had to wait for others to be dropped.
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

// useSmallSocketBuffers moves the rig to connections that a few hundred KiB fill, where by default it takes megabytes.
func (r *rig) useSmallSocketBuffers() {
	const buffer = 64 << 10
	server := httptest.NewUnstartedServer(r.host.Handler())
	server.Config.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		assert.NoError(r.t, conn.(*net.TCPConn).SetWriteBuffer(buffer))
		return ctx
	}
	server.Start()
	r.t.Cleanup(func() { server.CloseClientConnections(); server.Close() })
	r.url = server.URL
	r.http.Transport = &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return conn, conn.(*net.TCPConn).SetReadBuffer(buffer)
		},
	}
}
