package backup

import (
	"archive/zip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nats.go/micro"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/kv"
)

var (
	// ErrHasData means that a restore would overwrite something.
	ErrHasData = errors.New("the store has data, and a restore overwrites none")
	// ErrInUse means that a runtime would work on a store that is half restored.
	ErrInUse = errors.New("a runtime is running on the store")
)

// Archive is a backup that has been read through, and found whole.
type Archive struct {
	files    fs.FS
	manifest manifest
}

// Open checks an archive against its checksums and its manifest. It returns [bus.ErrNewerFormat]
// for one that a later Keel wrote. r must stay open while the archive is in use.
func Open(r io.ReaderAt, size int64) (*Archive, error) {
	files, err := zip.NewReader(r, size)
	if err != nil {
		return nil, errors.New("it is not an archive of kctl backup's, or is cut short")
	}
	a := &Archive{files: files}
	raw, err := fs.ReadFile(files, manifestName)
	if err == nil {
		err = json.Unmarshal(raw, &a.manifest)
	}
	switch {
	case a.manifest.Format > archiveFormat: // Whether or not the rest could be read.
		return nil, fmt.Errorf("it has format %d, which was %w", a.manifest.Format, bus.ErrNewerFormat)
	case err != nil:
		return nil, fmt.Errorf("it is not an archive of kctl backup's, or is damaged: %w", err)
	case len(a.manifest.Streams) == 0:
		return nil, errors.New("it holds no streams")
	}
	for _, s := range a.manifest.Streams {
		name := s.Config.Name
		if !bus.IsKeelStream(name) {
			return nil, fmt.Errorf("it holds the stream %q, which is not Keel's", name)
		}
		if err := bus.CheckFormatMark(s.Config.Metadata[bus.FormatKey]); err != nil {
			return nil, err
		}
		err := a.read(name+snapshotEntry, discard)
		if err == nil && replacesValues(s.Config) {
			err = a.read(name+laterEntry, discard)
		}
		if err != nil {
			return nil, fmt.Errorf("its copy of %s is damaged: %w", name, err)
		}
	}
	if err := a.read(turnsEntry, discard); err != nil {
		return nil, fmt.Errorf("its copy of the latest turns is damaged: %w", err)
	}
	return a, nil
}

// Summary says what the archive holds.
func (a *Archive) Summary() Summary { return a.manifest.summary() }

func (a *Archive) read(entry string, use func(io.Reader) error) error {
	f, err := a.files.Open(entry)
	if err != nil {
		return err
	}
	return errors.Join(use(f), f.Close())
}

func discard(r io.Reader) error {
	_, err := io.Copy(io.Discard, r)
	return err
}

// Restore fills an empty store from the archive, or returns [ErrHasData] or [ErrInUse]. With
// replicas at 0, each stream has as many as it had, or one on a lone server. After a failure it
// empties the store again.
func (a *Archive) Restore(ctx context.Context, b *bus.Bus, replicas int) (Summary, error) {
	if replicas == 0 && b.JetStream().Conn().ConnectedClusterName() == "" {
		replicas = 1
	}
	if err := checkTarget(ctx, b, replicas); err != nil {
		return Summary{}, err
	}
	// No runtime starts while the mark is there, so a restore that is killed does no harm.
	if err := b.Store.EnsureStream(ctx, jetstream.StreamConfig{Name: bus.RestoreStream, Subjects: []string{"keel.restore"}, Replicas: a.replicas(replicas)}); err != nil {
		return Summary{}, bus.WithFix(err)
	}
	sum, err := a.fill(ctx, b, replicas)
	ctx = context.WithoutCancel(ctx)
	if err != nil {
		err = bus.WithFix(err)
		if wipeErr := wipe(ctx, b); wipeErr != nil {
			return Summary{}, err // The mark stays, so no runtime starts on what is left.
		}
	}
	return sum, errors.Join(err, b.JetStream().DeleteStream(ctx, bus.RestoreStream))
}

func (a *Archive) replicas(chosen int) int {
	if chosen > 0 {
		return chosen
	}
	return a.manifest.Streams[0].Config.Replicas
}

func checkTarget(ctx context.Context, b *bus.Bus, replicas int) error {
	if err := b.Store.CheckServer(ctx, replicas); err != nil {
		return err
	}
	names, err := b.Streams.Names(ctx)
	if err != nil {
		return err
	}
	for _, name := range names {
		// A runtime that did no work has written these, and a broken restore any.
		if ephemeral(name) || name == kv.LoginStream || name == triggerStream || name == outboxStream || name == bus.KeyStream || name == bus.DirectoryStream || slices.Contains(names, bus.RestoreStream) {
			continue
		}
		found, err := b.JetStream().Stream(ctx, name)
		if err != nil {
			return fmt.Errorf("look at %s: %w", name, err)
		}
		if n := found.CachedInfo().State.Msgs; n > 0 {
			return fmt.Errorf("%w (messages in %s: %d)", ErrHasData, name, n)
		}
	}
	if _, err := b.JetStream().Conn().Request(micro.APIPrefix+".PING.keel", nil, 2*time.Second); err == nil {
		return ErrInUse
	}
	return nil
}

// wipe deletes every stream but the mark.
func wipe(ctx context.Context, b *bus.Bus) error {
	names, err := b.Streams.Names(ctx)
	for _, name := range names {
		if name != bus.RestoreStream {
			err = errors.Join(err, b.JetStream().DeleteStream(ctx, name))
		}
	}
	return err
}

func (a *Archive) fill(ctx context.Context, b *bus.Bus, replicas int) (sum Summary, err error) {
	if err := wipe(ctx, b); err != nil {
		return sum, err
	}
	for _, s := range a.manifest.Streams {
		if replicas > 0 && replicas != s.Config.Replicas {
			s.Config.Replicas, s.Config.Placement = replicas, nil
		}
		if s.Config.Name == bus.ChunkStream && s.Config.Replicas > 1 {
			continue // A cluster keeps them in memory, and a runtime creates their stream.
		}
		if err := a.restoreStream(ctx, b, s); err != nil {
			return sum, fmt.Errorf("restore %s: %w", s.Config.Name, err)
		}
	}
	sum = a.Summary()
	if err := b.Archive.Restored(ctx); err != nil {
		return sum, err
	}
	if err := skipPrompts(ctx, b, a.manifest.LastPrompt); err != nil {
		return sum, err
	}
	if err := deleteAgain(ctx, b, a.manifest.Deleted); err != nil {
		return sum, err
	}
	sum.Paused, err = pauseTriggers(ctx, b)
	if err != nil {
		return sum, err
	}
	sum.Unknown, err = claimOpenCalls(ctx, b)
	if err != nil {
		return sum, err
	}
	sum.Stopped, err = stopDeliveries(ctx, b)
	return sum, err
}

// deleteAgain removes what the copies have of the sessions that were deleted during the backup.
func deleteAgain(ctx context.Context, b *bus.Bus, sessions []events.Ref) error {
	client, err := keel.New(b.JetStream().Conn())
	if err != nil {
		return err
	}
	for _, ref := range sessions {
		err := client.For(ref.Owner.Caller()).DeleteSession(ctx, ref.Agent, ref.Session)
		// A sub-agent's session is busy if the copy of its parent has not ended, and so needs it.
		if err != nil && !errors.Is(err, keel.ErrUnknownSession) && !errors.Is(err, keel.ErrBusy) {
			return fmt.Errorf("delete a session that was deleted during the backup: %w", err)
		}
	}
	return nil
}

func (a *Archive) restoreStream(ctx context.Context, b *bus.Bus, s stream) error {
	name := s.Config.Name
	err := a.read(name+snapshotEntry, func(r io.Reader) error { return restoreSnapshot(ctx, b, s.snapshot, r) })
	if err == nil {
		err = awaitReplicas(ctx, b, name)
	}
	if err == nil && replacesValues(s.Config) {
		err = a.rewrite(ctx, b, name+laterEntry)
	}
	if err == nil && name == sessionStream {
		err = a.rewrite(ctx, b, turnsEntry)
	}
	for _, c := range s.Consumers {
		if s.Config.Retention != jetstream.WorkQueuePolicy { // A work queue holds only what is still to do.
			c.Config.DeliverPolicy, c.Config.OptStartSeq, c.Config.OptStartTime = jetstream.DeliverByStartSequencePolicy, c.Watermark+1, nil
		}
		c.Config.Replicas = 0
		if err == nil {
			_, err = b.JetStream().CreateOrUpdateConsumer(ctx, name, c.Config)
		}
	}
	return err
}

// restoreSnapshot creates a stream from what [writeSnapshot] wrote.
func restoreSnapshot(ctx context.Context, b *bus.Bus, snap snapshot, r io.Reader) error {
	snap.Config = bus.Reopened(snap.Config) // The store may have been full when it was backed up.
	body, err := json.Marshal(snap)
	if err != nil {
		return err
	}
	type accepted struct {
		Subject string `json:"deliver_subject"`
	}
	nc := b.JetStream().Conn()
	to, err := request[accepted](ctx, nc, jetstream.DefaultAPIPrefix+"STREAM.RESTORE."+snap.Config.Name, body, startTimeout)
	if err != nil {
		return err
	}
	for chunk := make([]byte, snapshotChunk); ; {
		n, err := io.ReadFull(r, chunk)
		if err != nil && !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
			return err
		}
		_, err = request[struct{}](ctx, nc, to.Subject, chunk[:n], chunkTimeout)
		if err != nil || n == 0 { // An empty chunk ends it.
			return err
		}
	}
}

// rewrite stores the messages of an entry, without the guards and batches that they first had.
func (a *Archive) rewrite(ctx context.Context, b *bus.Bus, entry string) error {
	return a.read(entry, func(r io.Reader) error {
		for lines := json.NewDecoder(r); lines.More(); {
			var msg bus.Msg
			if err := lines.Decode(&msg); err != nil {
				return err
			}
			maps.DeleteFunc(msg.Header, func(name string, _ []string) bool {
				return strings.HasPrefix(name, "Nats-Expected-") || strings.HasPrefix(name, "Nats-Batch-")
			})
			if _, err := b.JetStream().PublishMsg(ctx, &nats.Msg{Subject: msg.Subject, Header: msg.Header, Data: msg.Data}); err != nil {
				return err
			}
		}
		return nil
	})
}

// awaitReplicas waits until a restored stream has spread from its leader.
func awaitReplicas(ctx context.Context, b *bus.Bus, name string) error {
	for {
		found, err := b.JetStream().Stream(ctx, name)
		if unready, _ := bus.Unready(err); err != nil && !unready {
			return err
		}
		if err == nil {
			cluster := found.CachedInfo().Cluster
			behind := func(peer *jetstream.PeerInfo) bool { return !peer.Current && !peer.Offline }
			if cluster == nil || cluster.Leader != "" && !slices.ContainsFunc(cluster.Replicas, behind) {
				return nil
			}
		}
		if err := bus.Pause(ctx, 50*time.Millisecond); err != nil {
			return err
		}
	}
}

// skipPrompts uses up the inbox's sequences to a given one, so that no new prompt is taken for one
// that a session or a run already names. No worker may be running.
func skipPrompts(ctx context.Context, b *bus.Bus, upTo uint64) error {
	const filler = "keel.prompt.=skipped"
	inbox, err := b.JetStream().Stream(ctx, bus.PromptStream)
	if err != nil {
		return err
	}
	for last := inbox.CachedInfo().State.LastSeq; last < upTo; {
		ack, err := b.JetStream().Publish(ctx, filler, nil)
		if err != nil {
			return fmt.Errorf("skip the sequences of lost prompts: %w", err)
		}
		last = ack.Sequence
	}
	return inbox.Purge(ctx, jetstream.WithPurgeSubject(filler))
}
