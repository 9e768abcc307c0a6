package bus

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bus/internal/inproc"
)

// A store that fills up could not finish the runs under way. So before it does, Keel closes
// the inbox to new prompts. A limit on the stream would do that, but setting one drops the
// prompts that are over it. Instead the stream gives up its subjects, and workers answer
// publishers in its place.

// ErrFull means that the store takes no new prompts until space is freed.
var ErrFull = errors.New("the store is full, and takes no new prompts; delete sessions, set retention, free some of its disk, or raise --max-store")

const (
	// bypassPrefix replaces [promptPrefix] in a closed inbox's subjects. The stream maps it
	// back, so that workers can still route the prompts that were accepted before.
	bypassPrefix = "keel.full."
	// closedForDisk is in the metadata of an inbox that the embedded server's process has closed.
	// No other process sees that disk, so no other may open the inbox again.
	closedForDisk = "keel.closed_for_disk"
)

// Usage is how full the store is, in bytes as the account counts them.
type Usage struct {
	Used int64 `json:"used"`
	// Limit is 0 if none is known.
	Limit int64 `json:"limit"`
	// Refusing says that new prompts are refused with [ErrFull].
	Refusing bool `json:"refusing"`
}

// full closes the inbox at 90%, which leaves a tenth to the runs under way. It opens again only
// at 85%, so that it does not flap.
func (u Usage) full() bool {
	if u.Refusing {
		return u.Limit > 0 && u.Used > u.Limit/100*85
	}
	return u.Limit > 0 && u.Used > u.Limit/100*90
}

// LowestLimit returns the lower of two limits, where one under 1 means no limit.
func LowestLimit(a, b int64) int64 {
	if a <= 0 || b <= 0 {
		return max(a, b, 0)
	}
	return min(a, b)
}

// DiskLimit returns the most that a store should hold: three quarters of what it has and what its disk can spare.
func DiskLimit(used, spare int64) int64 { return max((used+spare)/4*3, 1) }

// Usage returns how full the store is. The limit is the lowest of the account's, that of
// [WithMaxStore], and the [DiskLimit] of an embedded server.
func (st *Store) Usage(ctx context.Context) (Usage, error) {
	usage, _, err := st.usageAndInbox(ctx)
	return usage, err
}

func (st *Store) usageAndInbox(ctx context.Context) (Usage, *jetstream.StreamInfo, error) {
	inbox, err := st.streams.Info(ctx, PromptStream)
	if err != nil {
		return Usage{}, nil, err
	}
	usage, err := st.accountUsage(ctx, inbox.Config.Replicas)
	usage.Refusing = isClosed(inbox.Config)
	return usage, inbox, err
}

func (st *Store) accountUsage(ctx context.Context, replicas int) (Usage, error) {
	account, err := st.streams.js.AccountInfo(ctx)
	if err != nil {
		return Usage{}, err
	}
	tier, tiered := account.Tiers[fmt.Sprint("R", replicas)]
	if tiered {
		tier.Limits.MaxStore *= int64(replicas)
	} else {
		tier = account.Tier
	}
	usage := Usage{Used: int64(tier.Store), Limit: LowestLimit(tier.Limits.MaxStore, st.maxStore)}
	if st.streams.embedded != nil {
		usage.Limit = LowestLimit(usage.Limit, DiskLimit(usage.Used, st.streams.embedded.Disk.Spare()))
	}
	return usage, nil
}

// Reopened returns a stream's settings as they are while the store has capacity. It changes
// only those of an inbox that is closed.
func Reopened(config jetstream.StreamConfig) jetstream.StreamConfig {
	if !isClosed(config) {
		return config
	}
	return setClosed(config, false)
}

func isClosed(inbox jetstream.StreamConfig) bool {
	return slices.Contains(inbox.Subjects, bypassPrefix+">")
}

// setClosed returns the inbox's config, closed to new prompts or open.
func setClosed(inbox jetstream.StreamConfig, closed bool) jetstream.StreamConfig {
	from, to := bypassPrefix+">", promptPrefix+">"
	inbox.SubjectTransform = nil
	if closed {
		inbox.SubjectTransform = &jetstream.SubjectTransformConfig{Source: from, Destination: to}
		from, to = to, from
	}
	inbox.Subjects = slices.Clone(inbox.Subjects)
	if i := slices.Index(inbox.Subjects, from); i >= 0 {
		inbox.Subjects[i] = to
	}
	return inbox
}

// inboxClosed is false if the server does not answer.
func inboxClosed(ctx context.Context, streams *Streams) bool {
	inbox, err := streams.Info(ctx, PromptStream)
	return err == nil && isClosed(inbox.Config)
}

// WatchCapacity closes the inbox while the store is nearly full, and opens it again, until ctx
// ends. It returns after a first check, and wait returns once it has stopped.
func (st *Store) WatchCapacity(ctx context.Context, log *slog.Logger) (wait func()) {
	w, done := &capacityWatcher{ctx: ctx, store: st, embedded: st.streams.embedded, log: log}, make(chan struct{})
	pause := w.check(true)
	if w.embedded != nil {
		w.embedded.OnAdmit(w.admit)
	}
	go func() {
		defer close(done)
		for {
			if err := Pause(ctx, pause); err != nil {
				break
			}
			pause = w.check(false)
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		w.stopRefusing()
	}()
	return func() { <-done }
}

type capacityWatcher struct {
	ctx      context.Context
	store    *Store
	embedded *inproc.Link
	log      *slog.Logger
	forecast forecast

	// mu is held throughout a check.
	mu sync.Mutex
	// refusal answers publishers while the inbox is closed.
	refusal *nats.Subscription
}

// admit checks at once if some more bytes would overrun the embedded server's disk. Senders
// can fill a small disk between two regular checks.
func (w *capacityWatcher) admit(bytes int64) (sent func()) {
	need, open := w.forecast.begin(bytes)
	if open && need > w.embedded.Disk.Spare() {
		w.check(false)
	}
	return func() { w.forecast.end(bytes) }
}

// check opens or closes the inbox, and returns how soon to check again.
func (w *capacityWatcher) check(first bool) time.Duration {
	const ample = 1 << 30
	w.mu.Lock()
	defer w.mu.Unlock()
	usage, inbox, err := w.store.usageAndInbox(w.ctx)
	if err == nil {
		usage.Refusing, err = w.openOrClose(usage, inbox, first)
	}
	if err != nil {
		w.log.Debug("cannot check the store's capacity", "error", err)
		return time.Second
	}
	if usage.Refusing {
		w.startRefusing()
	} else {
		w.stopRefusing()
	}
	w.forecast.setOpen(!usage.Refusing)
	switch {
	case usage.Refusing, usage.Limit > 0 && usage.Limit-usage.Used <= ample:
		return 200 * time.Millisecond
	case w.embedded != nil:
		return time.Second // Between checks the forecast only grows.
	}
	return 5 * time.Second
}

// openOrClose reports whether the inbox is closed afterwards. A process that knows of no limit,
// or cannot see the disk, decides only at its first check. Otherwise it would keep opening an
// inbox that another process has closed.
func (w *capacityWatcher) openOrClose(usage Usage, inbox *jetstream.StreamInfo, first bool) (closed bool, err error) {
	closed = usage.full()
	informed := usage.Limit > 0 && inbox.Config.Metadata[closedForDisk] == ""
	if w.embedded != nil {
		long, err := w.store.streams.Info(w.ctx, LongRunStream)
		if err != nil {
			return usage.Refusing, err
		}
		need := w.forecast.setStored(inbox.State, long.State.Msgs, time.Now())
		if usage.Refusing {
			need += need / 4 // A margin, so that the inbox does not flap.
		}
		closed = closed || need > w.embedded.Disk.Spare()
		informed = true
	}
	if closed == usage.Refusing || !first && !informed {
		return usage.Refusing, nil
	}
	err = w.store.UpdateStream(w.ctx, PromptStream, func(config *jetstream.StreamConfig) (bool, error) {
		if isClosed(*config) == closed {
			return false, nil // Another process has just done it.
		}
		*config = setClosed(*config, closed)
		config.Metadata = maps.Collect(maps.All(config.Metadata))
		delete(config.Metadata, closedForDisk)
		if closed && w.embedded != nil {
			config.Metadata[closedForDisk] = "true"
		}
		return true, nil
	})
	if err != nil {
		return usage.Refusing, err
	}
	if closed {
		w.log.Error(ErrFull.Error(), "used", usage.Used, "limit", usage.Limit, "queued", inbox.State.Bytes)
	} else {
		w.log.Info("the store has room again, and takes new prompts")
	}
	return closed, nil
}

// startRefusing answers the publishers of prompts with [ErrFull], in the form of JetStream's own errors.
func (w *capacityWatcher) startRefusing() {
	if w.refusal != nil {
		return
	}
	streams := w.store.streams
	body := fmt.Appendf(nil, `{"error":{"code":507,"err_code":%d,"description":%q}}`, errServerFull, ErrFull)
	w.refusal, _ = streams.nc.Subscribe(promptPrefix+">", func(msg *nats.Msg) { // After an error, the next check tries again.
		if !inboxClosed(w.ctx, streams) {
			return // Another process has just opened it, and the stream answers.
		}
		if msg.Reply == "" {
			w.log.Warn("dropped a prompt that asked for no acknowledgement, since the store is full", "subject", msg.Subject)
			return
		}
		_ = w.store.requests.respond(w.ctx, &nats.Msg{Subject: msg.Reply, Data: body}) // After an error, the publisher times out.
	})
	// Without a flush, a sender that admit has held back may find nobody to answer.
	ctx, cancel := context.WithTimeout(w.ctx, requestTimeout)
	defer cancel()
	_ = streams.nc.FlushWithContext(ctx)
}

func (w *capacityWatcher) stopRefusing() {
	if w.refusal != nil {
		_ = w.refusal.Unsubscribe() // It fails only if the connection is gone.
		w.refusal = nil
	}
}
