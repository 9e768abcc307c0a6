package bus

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
)

// The log keeps what its consumers have acknowledged, so one that expires or is deleted
// would start over. KEEL_PROGRESS keeps their progress apart from them: a checkpoint to
// resume from, and a receipt for each run whose end was announced, which covers what lies
// past the checkpoint. The other queues' streams hold only what is still to do.
//
// Both are written like an acknowledgement, with no wait and no flush. To lose one
// can only repeat work, and only if the consumer is lost too.

const (
	// ProgressStream holds the checkpoints and the receipts.
	ProgressStream   = "KEEL_PROGRESS"
	checkpointPrefix = "keel.progress.checkpoint."
	receiptPrefix    = "keel.progress.receipt."

	checkpointEvery = 5 * time.Second
)

// ErrBeforeReceipts means that the receipts do not reach back far enough to tell.
var ErrBeforeReceipts = errors.New("it is older than the receipts")

func progressConfig(replicas int) jetstream.StreamConfig {
	config := jetstream.StreamConfig{
		Name:        ProgressStream,
		Description: "How far the consumers of the log have got",
		Subjects:    []string{"keel.progress.>"},
		AllowDirect: true,
		MaxMsgs:     20_000,
		Replicas:    replicas,
	}
	if replicas <= 1 { // Only a lone stream can opt out of flushes.
		config.PersistMode = jetstream.AsyncPersistMode
	}
	return config
}

func (q Queue) checkpointSubject() string { return checkpointPrefix + safeToken(q.name) }

// saveCheckpoint records the sequence up to which a queue's consumer has no more to deliver.
func (qs Queues) saveCheckpoint(q Queue, info *jetstream.ConsumerInfo) {
	if q.stream != runStream {
		return
	}
	floor := max(Floor(info), max(info.Config.OptStartSeq, 1)-1)
	_ = qs.bus.nc.Publish(q.checkpointSubject(), strconv.AppendUint(nil, floor, 10))
}

// resumed returns the settings for a queue's new consumer, which starts after its checkpoint if it has one.
func (qs Queues) resumed(ctx context.Context, q Queue) (jetstream.ConsumerConfig, error) {
	config := q.config()
	if q.stream != runStream {
		return config, nil
	}
	checkpoint, err := qs.bus.Last(ctx, ProgressStream, q.checkpointSubject())
	if errors.Is(err, ErrNotFound) || errors.Is(err, ErrNoStreams) {
		return config, nil
	}
	if err != nil {
		return config, err
	}
	log, err := qs.bus.Runs.Info(ctx)
	if err != nil {
		return config, err
	}
	// A log that was made anew, or has lost its end, uses the same sequences for other events.
	floor, err := strconv.ParseUint(string(checkpoint.Data), 10, 64)
	if err == nil && floor <= log.State.LastSeq && log.Created.Before(checkpoint.Time) {
		config.DeliverPolicy, config.OptStartSeq = jetstream.DeliverByStartSequencePolicy, floor+1
	}
	return config, nil
}

// receiptSubject has the time, since a run that was erased can start again with the same id.
func receiptSubject(ended events.Event) string {
	return receiptPrefix + naming.Digest(ended.Run, strconv.FormatInt(ended.Time.UnixNano(), 10))
}

// SaveReceipt records that a run's end has been announced.
func (r Runs) SaveReceipt(ended events.Event) { _ = r.bus.nc.Publish(receiptSubject(ended), nil) }

// HasReceipt reports whether [Runs.SaveReceipt] was called for a run's end, which was not
// before since by the server's clock. It may return [ErrBeforeReceipts].
func (r Runs) HasReceipt(ctx context.Context, ended events.Event, since time.Time) (bool, error) {
	_, err := r.bus.Last(ctx, ProgressStream, receiptSubject(ended))
	if err == nil {
		return true, nil
	}
	var oldest Msg
	if errors.Is(err, ErrNotFound) {
		oldest, err = r.bus.next(ctx, ProgressStream, ">", 1)
	}
	if errors.Is(err, ErrNotFound) || errors.Is(err, ErrNoStreams) || err == nil && oldest.Time.After(since) {
		return false, ErrBeforeReceipts
	}
	return false, err
}
