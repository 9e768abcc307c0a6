package doctor

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/text"
)

// roundUp is how long the runtimes after the first have to answer a ping.
const roundUp = 500 * time.Millisecond

func (v *visit) checkServer(ctx context.Context, nc *nats.Conn, unconnected error) error {
	if unconnected != nil {
		detail, fix, _ := strings.Cut(unconnected.Error(), "\n")
		status := Fail
		if errors.Is(unconnected, v.NotStarted) {
			status = Warn
		}
		v.say(status, detail, cmp.Or(fix, "check --server and the credentials"))
		return nil
	}
	b, busErr := bus.New(nc)
	client, clientErr := keel.New(nc)
	if err := errors.Join(busErr, clientErr); err != nil {
		return err
	}
	var restoring bool
	err := b.Store.CheckServer(ctx, 1)
	if err == nil {
		restoring, err = b.Store.Restoring(ctx)
	}
	if err == nil && !restoring {
		_, err = b.Inbox.LastSequence(ctx)
	}
	switch flaw, flawed := errors.AsType[bus.Flaw](err); {
	case flawed:
		v.say(Fail, flaw.What, flaw.Fix)
	case errors.Is(err, bus.ErrNewerFormat):
		v.say(Fail, err.Error(), "use the kctl and the runtime of the release that wrote it, or a later one")
	case restoring:
		v.say(Fail, "a restore of this store has not finished", "wait for it, or run kctl restore again")
	case errors.Is(err, bus.ErrNoStreams):
		v.say(Fail, err.Error(), "start a runtime on it: runtime --nats nats://"+nc.ConnectedAddr())
	case err != nil:
		return err
	default:
		v.bus, v.client = b, client
		v.otherwise(fmt.Sprintf("NATS %s at %s, with messages of up to %s", nc.ConnectedServerVersion(), nc.ConnectedAddr(), text.Size(nc.MaxPayload())))
	}
	return nil
}

func (v *visit) checkRuntimes(context.Context) error {
	nc := v.bus.JetStream().Conn()
	replies, err := nc.SubscribeSync(nc.NewInbox())
	if err == nil {
		err = nc.PublishRequest(micro.APIPrefix+".PING.keel", replies.Subject, nil)
	}
	if err != nil {
		return err
	}
	var roles, versions []string
	for reply, err := replies.NextMsg(dialPatience); err == nil; reply, err = replies.NextMsg(roundUp) {
		var ping micro.Ping
		if json.Unmarshal(reply.Data, &ping) == nil {
			v.runtimes, versions = append(v.runtimes, ping.Metadata), append(versions, ping.Version)
			roles = append(roles, strings.Split(ping.Metadata[bus.AboutRoles], ",")...)
		}
	}
	if len(v.runtimes) == 0 {
		v.say(Fail, "none is running, so prompts only queue", "start one: runtime --nats nats://"+nc.ConnectedAddr())
		return nil
	}
	for role, status := range map[string]Status{"agents": Fail, "tools": Warn, "triggers": Warn} {
		if !slices.Contains(roles, role) {
			v.say(status, "none has the role "+role+", so that work waits", "start one with --roles "+role)
		}
	}
	slices.Sort(versions)
	v.otherwise(fmt.Sprintf("%d running, of version %s", len(v.runtimes), strings.Join(slices.Compact(versions), " and ")))
	return nil
}

func (v *visit) checkStreams(ctx context.Context) error {
	flaws, err := v.bus.Store.Inspect(ctx, 1)
	if err != nil {
		return err
	}
	for _, flaw := range flaws {
		v.say(Fail, flaw.What, flaw.Fix)
	}
	log, err := v.bus.Runs.Info(ctx)
	if err != nil {
		return err
	}
	if log.Config.Replicas == 1 && v.bus.JetStream().Conn().ConnectedClusterName() != "" {
		v.say(Warn, "the log has one replica, and is lost with its server", "set num_replicas of each KEEL stream to 3, and start runtimes with --replicas 3")
	}
	if log.Cluster != nil {
		for _, peer := range log.Cluster.Replicas {
			if peer.Offline {
				v.say(Warn, "the log's replica on "+peer.Name+" is offline", "start that server")
			}
		}
	}
	v.otherwise(fmt.Sprintf("their settings keep Keel's promises; replicas: %d", log.Config.Replicas))
	return nil
}

func (v *visit) checkFlush(context.Context) error {
	for _, about := range v.runtimes {
		if sync := about[bus.AboutSync]; sync == "always" {
			v.say(OK, "each write is flushed before it is acknowledged", "")
		} else if sync != "" {
			v.say(Warn, "the store is flushed every "+sync+", so a power cut may lose that much, and repeat a call", "leave out --sync, unless that is acceptable")
		}
	}
	if !v.found {
		v.say(Warn, "a client cannot see when this server flushes; by default a power cut loses up to two minutes",
			"set sync_interval: always in its jetstream block, or keep replicas on separate power")
	}
	return nil
}

func (v *visit) checkSpace(ctx context.Context) error {
	room, err := v.bus.Store.Room(ctx)
	if err != nil {
		return err
	}
	ofAccount := room.Limit
	for _, about := range v.runtimes {
		limit, _ := strconv.ParseInt(about[bus.AboutMaxStore], 10, 64) // None is 0.
		room.Limit = bus.LowestLimit(room.Limit, limit)
		// The account's limit on an embedded server is all that its disk can spare.
		if embedded := about[bus.AboutSync] != ""; embedded && ofAccount > 0 {
			room.Limit = min(room.Limit, bus.DiskLimit(room.Used, ofAccount-room.Used))
		}
	}
	const fix = "set retention in keel.yaml, delete sessions, free some of the disk, or raise --max-store or the account's limit"
	switch used := text.Size(room.Used) + " of " + text.Size(room.Limit) + " is used"; {
	case room.Refusing:
		v.say(Fail, "the store is full, with "+text.Size(room.Used)+", and new prompts are refused", fix)
	case room.Limit == 0:
		v.say(Warn, text.Size(room.Used)+" is used, and no limit is known, so no room is kept for runs under way", "start runtimes with --max-store at the server's max_file_store")
	case room.Used > room.Limit/4*3:
		v.say(Warn, used+"; new prompts are refused from nine tenths", fix)
	default:
		v.otherwise(used)
	}
	return nil
}
