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

// The log keeps what its consumers have acknowledged, so a consumer that expires or is deleted
// would start over. [ProgressStream] therefore keeps their progress apart from them: a
// checkpoint to resume from, and a receipt for each run whose end was announced, which covers
// what lies past the checkpoint. The other queues' streams hold only what is still to do.
//
// Both are written like an acknowledgement, with no wait and no flush. Losing one can only
// repeat work, and only if the consumer is lost too.

const (
	checkpointPrefix = "keel.progress.checkpoint."
	receiptPrefix    = "keel.progress.receipt."

	checkpointEvery = 5 * time.Second
)

// ErrBeforeReceipts means that the receipts do not reach back far enough to tell.
var ErrBeforeReceipts = errors.New("it is older than the receipts")

// Watermark returns the sequence up to which a consumer has acknowledged every message that
// it was to deliver.
func Watermark(c *jetstream.ConsumerInfo) uint64 {
	if c.NumAckPending == 0 {
		return c.Delivered.Stream
	}
	return c.AckFloor.Stream
}

// Watermark returns the [Watermark] of a queue, or 0 if no worker has joined it.
func (qs *Queues) Watermark(ctx context.Context, q Queue) (uint64, error) {
	consumer, err := qs.streams.js.Consumer(ctx, q.stream, q.name)
	if errors.Is(err, jetstream.ErrConsumerNotFound) {
		return 0, nil
	}
	if err != nil {
		return 0, err
	}
	return Watermark(consumer.CachedInfo()), nil
}

// keepCheckpoints saves one every few seconds, and a last one when the consumer has finished.
func (c *Consumer) keepCheckpoints(finished <-chan struct{}) {
	ticker := time.NewTicker(checkpointEvery)
	defer ticker.Stop()
	for {
		select {
		case <-finished:
			c.checkpoint()
			return
		case <-ticker.C:
			c.checkpoint()
		}
	}
}

func (c *Consumer) checkpoint() {
	progressed := c.acked.Swap(false)
	if !progressed {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	source, err := c.queues.streams.js.Consumer(ctx, c.queue.stream, c.queue.name)
	if err != nil {
		c.acked.Store(true) // Try again at the next tick.
		return
	}
	c.queues.saveCheckpoint(c.queue, source.CachedInfo())
}

func (q Queue) checkpointSubject() string { return checkpointPrefix + safeToken(q.name) }

// saveCheckpoint records the watermark of a queue's consumer.
func (qs *Queues) saveCheckpoint(q Queue, info *jetstream.ConsumerInfo) {
	if q.stream != RunStream {
		return
	}
	watermark := max(Watermark(info), max(info.Config.OptStartSeq, 1)-1)
	_ = qs.streams.nc.Publish(q.checkpointSubject(), strconv.AppendUint(nil, watermark, 10))
}

// resumed returns the settings for a queue's new consumer, which starts after its checkpoint if it has one.
func (qs *Queues) resumed(ctx context.Context, q Queue) (jetstream.ConsumerConfig, error) {
	config := q.config()
	if q.stream != RunStream {
		return config, nil
	}
	checkpoint, err := qs.streams.Last(ctx, ProgressStream, q.checkpointSubject())
	if errors.Is(err, ErrNotFound) || errors.Is(err, ErrNoStreams) {
		return config, nil
	}
	if err != nil {
		return config, err
	}
	log, err := qs.streams.Info(ctx, RunStream)
	if err != nil {
		return config, err
	}
	// A log that was made anew, or has lost its end, uses the same sequences for other events.
	watermark, err := strconv.ParseUint(string(checkpoint.Data), 10, 64)
	if err == nil && watermark <= log.State.LastSeq && log.Created.Before(checkpoint.Time) {
		config.DeliverPolicy, config.OptStartSeq = jetstream.DeliverByStartSequencePolicy, watermark+1
	}
	return config, nil
}

// SaveReceipt records that a run's end has been announced. It does not wait, and may be lost.
func (r *Runs) SaveReceipt(ended events.Event) { _ = r.streams.nc.Publish(receiptSubject(ended), nil) }

// HasReceipt reports whether [Runs.SaveReceipt] was called for a run's end. since is a time, by
// the server's clock, before which it cannot have been. If the receipts that are kept do not
// reach back that far, it returns [ErrBeforeReceipts].
func (r *Runs) HasReceipt(ctx context.Context, ended events.Event, since time.Time) (bool, error) {
	_, err := r.streams.Last(ctx, ProgressStream, receiptSubject(ended))
	if err == nil {
		return true, nil
	}
	var oldest Msg
	if errors.Is(err, ErrNotFound) {
		oldest, err = r.streams.Next(ctx, ProgressStream, ">", 1)
	}
	if errors.Is(err, ErrNotFound) || errors.Is(err, ErrNoStreams) || err == nil && oldest.Time.After(since) {
		return false, ErrBeforeReceipts
	}
	return false, err
}

// receiptSubject has the time, since a run that was erased can start again with the same id.
func receiptSubject(ended events.Event) string {
	return receiptPrefix + naming.Digest(ended.Run, strconv.FormatInt(ended.Time.UnixNano(), 10))
}
