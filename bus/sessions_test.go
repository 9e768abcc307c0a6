package bus_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
)

func embeddedConn(t testing.TB, dir string) *nats.Conn {
	server, err := embedded.Start(embedded.Options{Dir: dir})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, server.Close()) })
	nc, err := server.Connect()
	require.NoError(t, err)
	t.Cleanup(nc.Close)
	return nc
}

func openStore(t *testing.T, dir string) archived {
	b, err := bus.New(embeddedConn(t, dir))
	require.NoError(t, err)
	require.NoError(t, b.Store.Provision(t.Context(), 1))
	return withArchive(t, b, 1)
}

// A server that starts after a kill brings back a replaced value whose successor was purged.
func TestAKillBringsBackNoReplacedValue(t *testing.T) {
	for _, removal := range []string{"trimmed", "erased"} {
		t.Run(removal, func(t *testing.T) {
			ctx, dir := t.Context(), keeltest.StoreDir(t)
			a := openStore(t, dir)
			store, other := kv.New(a.Bus), events.Ref{Agent: "a", Session: "other"}
			require.NoError(t, store.SaveHead(ctx, other, &kv.Head{}))
			var head kv.Head
			for turns := 1; turns <= 3; turns++ {
				head.Turns = turns
				require.NoError(t, store.SaveSnapshot(ctx, theSession, kv.Snapshot{Name: "latest", Tip: head.Tip}))
				require.NoError(t, store.SaveHead(ctx, theSession, &head))
			}
			wantTurns, wantSessions := []int{3}, 2
			if removal == "trimmed" {
				a.pass()
				require.NoError(t, store.SaveSnapshot(ctx, other, kv.Snapshot{Name: "keeps the block"}))
				a.pass()
			} else {
				require.NoError(t, store.EraseSession(ctx, theSession, head))
				wantTurns, wantSessions = nil, 1
			}
			require.NoError(t, store.SaveSnapshot(ctx, other, kv.Snapshot{Name: "after the server saved its state"}))

			killed := filepath.Join(keeltest.StoreDir(t), "killed")
			require.NoError(t, os.CopyFS(killed, os.DirFS(dir)))
			a = openStore(t, killed)
			store = kv.New(a.Bus)
			_, err := a.Streams.Last(ctx, sessionStream, "$KV.KEEL_SESSIONS.a.s=201.head")
			require.NoError(t, err, "the server no longer does it, so Keel need not guard against it")

			head, err = store.Head(ctx, theSession)
			require.NoError(t, err)
			assert.Equal(t, removal == "trimmed", head.Exists())
			assert.Equal(t, 3*len(wantTurns), head.Turns)
			snapshots, err := store.Snapshots(ctx, theSession)
			require.NoError(t, err)
			var turns []int
			for _, snapshot := range snapshots {
				turns = append(turns, snapshot.Turns)
			}
			assert.Equal(t, wantTurns, turns)
			sessions, err := keeltest.Items(store.Sessions(ctx, ""))
			require.NoError(t, err)
			assert.Len(t, sessions, wantSessions)
			assert.NoError(t, store.SaveHead(ctx, theSession, &head))
		})
	}
}

func TestRetentionTakesATurnThatALosingWorkerStoredAfterTheHead(t *testing.T) {
	for _, sealed := range []bool{false, true} {
		ctx, a := t.Context(), embeddedArchive(t)
		store := kv.New(a.Bus)
		var winner, loser kv.Head
		require.NoError(t, store.SaveHead(ctx, theSession, &winner, kv.Turn{ID: "t"}))
		require.NoError(t, store.SaveTurn(ctx, theSession, kv.Turn{ID: "t"}))
		require.ErrorIs(t, store.SaveHead(ctx, theSession, &loser), bus.ErrConflict)
		if sealed {
			a.sealAll()
		}

		require.NoError(t, store.ExpireSession(ctx, theSession, winner))
		require.Zero(t, a.held(sessionStream)+a.held(bus.ArchiveStream), "sealed: %v", sealed)
	}
}
