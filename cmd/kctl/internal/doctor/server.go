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
	"github.com/keel-agents/keel/events"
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

func (v *visit) checkTriggers(ctx context.Context) error {
	triggers, err := v.client.Triggers(ctx)
	if err != nil {
		return err
	}
	for _, t := range triggers {
		switch {
		case t.Problem != "":
			v.say(Fail, t.ID+" is not running: "+t.Problem, "mend its skill or its stream; it is tried again each second")
		case t.Paused:
			v.say(Warn, fmt.Sprintf("%s is paused; events in line: %d", t.ID, t.Lag), "kctl triggers resume "+t.ID)
		}
	}
	v.otherwise(fmt.Sprintf("%d set, and none has a problem", len(triggers)))
	return nil
}

// checkRuns finds the runs that are not waiting for anything, and have stopped all the same.
func (v *visit) checkRuns(ctx context.Context) error {
	runs, err := v.bus.Runs.Unended(ctx)
	if err != nil {
		return err
	}
	stuck := 0
	for _, id := range runs {
		last, err := v.bus.Runs.LastEvent(ctx, id)
		var run keel.Run
		if err == nil && time.Since(last.Event.Time) > v.StuckAfter {
			run, err = v.client.Run(ctx, id)
		}
		if err != nil && !errors.Is(err, bus.ErrNotFound) && !errors.Is(err, keel.ErrUnknownRun) {
			return err
		}
		if run.Status != events.StatusRunning {
			continue
		}
		if stuck++; stuck <= mostListed {
			v.say(Fail, fmt.Sprintf("%s has had no event for %s, since %s", id, time.Since(last.Event.Time).Round(time.Second), strings.TrimSpace(string(last.Event.Type())+" "+last.Event.Tool())),
				"see that a runtime has its agent and tool (kctl agents --live, kctl tools), or kctl cancel "+id)
		}
	}
	if stuck > mostListed {
		v.say(Fail, fmt.Sprintf("and %d more", stuck-mostListed), "kctl runs --status running lists them")
	}
	v.otherwise(fmt.Sprintf("%d under way or waiting, and none is stuck", len(runs)))
	return nil
}

func (v *visit) checkAsides(ctx context.Context) error {
	asides, err := v.bus.Store.Asides(ctx)
	if err != nil && !errors.Is(err, bus.ErrNoStreams) {
		return err
	}
	const fix = "find who wrote it, or check the disk; kctl retry takes up a run that it ended, and kctl doctor --clear forgets these"
	slices.Reverse(asides)
	for _, a := range asides[:min(len(asides), mostListed)] {
		where := strings.TrimSpace(a.Stream + " " + a.Subject)
		if a.Seq > 0 {
			where += fmt.Sprintf(" (message %d)", a.Seq)
		}
		v.say(Fail, where+": "+a.Reason, fix)
	}
	if len(asides) > mostListed {
		v.say(Fail, fmt.Sprintf("and %d more", len(asides)-mostListed), "the stream KEEL_ASIDE has them all")
	}
	v.otherwise("nothing was found damaged or lost")
	return nil
}
