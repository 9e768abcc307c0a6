package bus

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// closedForDisk is in the metadata of an inbox that the embedded server's process has closed. No other sees that disk.
const closedForDisk = "keel.closed_for_disk"

// KeepRoom refuses new prompts while the store is nearly full, until ctx ends. It
// returns after a first look, and wait returns once it has stopped.
func (st Store) KeepRoom(ctx context.Context, log *slog.Logger) (wait func()) {
	k, done := &roomKeeper{ctx: ctx, bus: st.bus, log: log}, make(chan struct{})
	pause := k.look(true)
	if st.bus.local != nil {
		st.bus.local.keeper.Store(k)
	}
	go func() {
		defer close(done)
		for Pause(ctx, pause) == nil {
			pause = k.look(false)
		}
		k.looking.Lock()
		defer k.looking.Unlock()
		k.answer(false)
	}()
	return func() { <-done }
}

type roomKeeper struct {
	ctx     context.Context
	bus     *Bus
	log     *slog.Logger
	backlog runBacklog

	looking sync.Mutex
	refusal *nats.Subscription
}

// admit looks at once if some more bytes would overrun the disk. Senders can fill a small one between two looks.
func (k *roomKeeper) admit(bytes int64) {
	if need, open := k.backlog.add(bytes, time.Now()); open && need > k.bus.local.Disk.Spare() {
		k.look(false)
	}
}

// look opens or closes the inbox, and returns when to look again.
func (k *roomKeeper) look(first bool) time.Duration {
	const ample = 1 << 30
	k.looking.Lock()
	defer k.looking.Unlock()
	room, inbox, err := k.bus.Store.roomAndInbox(k.ctx)
	if err == nil {
		room.Refusing, err = k.fitDoor(room, inbox, first)
	}
	if err != nil {
		k.log.Debug("cannot see to the store's room", "error", err)
		return time.Second
	}
	k.answer(room.Refusing)
	k.backlog.setOpen(!room.Refusing)
	if !room.Refusing && (room.Limit == 0 || room.Limit-room.Used > ample) {
		return 5 * time.Second
	}
	return 200 * time.Millisecond
}

// fitDoor reports whether the inbox is closed afterwards. A process that knows of no limit,
// or not of the disk, has its say only once, so that it does not undo another's for ever.
func (k *roomKeeper) fitDoor(room Room, inbox *jetstream.StreamInfo, first bool) (closed bool, err error) {
	closed, knows := room.full(), room.Limit > 0 && inbox.Config.Metadata[closedForDisk] == ""
	if k.bus.local != nil {
		need := k.backlog.setStored(inbox.State, time.Now())
		if room.Refusing {
			need += need / 4
		}
		closed, knows = closed || need > k.bus.local.Disk.Spare(), true
	}
	if closed == room.Refusing || !first && !knows {
		return room.Refusing, nil
	}
	config := withDoor(inbox.Config, closed)
	config.Metadata = maps.Collect(maps.All(config.Metadata))
	delete(config.Metadata, closedForDisk)
	if closed && k.bus.local != nil {
		config.Metadata[closedForDisk] = "true"
	}
	if err := k.bus.Store.updateStream(k.ctx, config); err != nil {
		return room.Refusing, err
	}
	if closed {
		k.log.Error(ErrFull.Error(), "used", room.Used, "limit", room.Limit, "queued", inbox.State.Bytes)
	} else {
		k.log.Info("the store has room again, and takes new prompts")
	}
	return closed, nil
}

// answer tells publishers why the stream does not, in the form of JetStream's own errors.
func (k *roomKeeper) answer(refuse bool) {
	if !refuse && k.refusal != nil {
		_ = k.refusal.Unsubscribe() // It fails only if the connection is gone.
		k.refusal = nil
	}
	if refuse && k.refusal == nil {
		body := fmt.Appendf(nil, `{"error":{"code":507,"err_code":%d,"description":%q}}`, errServerFull, ErrFull)
		k.refusal, _ = k.bus.nc.Subscribe(promptPrefix+">", func(msg *nats.Msg) { // Or the next look tries again.
			switch {
			case !k.bus.closed(k.ctx): // Another process has just opened it.
			case msg.Reply == "":
				k.log.Warn("dropped a prompt that asked for no acknowledgement, since the store is full", "subject", msg.Subject)
			default:
				_ = k.bus.respond(k.ctx, &nats.Msg{Subject: msg.Reply, Data: body}) // The publisher then times out.
			}
		})
		_ = k.bus.Flush(k.ctx) // Without it, a sender that admit has held may find nobody to answer.
	}
}
