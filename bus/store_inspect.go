package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/nats-io/nats.go/jetstream"
)

// minPayload fits an event whose data is just small enough to stay in it.
const minPayload = MaxInline + 64<<10

// Misconfiguration is a setting of the server, a stream or a consumer that works against Keel.
type Misconfiguration struct {
	// What describes the setting, and Fix says what to do about it.
	What, Fix string
	// Fatal means that Keel cannot work with it. Any other puts a promise at risk.
	Fatal bool
}

// Error returns the problem and its fix in one line.
func (m Misconfiguration) Error() string { return m.What + "; " + m.Fix }

// CheckServer returns a [Misconfiguration] if Keel cannot run on the server with that many
// replicas, and otherwise what [Store.CheckFormat] returns.
func (st *Store) CheckServer(ctx context.Context, replicas int) error {
	var major, minor int
	version := st.streams.nc.ConnectedServerVersion()
	_, err := fmt.Sscanf(version, "%d.%d", &major, &minor)
	if err == nil && major == 2 && minor < 12 {
		return Misconfiguration{What: "the NATS server is version " + version, Fix: "upgrade it to 2.12 or later"}
	}
	if limit := st.streams.nc.MaxPayload(); limit < minPayload {
		return Misconfiguration{What: fmt.Sprintf("the server's max_payload is %d bytes, and Keel's events take up to %d", limit, minPayload), Fix: "set it to 1MB or more"}
	}
	_, err = st.streams.js.AccountInfo(ctx)
	switch {
	case errors.Is(err, jetstream.ErrJetStreamNotEnabled):
		return Misconfiguration{What: "the NATS server has no JetStream", Fix: "start it with JetStream (nats-server -js)"}
	case errors.Is(err, jetstream.ErrJetStreamNotEnabledForAccount):
		return Misconfiguration{What: "this NATS account has no JetStream", Fix: "enable JetStream for the account"}
	case err != nil:
		return fmt.Errorf("ask for JetStream: %w", err)
	case replicas > 1 && st.streams.nc.ConnectedClusterName() == "":
		return Misconfiguration{What: fmt.Sprintf("%d replicas need a cluster, and this is a lone server", replicas), Fix: "leave out --replicas"}
	}
	return st.CheckFormat(ctx)
}

// Inspect checks the settings of the streams that must lose nothing, and of their queues. An
// operator may have created or changed them. It skips a stream that is missing.
func (st *Store) Inspect(ctx context.Context, replicas int) ([]Misconfiguration, error) {
	wanted := slices.DeleteFunc(streamConfigs(replicas), func(c jetstream.StreamConfig) bool { return c.MaxAge > 0 })
	withQueues := len(wanted)
	volumes, err := st.streams.volumes(ctx)
	if err != nil {
		return nil, err
	}
	wanted = append(wanted, directoryConfig(replicas))
	for _, name := range volumes {
		volume, _ := VolumeNumber(name)
		wanted = append(wanted, volumeConfig(volume, replicas))
	}
	for _, name := range []string{blobStream, sessionStream, "KV_KEEL_SPECS", "KV_KEEL_TRIGGERS", "KV_KEEL_WAITS", BatchStream} {
		wanted = append(wanted, jetstream.StreamConfig{Name: name, Replicas: replicas})
	}
	var found []Misconfiguration
	for i, want := range wanted {
		stream, err := st.streams.js.Stream(ctx, want.Name)
		if errors.Is(err, jetstream.ErrStreamNotFound) {
			continue
		}
		if err != nil {
			return nil, fmt.Errorf("look at the stream %s: %w", want.Name, err)
		}
		found = append(found, inspectStream(stream.CachedInfo().Config, want)...)
		if i >= withQueues {
			continue
		}
		consumers := stream.ListConsumers(ctx)
		for c := range consumers.Info() {
			found = append(found, inspectQueue(c)...)
		}
		if err := consumers.Err(); err != nil {
			return nil, fmt.Errorf("list the consumers of %s: %w", want.Name, err)
		}
	}
	return found, nil
}

func inspectStream(got, want jetstream.StreamConfig) (found []Misconfiguration) {
	check := func(wrong, fatal bool, what, fix string) {
		if wrong {
			found = append(found, Misconfiguration{What: "the stream " + got.Name + " " + what, Fix: fix, Fatal: fatal})
		}
	}
	const moveOut = "copy its messages to a new stream of that name that allows it"
	anew := "delete it, and Keel creates it anew"
	if IsVolume(got.Name) { // It has the only copy of its runs.
		anew = moveOut
	}
	got = Reopened(got) // A full store's closed inbox is Keel's own doing.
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
	check(got.Name == PromptStream && (got.DenyDelete || got.DenyPurge), true, "lets no prompt be removed", anew)
	check(got.MaxMsgSize > 0 && got.MaxMsgSize < minPayload && got.Name != PromptStream && got.Name != timerStream && got.Name != ticketStream,
		true, fmt.Sprintf("takes messages of only %d bytes", got.MaxMsgSize), "set max_msg_size to -1")

	check(got.MaxAge > 0, false, fmt.Sprintf("drops what is older than %s, even if a run still needs it", got.MaxAge),
		"set max_age to 0, and use retention in keel.yaml")
	check(got.Discard == jetstream.DiscardOld && (got.MaxBytes > 0 || got.MaxMsgs > 0), false, "drops its oldest messages when it is full",
		"set max_bytes and max_msgs to -1, and use --max-store")
	check(want.Subjects != nil && got.MaxMsgsPerSubject > 0 && got.MaxMsgsPerSubject != want.MaxMsgsPerSubject && !got.DiscardNewPerSubject, false,
		"drops a subject's oldest messages", fmt.Sprint("set max_msgs_per_subject to ", cmp.Or(want.MaxMsgsPerSubject, -1)))
	check(want.AllowAtomicPublish && !got.AllowAtomicPublish, false, "takes no atomic batches, so nothing is sealed", "turn allow_atomic on")
	check(slices.Contains(sealedStreams, got.Name) && got.DenyPurge, false, "cannot be trimmed, so it grows for ever", moveOut)
	check(IsVolume(got.Name) && got.DenyDelete, false, "lets no run be erased", moveOut)
	check(got.Storage == jetstream.MemoryStorage, false, "is in memory, and goes with its servers", "create it anew with file storage")
	check(got.PersistMode == jetstream.AsyncPersistMode, false, "acknowledges a write before it is stored", "create it anew with the default persist_mode")
	check(got.Replicas < want.Replicas, false, fmt.Sprintf("has %d of the %d replicas that were asked for", got.Replicas, want.Replicas),
		fmt.Sprintf("set its num_replicas to %d", want.Replicas))
	return found
}

func inspectQueue(c *jetstream.ConsumerInfo) (found []Misconfiguration) {
	if !isQueue(c) {
		return nil
	}
	what := fmt.Sprintf("the consumer %s of %s ", c.Name, c.Stream)
	if c.Config.AckPolicy != jetstream.AckExplicitPolicy {
		found = append(found, Misconfiguration{What: what + "does not take an acknowledgement for each message", Fix: "delete it, and Keel creates it anew", Fatal: true})
	}
	if c.Config.MaxDeliver > 0 {
		found = append(found, Misconfiguration{What: what + "gives up on a message, which strands its run", Fix: "set max_deliver to -1"})
	}
	if c.Config.AckWait < AckWait {
		found = append(found, Misconfiguration{What: what + "may take a working call for a dead one", Fix: fmt.Sprint("set ack_wait to at least ", AckWait)})
	}
	return found
}

// isQueue tells the consumer of a [Queue] from a trigger's and a user's.
func isQueue(c *jetstream.ConsumerInfo) bool {
	return slices.ContainsFunc([]string{Handoffs().name, Timers().name, AllPrompts().name, toolQueuePrefix, ticketQueuePrefix},
		func(prefix string) bool { return strings.HasPrefix(c.Name, prefix) })
}
