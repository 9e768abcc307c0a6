package bus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"
)

// ErrFull means that the store takes no new prompts until space is freed.
var ErrFull = errors.New("the store is full, and takes no new prompts; delete sessions, set retention, free some of its disk, or raise --max-store")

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

// Limit tells the bus of a limit that the account does not show. Call it before the bus is used.
func (st Store) Limit(bytes int64) { st.bus.maxStore = LowestLimit(st.bus.maxStore, bytes) }

// LowestLimit returns the lower of two limits, where one under 1 is none.
func LowestLimit(a, b int64) int64 {
	if a <= 0 || b <= 0 {
		return max(a, b, 0)
	}
	return min(a, b)
}

// DiskLimit returns the most that a store should hold: three quarters of what it has and what its disk can spare.
func DiskLimit(used, spare int64) int64 { return max((used+spare)/4*3, 1) }

// Room returns how full the store is.
func (st Store) Room(ctx context.Context) (Room, error) {
	room, _, err := st.roomAndInbox(ctx)
	return room, err
}

func (st Store) roomAndInbox(ctx context.Context) (Room, *jetstream.StreamInfo, error) {
	stream, err := st.bus.js.Stream(ctx, promptStream)
	if err != nil {
		return Room{}, nil, err
	}
	inbox := stream.CachedInfo()
	room, err := st.usage(ctx, inbox.Config.Replicas)
	room.Refusing = refusing(inbox.Config)
	return room, inbox, err
}

func (st Store) usage(ctx context.Context, replicas int) (Room, error) {
	account, err := st.bus.js.AccountInfo(ctx)
	if err != nil {
		return Room{}, err
	}
	tier, tiered := account.Tiers[fmt.Sprint("R", replicas)]
	if tiered {
		tier.Limits.MaxStore *= int64(replicas)
	} else {
		tier = account.Tier
	}
	room := Room{Used: int64(tier.Store), Limit: LowestLimit(tier.Limits.MaxStore, st.bus.maxStore)}
	if st.bus.local != nil {
		room.Limit = LowestLimit(room.Limit, DiskLimit(room.Used, st.bus.local.Disk.Spare()))
	}
	return room, nil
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
	err := b.Inbox.enqueue(ctx, q, msgID)
	if errors.Is(err, ErrFull) {
		msg := q.inboxMsg(int(b.nc.MaxPayload()))
		msg.Subject = sideDoor + strings.TrimPrefix(msg.Subject, promptPrefix)
		if _, again := b.publish(ctx, msg, jetstream.WithMsgID(msgID)); again == nil {
			return nil
		}
	}
	return err
}
