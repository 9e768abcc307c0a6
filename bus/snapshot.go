package bus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	snapshotChunk = 128 << 10
	// snapshotPatience is for one chunk. The server may store all of a stream after the last.
	snapshotPatience = 10 * time.Minute
)

// Snapshot is a stream as it stood when its snapshot began.
type Snapshot struct {
	Config jetstream.StreamConfig `json:"config"`
	State  jetstream.StreamState  `json:"state"`
}

// WriteSnapshot writes a stream, without its consumers, in the server's own format.
// nats.go has no call for it.
func (st Store) WriteSnapshot(ctx context.Context, stream string, w io.Writer) (Snapshot, error) {
	chunks, err := st.bus.nc.SubscribeSync(st.bus.nc.NewInbox())
	if err != nil {
		return Snapshot{}, err
	}
	defer func() { _ = chunks.Unsubscribe() }()
	request := fmt.Appendf(nil, `{"deliver_subject":%q,"no_consumers":true,"chunk_size":%d}`, chunks.Subject, snapshotChunk)
	snapshot, err := exchange[Snapshot](ctx, st.bus, jetstream.DefaultAPIPrefix+"STREAM.SNAPSHOT."+stream, request, 2*requestTimeout)
	for err == nil {
		var chunk *nats.Msg
		waiting, cancel := context.WithTimeout(ctx, time.Minute)
		chunk, err = chunks.NextMsgWithContext(waiting)
		cancel()
		switch {
		case err != nil:
		case len(chunk.Data) > 0:
			if _, err = w.Write(chunk.Data); err == nil && chunk.Reply != "" {
				err = chunk.Respond(nil)
			}
		case chunk.Header.Get("Status") == "", chunk.Header.Get("Status") == "204":
			return snapshot, nil
		default:
			err = fmt.Errorf("the server gave up: %s", chunk.Header.Get("Description"))
		}
	}
	return Snapshot{}, err
}

// RestoreSnapshot creates a stream of what [Store.WriteSnapshot] wrote.
func (st Store) RestoreSnapshot(ctx context.Context, snapshot Snapshot, r io.Reader) error {
	if refusing(snapshot.Config) {
		snapshot.Config = withDoor(snapshot.Config, false)
	}
	request, err := json.Marshal(snapshot)
	if err != nil {
		return err
	}
	type accepted struct {
		Subject string `json:"deliver_subject"`
	}
	to, err := exchange[accepted](ctx, st.bus, jetstream.DefaultAPIPrefix+"STREAM.RESTORE."+snapshot.Config.Name, request, 2*requestTimeout)
	// An empty chunk ends it.
	for chunk, n := make([]byte, snapshotChunk), 1; err == nil && n > 0; {
		if n, err = io.ReadFull(r, chunk); err == nil || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			_, err = exchange[struct{}](ctx, st.bus, to.Subject, chunk[:n], snapshotPatience)
		}
	}
	return err
}

// exchange makes a request whose answer is empty, a T, or an error of JetStream's.
func exchange[T any](ctx context.Context, b *Bus, subject string, body []byte, patience time.Duration) (answer T, err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	reply, err := b.nc.RequestWithContext(ctx, subject, body)
	// The subject that a restore has just opened takes a moment to spread through a cluster.
	for pause := 10 * time.Millisecond; errors.Is(err, nats.ErrNoResponders) && pause < 2*time.Second && Pause(ctx, pause) == nil; pause *= 2 {
		reply, err = b.nc.RequestWithContext(ctx, subject, body)
	}
	if err != nil || len(reply.Data) == 0 {
		return answer, err
	}
	var verdict struct{ Error *jetstream.APIError }
	if json.Unmarshal(reply.Data, &verdict) != nil {
		return answer, fmt.Errorf("the server answered %s", reply.Data)
	}
	if verdict.Error != nil {
		return answer, verdict.Error
	}
	err = json.Unmarshal(reply.Data, &answer)
	return answer, err
}

// Since passes on a stream's messages after a sequence, until it has caught up
// with the writers. A walk is too slow for that.
func (st Store) Since(ctx context.Context, stream string, after uint64, take func(Msg) error) error {
	const batchSize = 128
	consumer, err := st.bus.js.CreateConsumer(ctx, stream, jetstream.ConsumerConfig{
		DeliverPolicy: jetstream.DeliverByStartSequencePolicy, OptStartSeq: after + 1,
		AckPolicy: jetstream.AckNonePolicy, InactiveThreshold: time.Minute, MemoryStorage: true,
	})
	if err != nil {
		return err
	}
	defer func() { _ = st.bus.js.DeleteConsumer(ctx, stream, consumer.CachedInfo().Name) }() // Or it expires.
	for pending, taken := consumer.CachedInfo().NumPending, uint64(0); pending > 0; {
		batch, err := consumer.Fetch(int(min(pending, batchSize)), jetstream.FetchMaxWait(pullExpiry))
		if err != nil {
			return err
		}
		pending = 0
		for msg := range batch.Messages() {
			meta, err := msg.Metadata()
			if taken++; err == nil && meta.Sequence.Consumer != taken {
				err = errors.New("a message went missing on its way")
			}
			if err == nil {
				pending, err = meta.NumPending, take(Msg{Subject: msg.Subject(), Header: msg.Headers(), Data: msg.Data()})
			}
			if err != nil {
				return err
			}
		}
		if err := batch.Error(); err != nil {
			return err
		}
	}
	return nil
}

// Rewrite stores a message that was read from a stream, without the guards that it first had.
func (st Store) Rewrite(ctx context.Context, msg Msg) error {
	for name := range msg.Header {
		if strings.HasPrefix(name, "Nats-Expected-") || strings.HasPrefix(name, "Nats-Batch-") {
			delete(msg.Header, name)
		}
	}
	_, err := st.bus.publish(ctx, &nats.Msg{Subject: msg.Subject, Header: msg.Header, Data: msg.Data})
	return err
}
