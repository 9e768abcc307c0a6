// Package backup copies all that Keel stores into one archive while runs go on, and makes a
// working store of such an archive. Begin with [Write], and then [Archive.Restore].
//
// JetStream takes a snapshot of one stream at a time, so no archive shows one moment. It need
// not: the consumers' watermarks are read first, and each stream before those that its messages
// lead to. That is a store whose workers were killed before they could acknowledge, which they
// recover from as always.
//
// Sealed runs come before all that, and nothing is trimmed until the end. So the copy of the log
// has whatever was sealed too late for theirs, and has reached every sequence that they name.
//
// A session that is deleted meanwhile may be in some copies and not in others. The manifest
// names it, and a restore deletes it again.
package backup

import (
	"archive/zip"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/kv"
)

// archiveFormat is the version of the archives that this build writes, and the newest that it reads.
const archiveFormat = 1

const (
	manifestName  = "keel-backup.json"
	snapshotEntry = ".snapshot"
	laterEntry    = ".later.jsonl"
	turnsEntry    = "turns" + laterEntry
)

const (
	triggerStream = "KV_KEEL_TRIGGERS"
	outboxStream  = "KV_KEEL_OUTBOX"
	sessionStream = "KV_KEEL_SESSIONS"
	anyOther      = ""
)

const (
	snapshotChunk = 128 << 10
	// startTimeout is for the request that begins a snapshot or a restore.
	startTimeout = 10 * time.Second
	// chunkTimeout is for one chunk of a restore. The server may store all of a stream after the last.
	chunkTimeout = 10 * time.Minute
)

// order has each stream before those that hold what follows from it, or what it refers to.
func order() []string {
	return []string{
		"KV_KEEL_DELIVERIES", triggerStream, bus.BatchStream, bus.EventStream, "KEEL_RESULTS", "KEEL_TIMERS", "KEEL_TICKETS", "KV_KEEL_WAITS", bus.PromptStream,
		sessionStream, anyOther, bus.RunStream, bus.ChunkStream, "KV_KEEL_SPECS", "OBJ_KEEL_BLOBS",
	}
}

func rank(stream string) int {
	if i := slices.Index(order(), stream); i >= 0 {
		return i
	}
	return slices.Index(order(), anyOther)
}

// ephemeral reports whether a stream is left out of archives. It says only which processes are
// alive, or how far the consumers have got, which the manifest has.
func ephemeral(stream string) bool {
	return stream == "KV_KEEL_REGISTRY" || stream == bus.LeaseStream || stream == bus.ProgressStream || stream == bus.ErasureStream
}

type manifest struct {
	Format int       `json:"format"`
	Taken  time.Time `json:"taken"`
	// LastPrompt is the inbox's sequence at the end. The later streams may name any up to it.
	LastPrompt uint64   `json:"last_prompt"`
	Streams    []stream `json:"streams"`
	// Deleted is the sessions that were being deleted while the streams were copied.
	Deleted []events.Ref `json:"deleted,omitempty"`
}

type stream struct {
	snapshot
	Consumers []consumer `json:"consumers,omitempty"`
}

// snapshot is a stream's settings and state when its snapshot began.
type snapshot struct {
	Config jetstream.StreamConfig `json:"config"`
	State  jetstream.StreamState  `json:"state"`
}

type consumer struct {
	Config jetstream.ConsumerConfig `json:"config"`
	// Watermark is the sequence up to which it had acknowledged everything.
	Watermark uint64 `json:"floor"`
}

// Summary says what an archive holds, and what restoring it did.
type Summary struct {
	Taken    time.Time `json:"taken"`
	Streams  int       `json:"streams"`
	Messages uint64    `json:"messages"`
	Bytes    int64     `json:"bytes"`
	// Paused is the triggers that a restore paused.
	Paused []string `json:"paused,omitempty"`
	// Stopped is the endpoints under notify whose earlier deliveries a restore keeps from being sent again.
	Stopped []string `json:"stopped,omitempty"`
	// Unknown is the runs with a call that was open, and that a restore keeps from running again.
	Unknown []string `json:"unknown,omitempty"`
}

func (m manifest) summary() Summary {
	sum := Summary{Taken: m.Taken, Streams: len(m.Streams)}
	for _, s := range m.Streams {
		sum.Messages, sum.Bytes = sum.Messages+s.State.Msgs, sum.Bytes+int64(s.State.Bytes)
	}
	return sum
}

// Write writes an archive to w. It holds every prompt that was acknowledged before the call.
// It returns [bus.ErrRestoring] for a store that is half restored.
func Write(ctx context.Context, b *bus.Bus, w io.Writer) (Summary, error) {
	restoring, err := b.Store.Restoring(ctx)
	if err != nil {
		return Summary{}, err
	}
	if restoring {
		return Summary{}, bus.ErrRestoring
	}
	release, err := b.Archive.Hold(ctx)
	if err != nil {
		return Summary{}, err
	}
	sum, err := write(ctx, b, zip.NewWriter(w))
	return sum, cmp.Or(err, release())
}

func write(ctx context.Context, b *bus.Bus, archive *zip.Writer) (Summary, error) {
	m := manifest{Format: archiveFormat, Taken: time.Now().UTC()}
	stopWatching, err := b.Sessions.WatchDeletes(ctx)
	if err != nil {
		return Summary{}, err
	}
	m.Streams, err = copyAll(ctx, b, archive)
	deleted, watchErr := stopWatching()
	if err := cmp.Or(err, watchErr); err != nil {
		return Summary{}, err
	}
	m.Deleted = deleted
	m.LastPrompt, err = b.Inbox.LastSequence(ctx)
	if err != nil {
		return Summary{}, err
	}
	entry, err := archive.Create(manifestName)
	if err == nil {
		err = json.NewEncoder(entry).Encode(m)
	}
	return m.summary(), cmp.Or(err, archive.Close())
}

func copyAll(ctx context.Context, b *bus.Bus, archive *zip.Writer) ([]stream, error) {
	streams, err := copySealed(ctx, b, archive)
	if err != nil {
		return nil, err
	}
	live, err := survey(ctx, b)
	if err != nil {
		return nil, err
	}
	var sessionsAt uint64
	for _, s := range live {
		name := s.Config.Name
		s.snapshot, err = copyStream(ctx, b, archive, name)
		streams = append(streams, s)
		if name == sessionStream {
			sessionsAt = s.State.LastSeq
		}
		if name == bus.RunStream && err == nil {
			err = copyTurns(ctx, b, archive, sessionsAt)
		}
		if err != nil {
			return nil, fmt.Errorf("copy %s: %w", name, err)
		}
	}
	return streams, nil
}

// copySealed copies the directory of what is sealed, and then the volumes, which by then have every
// record that it points to.
func copySealed(ctx context.Context, b *bus.Bus, archive *zip.Writer) ([]stream, error) {
	if _, err := b.Streams.Info(ctx, bus.DirectoryStream); errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil, nil // The store has format 1.
	}
	directory, err := copyStream(ctx, b, archive, bus.DirectoryStream)
	if err != nil {
		return nil, fmt.Errorf("copy %s: %w", bus.DirectoryStream, err)
	}
	volumes, err := b.Archive.Volumes(ctx)
	if err != nil {
		return nil, err
	}
	streams := []stream{{snapshot: directory}}
	for _, name := range volumes {
		volume, err := copyStream(ctx, b, archive, name)
		if errors.Is(err, jetstream.ErrStreamNotFound) { // Retention has emptied it.
			continue
		}
		if err != nil {
			return nil, fmt.Errorf("copy %s: %w", name, err)
		}
		streams = append(streams, stream{snapshot: volume})
	}
	return streams, nil
}

// survey returns the other streams to copy, in order, with their consumers' watermarks.
func survey(ctx context.Context, b *bus.Bus) ([]stream, error) {
	names, err := b.Streams.Names(ctx)
	if err != nil {
		return nil, err
	}
	names = slices.DeleteFunc(names, func(name string) bool {
		// Logins stay out: they are credentials, and an old refresh token can get the live login revoked.
		return ephemeral(name) || name == kv.LoginStream || name == bus.DirectoryStream || bus.IsVolume(name)
	})
	slices.SortStableFunc(names, func(a, b string) int { return rank(a) - rank(b) })
	var streams []stream
	for _, name := range names {
		found, err := b.JetStream().Stream(ctx, name)
		if err != nil {
			return nil, fmt.Errorf("look at %s: %w", name, err)
		}
		s := stream{snapshot: snapshot{Config: found.CachedInfo().Config}}
		if name == bus.ChunkStream && s.Config.Storage == jetstream.MemoryStorage {
			continue // A cluster does not store them either.
		}
		consumers, err := b.Streams.Consumers(ctx, name)
		if err != nil {
			return nil, fmt.Errorf("list the consumers of %s: %w", name, err)
		}
		for _, c := range consumers {
			if c.Config.Durable != "" {
				s.Consumers = append(s.Consumers, consumer{Config: c.Config, Watermark: bus.Watermark(c)})
			}
		}
		streams = append(streams, s)
	}
	return streams, nil
}

func copyStream(ctx context.Context, b *bus.Bus, archive *zip.Writer, name string) (snapshot, error) {
	entry, err := archive.CreateHeader(&zip.FileHeader{Name: name + snapshotEntry, Modified: time.Now()}) // It is compressed already.
	if err != nil {
		return snapshot{}, err
	}
	snap, err := writeSnapshot(ctx, b, name, entry)
	if err != nil || !replacesValues(snap.Config) {
		return snap, err
	}
	entry, err = archive.Create(name + laterEntry)
	if err != nil {
		return snap, err
	}
	lines := json.NewEncoder(entry)
	return snap, readSince(ctx, b, name, snap.State.LastSeq, func(msg bus.Msg) error { return lines.Encode(msg) })
}

// copyTurns adds the turns that were stored since the sessions were copied, which the log's
// latest runs follow on from. A turn never changes, so unlike a head it may be newer than the log.
func copyTurns(ctx context.Context, b *bus.Bus, archive *zip.Writer, after uint64) error {
	entry, err := archive.Create(turnsEntry)
	if err != nil {
		return err
	}
	lines := json.NewEncoder(entry)
	return readSince(ctx, b, sessionStream, after, func(msg bus.Msg) error {
		if !naming.Within(msg.Subject, "$KV.KEEL_SESSIONS.*.*.turn.*") {
			return nil
		}
		return lines.Encode(msg)
	})
}

// replacesValues reports whether a write removes an older one. A key that is written
// during such a stream's snapshot is in it with neither value, so the later writes are copied too.
func replacesValues(config jetstream.StreamConfig) bool {
	// A stream that discards per subject refuses the newer write, and a volume never reaches its limit.
	return config.MaxMsgsPerSubject > 0 && !config.DiscardNewPerSubject && !bus.IsVolume(config.Name)
}

// writeSnapshot writes a stream, without its consumers, in the server's own format. nats.go has
// no call for it.
func writeSnapshot(ctx context.Context, b *bus.Bus, stream string, w io.Writer) (snapshot, error) {
	nc := b.JetStream().Conn()
	chunks, err := nc.SubscribeSync(bus.InboxFor(nc, stream))
	if err != nil {
		return snapshot{}, err
	}
	defer func() { _ = chunks.Unsubscribe() }()
	body := fmt.Appendf(nil, `{"deliver_subject":%q,"no_consumers":true,"chunk_size":%d}`, chunks.Subject, snapshotChunk)
	snap, err := request[snapshot](ctx, nc, jetstream.DefaultAPIPrefix+"STREAM.SNAPSHOT."+stream, body, startTimeout)
	if err != nil {
		return snapshot{}, err
	}
	return snap, copyChunks(ctx, chunks, w)
}

// copyChunks writes the chunks of a snapshot, up to the empty one that ends it.
func copyChunks(ctx context.Context, chunks *nats.Subscription, w io.Writer) error {
	for {
		waiting, cancel := context.WithTimeout(ctx, time.Minute)
		chunk, err := chunks.NextMsgWithContext(waiting)
		cancel()
		if err != nil {
			return err
		}
		if len(chunk.Data) == 0 {
			if status := chunk.Header.Get("Status"); status != "" && status != "204" {
				return fmt.Errorf("the server gave up: %s", chunk.Header.Get("Description"))
			}
			return nil
		}
		if _, err := w.Write(chunk.Data); err != nil {
			return err
		}
		if chunk.Reply != "" { // Flow control: the server sends more once it has an answer.
			if err := chunk.Respond(nil); err != nil {
				return err
			}
		}
	}
}

// readSince passes on a stream's messages after a sequence, until it has caught up with the
// writers. It uses a consumer, since [bus.Streams.Walk] is too slow to catch up.
func readSince(ctx context.Context, b *bus.Bus, stream string, after uint64, take func(bus.Msg) error) error {
	const batchSize = 128
	consumer, err := b.JetStream().CreateConsumer(ctx, stream, jetstream.ConsumerConfig{
		DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: after + 1,
		AckPolicy: jetstream.AckNonePolicy, InactiveThreshold: time.Minute, MemoryStorage: true,
	})
	if err != nil {
		return err
	}
	defer func() { _ = b.JetStream().DeleteConsumer(ctx, stream, consumer.CachedInfo().Name) }() // Or it expires.
	for pending, taken := consumer.CachedInfo().NumPending, uint64(0); pending > 0; {
		batch, err := consumer.Fetch(int(min(pending, batchSize)), jetstream.FetchMaxWait(time.Second))
		if err != nil {
			return err
		}
		pending = 0
		for msg := range batch.Messages() {
			meta, err := msg.Metadata()
			if err != nil {
				return err
			}
			taken++
			if meta.Sequence.Consumer != taken {
				return errors.New("a message went missing on its way")
			}
			if err := take(bus.Msg{Subject: msg.Subject(), Header: msg.Headers(), Data: msg.Data()}); err != nil {
				return err
			}
			pending = meta.NumPending
		}
		if err := batch.Error(); err != nil {
			return err
		}
	}
	return nil
}

// request makes a request whose answer is empty, a T, or an error of JetStream's.
func request[T any](ctx context.Context, nc *nats.Conn, subject string, body []byte, timeout time.Duration) (answer T, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	reply, err := nc.RequestWithContext(ctx, subject, body)
	// The subject that a restore has just opened takes a moment to spread through a cluster.
	for pause := 10 * time.Millisecond; errors.Is(err, nats.ErrNoResponders) && pause < 2*time.Second; pause *= 2 {
		if ended := bus.Pause(ctx, pause); ended != nil {
			break
		}
		reply, err = nc.RequestWithContext(ctx, subject, body)
	}
	if err != nil || len(reply.Data) == 0 {
		return answer, err
	}
	var failure struct{ Error *jetstream.APIError }
	if err := json.Unmarshal(reply.Data, &failure); err != nil {
		return answer, fmt.Errorf("the server answered %s", reply.Data)
	}
	if failure.Error != nil {
		return answer, failure.Error
	}
	err = json.Unmarshal(reply.Data, &answer)
	return answer, err
}
