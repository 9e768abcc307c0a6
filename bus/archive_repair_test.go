package bus_test

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/bus/embedded"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/kv"
)

const anyPage, checkpointSubject = "keel.directory.page.*", "keel.directory.checkpoint"

func (a archived) reports() []bus.DamageReport {
	reports, err := a.Damage.List(a.t.Context())
	require.NoError(a.t, err)
	return reports
}

func (a archived) lastOf(stream, filter string) bus.Msg {
	msg, err := a.Streams.Last(a.t.Context(), stream, filter)
	require.NoError(a.t, err)
	return msg
}

// blank gives a subject of the directory what the embedded server's scrub leaves of a corrupt message.
func (a archived) blank(filter string) {
	_, err := a.JetStream().Publish(a.t.Context(), a.lastOf(bus.DirectoryStream, filter).Subject, bytes.Repeat([]byte{0xc1}, 32))
	require.NoError(a.t, err)
}

func (a archived) lose(filter string) {
	require.NoError(a.t, a.Streams.Purge(a.t.Context(), bus.DirectoryStream, a.lastOf(bus.DirectoryStream, filter).Subject, 0))
}

// saved copies a stream as it is now. Calling the result puts that back, as if all later writes were lost.
func (a archived) saved(stream string) (restore func()) {
	ctx := a.t.Context()
	msgs, err := keeltest.Items(a.Streams.Scan(ctx, stream, ">", 0))
	require.NoError(a.t, err)
	return func() {
		info, err := a.Streams.Info(ctx, stream)
		require.NoError(a.t, err)
		require.NoError(a.t, a.JetStream().DeleteStream(ctx, stream))
		_, err = a.JetStream().CreateStream(ctx, info.Config)
		require.NoError(a.t, err)
		for _, msg := range msgs {
			_, err := a.JetStream().PublishMsg(ctx, &nats.Msg{Subject: msg.Subject, Data: msg.Data})
			require.NoError(a.t, err)
		}
	}
}

// onEveryRepair runs a test with each way in which damage is found: at a start, and by a sealer.
func onEveryRepair(t *testing.T, test func(t *testing.T, a archived, repair func())) {
	t.Run("at a start", func(t *testing.T) {
		a := embeddedArchive(t)
		test(t, a, func() { require.NoError(t, kv.New(a.Bus).Provision(t.Context(), 1)) })
	})
	t.Run("by a sealer", func(t *testing.T) {
		a := loneArchive(t)
		test(t, a, func() {
			_, err := a.NewSealer().Pass(t.Context(), bus.SealPolicy{})
			require.NoError(t, err)
		})
	})
}

func TestADamagedDirectoryIsMadeAgain(t *testing.T) {
	for name, harm := range map[string]func(a archived, empty, older func()){
		"a corrupt page":       func(a archived, _, _ func()) { a.blank(anyPage) },
		"a lost page":          func(a archived, _, _ func()) { a.lose(anyPage) },
		"a corrupt checkpoint": func(a archived, _, _ func()) { a.blank(checkpointSubject) },
		"a lost checkpoint":    func(a archived, _, _ func()) { a.lose(checkpointSubject) },
		"all of it lost":       func(_ archived, empty, _ func()) { empty() },
		"its last writes lost": func(_ archived, _, older func()) { older() },
	} {
		t.Run(name, func(t *testing.T) {
			onEveryRepair(t, func(t *testing.T, a archived, repair func()) {
				a.LimitVolumes(1)
				empty, older, waiting := a.saved(bus.DirectoryStream), func() {}, a.writer("waiting")
				waiting.append(events.RunStarted{})
				for i := range 3 {
					a.writer(fmt.Sprint("r", i)).append(events.RunStarted{}, events.RunEnded{})
					waiting.append(events.LLMRetry{})
					a.addTurn(theSession)
					a.sealAll()
					if i == 0 {
						older = a.saved(bus.DirectoryStream)
					}
				}
				harm(a, empty, older)
				repair()

				for i := range 3 {
					assert.Len(t, a.log(fmt.Sprint("r", i)), 2)
				}
				assert.Equal(t, 3, a.turns(theSession))
				waiting.append(events.RunEnded{})
				a.sealAll()
				assert.Len(t, a.log("waiting"), 5)
				assert.Equal(t, 11, a.history())
			})
		})
	}
}

func TestNoRunStartsAgainWhileItsPageIsCorrupt(t *testing.T) {
	a := loneArchive(t)
	a.writer("r").append(events.RunStarted{}, events.RunEnded{})
	a.sealAll()
	for msg, err := range a.Streams.Walk(t.Context(), bus.DirectoryStream, anyPage, 0) {
		require.NoError(t, err)
		a.blank(msg.Subject)
	}
	_, err := a.Runs.Append(t.Context(), following(bus.Record{}, "r", events.RunStarted{}), 0)
	require.ErrorContains(t, err, "directory is damaged")
	assert.False(t, bus.Permanent(err))
	assert.Zero(t, a.held(bus.RunStream))
}

// A server that flushes each stream in its own time may keep the directory's writes, and lose the archive's.
func TestRecordsThatAPowerCutTookAreSealedAgain(t *testing.T) {
	for _, kept := range []string{"the pages", "the pages and the checkpoint"} {
		t.Run(kept, func(t *testing.T) {
			a := loneArchive(t)
			w := a.writer("r")
			w.append(events.RunStarted{})
			a.addTurn(theSession)
			a.sealAll()
			cutPower, checkpoint := a.saved(bus.ArchiveStream), a.lastOf(bus.DirectoryStream, checkpointSubject)
			w.append(events.RunEnded{})
			a.addTurn(theSession)
			a.pass()
			cutPower()
			if kept == "the pages" {
				_, err := a.JetStream().Publish(t.Context(), checkpointSubject, checkpoint.Data)
				require.NoError(t, err)
			}

			_, err := a.sealer.Pass(t.Context(), bus.SealPolicy{})
			require.ErrorContains(t, err, "directory is damaged")
			a.sealAll()
			assert.Len(t, a.log("r"), 2)
			assert.Equal(t, 2, a.turns(theSession))
		})
	}
}

func TestARunWhoseRecordIsLostDoesNotStartAgain(t *testing.T) {
	onEveryServer(t, func(t *testing.T, a archived) {
		a.writer("r").append(events.RunStarted{}, events.StepStart{})
		a.sealAll()
		require.NoError(t, a.Streams.Purge(t.Context(), bus.ArchiveStream, "keel.archive.0.run.>", 0))

		_, err := a.Runs.Append(t.Context(), following(bus.Record{}, "r", events.RunStarted{}), 0)
		require.ErrorIs(t, err, bus.ErrConflict)
		log := a.log("r")
		require.Len(t, log, 1)
		assert.Equal(t, events.TypeLogDamaged, log[0].Event.Type())
	})
}

func TestAConsumerOnAReplicaThatIsBehindHoldsTheLog(t *testing.T) {
	a := loneArchive(t)
	a.writer("r").append(events.RunStarted{}, events.RunEnded{})
	for filter, want := range map[string]bool{"": true, "keel.log.*.*.*.run.ended": true, "keel.log.*.*.*.timer.set": false} {
		nothingPending := &jetstream.ConsumerInfo{Stream: bus.RunStream, Config: jetstream.ConsumerConfig{FilterSubject: filter}, Cluster: &jetstream.ClusterInfo{}}
		holds, err := a.Holds(t.Context(), nothingPending, 2)
		require.NoError(t, err)
		assert.Equal(t, want, holds, filter)
	}
}

// On a server of the user's, nothing scrubs the store, so the operator must delete the directory.
func TestADirectoryThatFailsItsChecksumIsMadeAgain(t *testing.T) {
	for name, start := range map[string]func(t *testing.T, dir string) (*nats.Conn, func()){
		"embedded": func(t *testing.T, dir string) (*nats.Conn, func()) {
			s, err := embedded.Start(embedded.Options{Dir: dir, Sync: time.Minute})
			require.NoError(t, err)
			nc, err := s.Connect()
			require.NoError(t, err)
			return nc, func() { nc.Close(); require.NoError(t, s.Close()) }
		},
		"the user's": func(t *testing.T, dir string) (*nats.Conn, func()) {
			s, err := server.NewServer(&server.Options{JetStream: true, StoreDir: dir, DontListen: true, NoSigs: true, NoLog: true})
			require.NoError(t, err)
			s.Start()
			require.True(t, s.ReadyForConnections(keeltest.Patience))
			nc, err := nats.Connect("", nats.InProcessServer(s))
			require.NoError(t, err)
			return nc, func() { nc.Close(); s.Shutdown(); s.WaitForShutdown() }
		},
	} {
		for _, filter := range []string{anyPage, checkpointSubject} {
			t.Run(name+"/"+filter, func(t *testing.T) {
				dir := keeltest.StoreDir(t)
				open := func(damaged bool) (archived, func()) {
					nc, stop := start(t, dir)
					b, err := bus.New(nc)
					require.NoError(t, err)
					if damaged && name != "embedded" {
						require.ErrorContains(t, b.Archive.Realign(t.Context()), "delete that stream")
						require.NoError(t, b.JetStream().DeleteStream(t.Context(), bus.DirectoryStream))
					}
					require.NoError(t, b.Store.Provision(t.Context(), 1))
					return withArchive(t, b, 1), stop
				}
				a, stop := open(false)
				w := a.writer("r")
				w.append(events.RunStarted{})
				a.sealAll()
				victim := a.lastOf(bus.DirectoryStream, filter)
				stop()

				path := filepath.Join(dir, "jetstream", "$G", "streams", bus.DirectoryStream, "msgs", "1.blk")
				block, err := os.ReadFile(path)
				require.NoError(t, err)
				block[bytes.LastIndex(block, victim.Data)] ^= 1
				require.NoError(t, os.WriteFile(path, block, 0o600))

				a, stop = open(true)
				defer stop()
				assert.Equal(t, []string{"r"}, a.starts("a", "s 1"))
				w.bus = a.Bus
				w.append(events.RunEnded{})
				a.sealAll()
				assert.Len(t, a.log("r"), 2)
			})
		}
	}
}
