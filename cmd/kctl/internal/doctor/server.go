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

// pingWindow is how long the runtimes after the first have to answer a ping.
const pingWindow = 500 * time.Millisecond

func (c *checker) checkServer(ctx context.Context, nc *nats.Conn, connectErr error) error {
	if connectErr != nil {
		detail, fix, _ := strings.Cut(connectErr.Error(), "\n")
		status := Fail
		if errors.Is(connectErr, c.NotStarted) {
			status = Warn
		}
		c.add(status, detail, cmp.Or(fix, "check --server and the credentials"))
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
	switch flaw, flawed := errors.AsType[bus.Misconfiguration](err); {
	case flawed:
		c.add(Fail, flaw.What, flaw.Fix)
	case errors.Is(err, bus.ErrNewerFormat):
		c.add(Fail, err.Error(), "use the kctl and the runtime of the release that wrote it, or a later one")
	case restoring:
		c.add(Fail, "a restore of this store has not finished", "wait for it, or run kctl restore again")
	case errors.Is(err, bus.ErrNoStreams):
		c.add(Fail, err.Error(), "start a runtime on it: runtime --nats nats://"+nc.ConnectedAddr())
	case err != nil:
		return err
	default:
		c.bus, c.client = b, client
		c.okIfNoFindings(fmt.Sprintf("NATS %s at %s, with messages of up to %s", nc.ConnectedServerVersion(), nc.ConnectedAddr(), text.Size(nc.MaxPayload())))
	}
	return nil
}

func (c *checker) checkRuntimes(context.Context) error {
	nc := c.bus.JetStream().Conn()
	replies, err := nc.SubscribeSync(nc.NewInbox())
	if err == nil {
		err = nc.PublishRequest(micro.APIPrefix+".PING.keel", replies.Subject, nil)
	}
	if err != nil {
		return err
	}
	var roles, versions []string
	for wait := dialTimeout; ; wait = pingWindow {
		reply, err := replies.NextMsg(wait)
		if err != nil {
			break
		}
		var ping micro.Ping
		if err := json.Unmarshal(reply.Data, &ping); err == nil {
			c.runtimes, versions = append(c.runtimes, ping.Metadata), append(versions, ping.Version)
			roles = append(roles, strings.Split(ping.Metadata[bus.MetadataRoles], ",")...)
		}
	}
	if len(c.runtimes) == 0 {
		c.add(Fail, "none is running, so prompts only queue", "start one: runtime --nats nats://"+nc.ConnectedAddr())
		return nil
	}
	for role, status := range map[string]Status{"agents": Fail, "tools": Warn, "triggers": Warn} {
		if !slices.Contains(roles, role) {
			c.add(status, "none has the role "+role+", so that work waits", "start one with --roles "+role)
		}
	}
	slices.Sort(versions)
	c.okIfNoFindings(fmt.Sprintf("%d running, of version %s", len(c.runtimes), strings.Join(slices.Compact(versions), " and ")))
	return nil
}

func (c *checker) checkStreams(ctx context.Context) error {
	flaws, err := c.bus.Store.Inspect(ctx, 1)
	if err != nil {
		return err
	}
	for _, flaw := range flaws {
		c.add(Fail, flaw.What, flaw.Fix)
	}
	log, err := c.bus.Streams.Info(ctx, bus.RunStream)
	if err != nil {
		return err
	}
	if log.Config.Replicas == 1 && c.bus.JetStream().Conn().ConnectedClusterName() != "" {
		c.add(Warn, "the log has one replica, and is lost with its server", "set num_replicas of each KEEL stream to 3, and start runtimes with --replicas 3")
	}
	if log.Cluster != nil {
		for _, peer := range log.Cluster.Replicas {
			if peer.Offline {
				c.add(Warn, "the log's replica on "+peer.Name+" is offline", "start that server")
			}
		}
	}
	c.okIfNoFindings(fmt.Sprintf("their settings keep Keel's promises; replicas: %d", log.Config.Replicas))
	return nil
}

func (c *checker) checkFlush(context.Context) error {
	for _, about := range c.runtimes {
		if sync := about[bus.MetadataSync]; sync == "always" {
			c.add(OK, "each write is flushed before it is acknowledged", "")
		} else if sync != "" {
			c.add(Warn, "the store is flushed every "+sync+", so a power cut may lose that much, and repeat a call", "leave out --sync, unless that is acceptable")
		}
	}
	if !c.found {
		c.add(Warn, "a client cannot see when this server flushes; by default a power cut loses up to two minutes",
			"set sync_interval: always in its jetstream block, or keep replicas on separate power")
	}
	return nil
}

func (c *checker) checkSpace(ctx context.Context) error {
	room, err := c.bus.Store.Usage(ctx)
	if err != nil {
		return err
	}
	ofAccount := room.Limit
	for _, about := range c.runtimes {
		limit, _ := strconv.ParseInt(about[bus.MetadataMaxStore], 10, 64) // None is 0.
		room.Limit = bus.LowestLimit(room.Limit, limit)
		// The account's limit on an embedded server is all that its disk can spare.
		if embedded := about[bus.MetadataSync] != ""; embedded && ofAccount > 0 {
			room.Limit = min(room.Limit, bus.DiskLimit(room.Used, ofAccount-room.Used))
		}
	}
	const fix = "set retention in keel.yaml, delete sessions, free some of the disk, or raise --max-store or the account's limit"
	switch used := text.Size(room.Used) + " of " + text.Size(room.Limit) + " is used"; {
	case room.Refusing:
		c.add(Fail, "the store is full, with "+text.Size(room.Used)+", and new prompts are refused", fix)
	case room.Limit == 0:
		c.add(Warn, text.Size(room.Used)+" is used, and no limit is known, so no room is kept for runs under way", "start runtimes with --max-store at the server's max_file_store")
	case room.Used > room.Limit/4*3:
		c.add(Warn, used+"; new prompts are refused from nine tenths", fix)
	default:
		c.okIfNoFindings(used)
	}
	return nil
}

func (c *checker) checkTriggers(ctx context.Context) error {
	triggers, err := c.client.Triggers(ctx)
	if err != nil {
		return err
	}
	for _, t := range triggers {
		switch {
		case t.Problem != "":
			c.add(Fail, t.ID+" is not running: "+t.Problem, "fix its skill or its stream; it is tried again each second")
		case t.Paused:
			c.add(Warn, fmt.Sprintf("%s is paused; events waiting: %d", t.ID, t.Lag), "kctl triggers resume "+t.ID)
		}
	}
	c.okIfNoFindings(fmt.Sprintf("%d set, and none has a problem", len(triggers)))
	return nil
}

// checkRuns finds the runs that are not waiting for anything, and have stopped all the same.
func (c *checker) checkRuns(ctx context.Context) error {
	unended, err := c.client.Total(ctx, keel.Filter{Statuses: []events.Status{events.StatusRunning, events.StatusWaiting}})
	if err != nil {
		return err
	}
	stuck := 0
	for run, err := range c.client.Runs(ctx, keel.Filter{Status: events.StatusRunning, Until: time.Now().Add(-c.StuckAfter), Brief: true}) {
		if err != nil {
			return err
		}
		id := run.ID
		last, err := c.bus.Runs.LastEvent(ctx, id)
		if err != nil && !errors.Is(err, bus.ErrNotFound) {
			return err
		}
		if err != nil || time.Since(last.Event.Time) <= c.StuckAfter {
			continue
		}
		stuck++
		if stuck <= maxListed {
			c.add(Fail, fmt.Sprintf("%s has had no event for %s, since %s", id, time.Since(last.Event.Time).Round(time.Second), strings.TrimSpace(string(last.Event.Type())+" "+last.Event.Tool())),
				"see that a runtime has its agent and tool (kctl agents --live, kctl tools), or kctl cancel "+id)
		}
	}
	if stuck > maxListed {
		c.add(Fail, fmt.Sprintf("and %d more", stuck-maxListed), "kctl runs --status running lists them")
	}
	c.okIfNoFindings(fmt.Sprintf("%d under way or waiting, and none is stuck", unended.Runs))
	return nil
}

func (c *checker) checkDamage(ctx context.Context) error {
	asides, err := c.bus.Damage.List(ctx)
	if err != nil && !errors.Is(err, bus.ErrNoStreams) {
		return err
	}
	const fix = "find who wrote it, or check the disk; kctl retry takes up a run that it ended, and kctl doctor --clear forgets these"
	slices.Reverse(asides)
	for _, a := range asides[:min(len(asides), maxListed)] {
		where := strings.TrimSpace(a.Stream + " " + a.Subject)
		if a.Seq > 0 {
			where += fmt.Sprintf(" (message %d)", a.Seq)
		}
		c.add(Fail, where+": "+a.Reason, fix)
	}
	if len(asides) > maxListed {
		c.add(Fail, fmt.Sprintf("and %d more", len(asides)-maxListed), "the stream KEEL_ASIDE has them all")
	}
	c.okIfNoFindings("nothing was found damaged or lost")
	return nil
}
