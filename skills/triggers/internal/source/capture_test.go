package source

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
)

func TestPatternsAgreeWithTheServer(t *testing.T) {
	patterns := strings.Fields("a b * > a.b a.* *.b a.> *.> *.* a.b.c a.*.c a.b.* *.b.> b.*.*")
	for _, a := range patterns {
		for _, b := range patterns {
			assert.Equal(t, server.SubjectsCollide(a, b), naming.Overlap(a, b), "%s and %s", a, b)
			assert.Equal(t, server.SubjectMatchesFilter(a, b), naming.Within(a, b), "%s in %s", a, b)
			for _, c := range patterns {
				apart := disjoint([]string{a, b, c})
				for _, given := range []string{a, b, c} {
					holders := slices.DeleteFunc(slices.Clone(apart), func(p string) bool { return !naming.Overlap(given, p) })
					assert.True(t, len(holders) == 1 && naming.Within(given, holders[0]), "%s in %v", given, apart)
				}
			}
		}
	}
}

func TestReadersThatAttachAtOnceAreAllCapturedEvenWithNoLease(t *testing.T) {
	ctx := keeltest.Context(t)
	b, err := bus.New(keeltest.Server(t).Connect(t)) // Nothing has created the stream of leases.
	require.NoError(t, err)
	_, err = eventStream(ctx, b, 1)
	require.NoError(t, err)
	want := []string{idleSubject}
	for round := range 10 {
		var attaching sync.WaitGroup
		for i := range 4 {
			name := fmt.Sprintf("r%d-%d", round, i)
			want = append(want, name)
			attaching.Go(func() {
				_, err := Attach(ctx, b, name, kv.Position{Stream: bus.EventStream, Pattern: name})
				assert.NoError(t, err)
			})
		}
		attaching.Wait()
		info, err := b.Streams.Info(ctx, bus.EventStream)
		require.NoError(t, err)
		require.ElementsMatch(t, want, info.Config.Subjects)
	}
}
