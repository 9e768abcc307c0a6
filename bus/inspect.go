package bus

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// minPayload fits an event whose data is just small enough to stay in it.
const minPayload = MaxInline + 64<<10

// Flaw is a setting of the server, a stream or a consumer that works against Keel.
type Flaw struct {
	What, Fix string
	// Fatal means that Keel cannot work with it. Any other puts a promise at risk.
	Fatal bool
}

func (f Flaw) Error() string { return f.What + "; " + f.Fix }

// CheckServer says why Keel cannot run on the server and its store, with that many replicas.
func (st Store) CheckServer(ctx context.Context, replicas int) error {
	var major, minor int
	version := st.bus.nc.ConnectedServerVersion()
	if _, err := fmt.Sscanf(version, "%d.%d", &major, &minor); err == nil && major == 2 && minor < 12 {
		return Flaw{What: "the NATS server is version " + version, Fix: "upgrade it to 2.12 or later"}
	}
	if limit := st.bus.nc.MaxPayload(); limit < minPayload {
		return Flaw{What: fmt.Sprintf("the server's max_payload is %d bytes, and Keel's events take up to %d", limit, minPayload), Fix: "set it to 1MB or more"}
	}
	_, err := st.bus.js.AccountInfo(ctx)
	switch {
	case errors.Is(err, jetstream.ErrJetStreamNotEnabled):
		return Flaw{What: "the NATS server has no JetStream", Fix: "start it with JetStream (nats-server -js)"}
	case errors.Is(err, jetstream.ErrJetStreamNotEnabledForAccount):
		return Flaw{What: "this NATS account has no JetStream", Fix: "enable JetStream for the account"}
	case err != nil:
		return fmt.Errorf("ask for JetStream: %w", err)
	case replicas > 1 && st.bus.nc.ConnectedClusterName() == "":
		return Flaw{What: fmt.Sprintf("%d replicas need a cluster, and this is a lone server", replicas), Fix: "leave out --replicas"}
	}
	return st.CheckFormat(ctx)
}

// errNoPeers is a cluster's answer when too few of its servers can take a stream.
const errNoPeers jetstream.ErrorCode = 10005

// Unready reports whether a start failed only because NATS is still starting, or
// another process was creating the same thing. With fewPeers, that may never pass.
func Unready(err error) (unready, fewPeers bool) {
	code := errorCode(err)
	rival := code == jetstream.JSErrCodeStreamNameInUse || code == jetstream.JSErrCodeStreamNotFound || errors.Is(err, ErrNoStreams) ||
		errors.Is(err, jetstream.ErrBucketExists) || errors.Is(err, jetstream.ErrBucketNotFound)
	cut := errors.Is(err, nats.ErrDisconnected) || errors.Is(err, nats.ErrConnectionReconnecting)
	return passing(err) && code != errServerFull || rival || cut || code == errNoPeers, code == errNoPeers
}

// WithFix adds the way out to an error that a limit of the server or the account caused.
func WithFix(err error) error {
	const needs = "Keel needs about 20 streams, and a consumer for each tool and two for each agent"
	fix := map[jetstream.ErrorCode]string{
		errNoPeers:     "lower --replicas to the number of servers, start the others, or give them more storage",
		errServerFull:  "free some space, or raise the server's max_file_store",
		errAccountFull: "free some space, or raise the account's storage limit",
		10026:          "raise the account's max_consumers: " + needs,
		10027:          "raise the account's max_streams: " + needs,
		10028:          "raise the memory limit of the account or the server: replicated chunks take up to 128 MiB",
		10047:          "raise the storage limit of the account or the server, or set --max-store to it",
		10065:          "take the subjects under keel. out of your own streams",
		10113:          "turn off the account's max_bytes_required, or create the stream yourself with a limit and discard: new",
		10120:          "set --replicas to a tier that the account has",
	}[errorCode(err)]
	if fix == "" {
		return err
	}
	return fmt.Errorf("%w; %s", err, fix)
}

// Streams returns the names of Keel's streams, those of its buckets included, in order.
func (st Store) Streams(ctx context.Context) ([]string, error) {
	var names []string
	lister := st.bus.js.StreamNames(ctx)
	for name := range lister.Name() {
		if IsKeels(name) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names, lister.Err()
}

// IsKeels reports whether a stream's name is one that Keel keeps for itself.
func IsKeels(stream string) bool {
	return strings.HasPrefix(strings.TrimPrefix(strings.TrimPrefix(stream, "KV_"), "OBJ_"), "KEEL_")
}

// Inspect returns the flaws in the settings of the streams that must lose nothing, and of their queues.
func (st Store) Inspect(ctx context.Context, replicas int) ([]Flaw, error) {
	wanted := slices.DeleteFunc(streamConfigs(replicas), func(c jetstream.StreamConfig) bool { return c.MaxAge > 0 })
	queued := len(wanted)
	for _, name := range []string{"OBJ_" + blobBucket, "KV_KEEL_SESSIONS", "KV_KEEL_SPECS", "KV_KEEL_TRIGGERS", "KV_KEEL_WAITS"} {
		wanted = append(wanted, jetstream.StreamConfig{Name: name, Replicas: replicas})
	}
	var flaws []Flaw
	for i, want := range wanted {
		stream, err := st.bus.js.Stream(ctx, want.Name)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			continue
		}
		if err != nil {
			return nil, fmt.Errorf("look at the stream %s: %w", want.Name, err)
		}
		if flaws = append(flaws, streamFlaws(stream.CachedInfo().Config, want)...); i >= queued {
			continue
		}
		consumers := stream.ListConsumers(ctx)
		for c := range consumers.Info() {
			flaws = append(flaws, queueFlaws(c)...)
		}
		if err := consumers.Err(); err != nil {
			return nil, fmt.Errorf("list the consumers of %s: %w", want.Name, err)
		}
	}
	return flaws, nil
}

func streamFlaws(got, want jetstream.StreamConfig) (flaws []Flaw) {
	check := func(flawed, fatal bool, what, fix string) {
		if flawed {
			flaws = append(flaws, Flaw{What: "the stream " + got.Name + " " + what, Fix: fix, Fatal: fatal})
		}
	}
	const anew = "delete it, and Keel creates it anew"
	if refusing(got) {
		got = withDoor(got, false)
	}
	for _, subject := range want.Subjects {
		check(!slices.Contains(got.Subjects, subject), true, "does not take "+subject, "add that subject")
	}
	if r := want.RePublish; r != nil {
		check(got.RePublish == nil || *got.RePublish != *r, true, "does not republish its events", "republish "+r.Source+" to "+r.Destination)
	}
	check(got.Retention != want.Retention, true, fmt.Sprintf("has the retention %s, and needs %s", got.Retention, want.Retention), anew)
	check(got.Sealed, true, "is sealed", anew)
	check(got.NoAck, true, "acknowledges no write", "turn no_ack off")
	check(got.SubjectTransform != nil, true, "renames its subjects", "remove its subject_transform")
	check(want.AllowMsgSchedules && !got.AllowMsgSchedules, true, "has no message schedules", "turn allow_msg_schedules on")
	check(got.Name == promptStream && (got.DenyDelete || got.DenyPurge), true, "lets no prompt be removed", anew)
	check(got.MaxMsgSize > 0 && got.MaxMsgSize < minPayload && got.Name != promptStream && got.Name != timerStream && got.Name != ticketStream,
		true, fmt.Sprintf("takes messages of only %d bytes", got.MaxMsgSize), "set max_msg_size to -1")

	check(got.MaxAge > 0, false, fmt.Sprintf("drops what is older than %s, even if a run still needs it", got.MaxAge),
		"set max_age to 0, and use retention in keel.yaml")
	check(got.Discard == jetstream.DiscardOld && (got.MaxBytes > 0 || got.MaxMsgs > 0), false, "drops its oldest messages when it is full",
		"set max_bytes and max_msgs to -1, and use --max-store")
	check(want.Subjects != nil && got.MaxMsgsPerSubject > 0 && !got.DiscardNewPerSubject, false, "drops a subject's oldest messages", "set max_msgs_per_subject to -1")
	check(got.Storage == jetstream.MemoryStorage, false, "is in memory, and goes with its servers", "create it anew with file storage")
	check(got.PersistMode == jetstream.AsyncPersistMode, false, "acknowledges a write before it is stored", "create it anew with the default persist_mode")
	check(got.Replicas < want.Replicas, false, fmt.Sprintf("has %d of the %d replicas that were asked for", got.Replicas, want.Replicas),
		fmt.Sprintf("set its num_replicas to %d", want.Replicas))
	return flaws
}

func queueFlaws(c *jetstream.ConsumerInfo) (flaws []Flaw) {
	if !isQueue(c) {
		return nil
	}
	what := fmt.Sprintf("the consumer %s of %s ", c.Name, c.Stream)
	if c.Config.AckPolicy != jetstream.AckExplicitPolicy {
		flaws = append(flaws, Flaw{What: what + "does not take an acknowledgement for each message", Fix: "delete it, and Keel creates it anew", Fatal: true})
	}
	if c.Config.MaxDeliver > 0 {
		flaws = append(flaws, Flaw{What: what + "gives up on a message, which strands its run", Fix: "set max_deliver to -1"})
	}
	if c.Config.AckWait < AckWait {
		flaws = append(flaws, Flaw{What: what + "may take a working call for a dead one", Fix: fmt.Sprint("set ack_wait to at least ", AckWait)})
	}
	return flaws
}

// isQueue tells the consumer of a [Queue] from a trigger's and a user's.
func isQueue(c *jetstream.ConsumerInfo) bool {
	return slices.ContainsFunc([]string{Handoffs().name, Timers().name, AllPrompts().name, toolQueuePrefix, ticketQueuePrefix},
		func(prefix string) bool { return strings.HasPrefix(c.Name, prefix) })
}
