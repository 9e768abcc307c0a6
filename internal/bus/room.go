package bus

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// ErrFull means that the store takes no new prompts until space is freed.
var ErrFull = errors.New("the store is full, and takes no new prompts; delete sessions, set retention, or raise --max-store")

// The server's errors for a store and an account that have no room left.
const (
	errServerFull  jetstream.ErrorCode = 10023
	errAccountFull jetstream.ErrorCode = 10002
)

// sideDoor stands in for the prompts' subjects while the store is full. A limit on
// the stream would do, but setting one drops the prompts that are over it.
const sideDoor = "keel.full."

// Room is how full the store is, in bytes as the account counts them.
type Room struct {
	Used int64 `json:"used"`
	// Limit is 0 if none is known.
	Limit int64 `json:"limit"`
	// Refusing says that new prompts are turned away.
	Refusing bool `json:"refusing"`
}

// full leaves a tenth to the runs under way, and some more before it changes its mind.
func (r Room) full() bool {
	if r.Refusing {
		return r.Limit > 0 && r.Used > r.Limit/100*85
	}
	return r.Limit > 0 && r.Used > r.Limit/100*90
}

// LimitStore tells the bus of a limit that the account does not show. Call it before the bus is used.
func (b *Bus) LimitStore(bytes int64) { b.maxStore = LowestLimit(b.maxStore, bytes) }

// LowestLimit returns the lower of two limits, where one under 1 is none.
func LowestLimit(a, b int64) int64 {
	if a <= 0 || b <= 0 {
		return max(a, b, 0)
	}
	return min(a, b)
}

// Room returns how full the store is.
func (b *Bus) Room(ctx context.Context) (Room, error) {
	inbox, err := b.js.Stream(ctx, promptStream)
	if err != nil {
		return Room{}, err
	}
	config := inbox.CachedInfo().Config
	room, err := b.usage(ctx, config.Replicas)
	room.Refusing = refusing(config)
	return room, err
}

func (b *Bus) usage(ctx context.Context, replicas int) (Room, error) {
	account, err := b.js.AccountInfo(ctx)
	if err != nil {
		return Room{}, err
	}
	tier, tiered := account.Tiers[fmt.Sprint("R", replicas)]
	if tiered {
		tier.Limits.MaxStore *= int64(replicas)
	} else {
		tier = account.Tier
	}
	return Room{Used: int64(tier.Store), Limit: LowestLimit(tier.Limits.MaxStore, b.maxStore)}, nil
}

func refusing(inbox jetstream.StreamConfig) bool {
	return slices.Contains(inbox.Subjects, sideDoor+">")
}

// withDoor returns the inbox's config, closed to new prompts or open.
func withDoor(inbox jetstream.StreamConfig, closed bool) jetstream.StreamConfig {
	from, to := sideDoor+">", promptPrefix+">"
	if inbox.SubjectTransform = nil; closed {
		inbox.SubjectTransform = &jetstream.SubjectTransformConfig{Source: from, Destination: to}
		from, to = to, from
	}
	inbox.Subjects = slices.Clone(inbox.Subjects)
	if i := slices.Index(inbox.Subjects, from); i >= 0 {
		inbox.Subjects[i] = to
	}
	return inbox
}

// KeepRoom refuses new prompts while the store is nearly full, until ctx ends. It
// returns after a first look, and wait returns once it has stopped.
func (b *Bus) KeepRoom(ctx context.Context, log *slog.Logger) (wait func()) {
	k, done := &roomKeeper{bus: b, log: log}, make(chan struct{})
	pause := k.look(ctx, true)
	go func() {
		defer close(done)
		defer k.answer(ctx, false)
		for Pause(ctx, pause) == nil {
			pause = k.look(ctx, false)
		}
	}()
	return func() { <-done }
}

type roomKeeper struct {
	bus     *Bus
	log     *slog.Logger
	refusal *nats.Subscription
}

// look opens or closes the inbox, and returns when to look again. A process that
// knows of no limit has its say only once, so that it does not undo another's for ever.
func (k *roomKeeper) look(ctx context.Context, first bool) time.Duration {
	const ample = 1 << 30
	room, err := k.bus.Room(ctx)
	if err == nil && room.full() != room.Refusing && (first || room.Limit > 0) {
		room.Refusing = room.full()
		if err = k.bus.setDoor(ctx, room.Refusing); err == nil && room.Refusing {
			k.log.Error(ErrFull.Error(), "used", room.Used, "limit", room.Limit)
		} else if err == nil {
			k.log.Info("the store has room again, and takes new prompts")
		}
	}
	if err != nil {
		k.log.Debug("cannot see to the store's room", "error", err)
		return time.Second
	}
	if k.answer(ctx, room.Refusing); !room.Refusing && (room.Limit == 0 || room.Limit-room.Used > ample) {
		return 5 * time.Second
	}
	return 200 * time.Millisecond
}

func (b *Bus) setDoor(ctx context.Context, closed bool) error {
	inbox, err := b.js.Stream(ctx, promptStream)
	if err == nil {
		_, err = b.js.UpdateStream(ctx, withDoor(inbox.CachedInfo().Config, closed))
	}
	return err
}

// answer tells publishers why the stream does not, in the form of JetStream's own errors.
func (k *roomKeeper) answer(ctx context.Context, refuse bool) {
	if !refuse && k.refusal != nil {
		_ = k.refusal.Unsubscribe() // It fails only if the connection is gone.
		k.refusal = nil
	}
	if refuse && k.refusal == nil {
		body := fmt.Appendf(nil, `{"error":{"code":507,"err_code":%d,"description":%q}}`, errServerFull, ErrFull)
		k.refusal, _ = k.bus.nc.Subscribe(promptPrefix+">", func(msg *nats.Msg) { // Or the next look tries again.
			switch {
			case !k.bus.closed(ctx): // Another process has just opened it.
			case msg.Reply == "":
				k.log.Warn("dropped a prompt that asked for no acknowledgement, since the store is full", "subject", msg.Subject)
			default:
				_ = k.bus.respond(ctx, &nats.Msg{Subject: msg.Reply, Data: body}) // The publisher then times out.
			}
		})
	}
}

func (b *Bus) closed(ctx context.Context) bool {
	inbox, err := b.js.Stream(ctx, promptStream)
	return err == nil && refusing(inbox.CachedInfo().Config)
}

// isFull reports whether a prompt was not stored for lack of room.
func (b *Bus) isFull(ctx context.Context, err error) bool {
	code := errorCode(err)
	return code == errServerFull || code == errAccountFull || errors.Is(err, jetstream.ErrNoStreamResponse) && b.closed(ctx)
}

// requeue is enqueue for a prompt that was accepted once, which a full store still owes a run.
func (b *Bus) requeue(ctx context.Context, q Queued, msgID string) error {
	err := b.enqueue(ctx, q, msgID)
	if errors.Is(err, ErrFull) {
		msg := q.inboxMsg(int(b.nc.MaxPayload()))
		msg.Subject = sideDoor + strings.TrimPrefix(msg.Subject, promptPrefix)
		if _, again := b.publish(ctx, msg, jetstream.WithMsgID(msgID)); again == nil {
			return nil
		}
	}
	return err
}
