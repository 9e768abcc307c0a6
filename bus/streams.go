package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nats-io/nats.go/jetstream"
)

const (
	promptStream = "KEEL_PROMPTS"
	runStream    = "KEEL_RUNS"
	chunkStream  = "KEEL_CHUNKS"
	timerStream  = "KEEL_TIMERS"
	ticketStream = "KEEL_TICKETS"
	blobBucket   = "KEEL_BLOBS"
)

func streamConfigs(replicas int) []jetstream.StreamConfig {
	chunks := jetstream.StreamConfig{
		Name:        chunkStream,
		Description: "Streamed pieces of model answers, for an hour",
		Subjects:    []string{"keel.chunk.>"},
		AllowDirect: true,
		MaxAge:      time.Hour,
		MaxBytes:    128 << 20,
		Replicas:    replicas,
		RePublish: &jetstream.RePublish{
			Source:      "keel.chunk.*.*.*.*",
			Destination: "keel.run.{{wildcard(2)}}.{{wildcard(3)}}.{{wildcard(1)}}.llm.chunk",
		},
	}
	// Chunks are not worth a flush each. Only a lone stream can opt out of it.
	if replicas > 1 {
		chunks.Storage = jetstream.MemoryStorage
	} else {
		chunks.PersistMode = jetstream.AsyncPersistMode
	}
	return []jetstream.StreamConfig{chunks, asideConfig(replicas), {
		Name:        promptStream,
		Description: "Each session's inbox",
		Subjects:    []string{promptPrefix + ">"},
		AllowDirect: true,
		Discard:     jetstream.DiscardNew,
		Replicas:    replicas,
	}, {
		Name:        runStream,
		Description: "The log of every run",
		Metadata:    map[string]string{FormatKey: strconv.Itoa(Format)},
		Subjects:    []string{"keel.log.>"},
		AllowDirect: true,
		Discard:     jetstream.DiscardNew,
		Replicas:    replicas,
		// A subscriber to the stored subjects would also see rejected appends.
		RePublish: &jetstream.RePublish{
			Source:      "keel.log.*.*.*.>",
			Destination: "keel.run.{{wildcard(2)}}.{{wildcard(3)}}.{{wildcard(1)}}.>",
		},
	}, {
		Name:        ticketStream,
		Description: "Runs in line for one of their agent's max_running places",
		Subjects:    []string{ticketPrefix + ">"},
		Retention:   jetstream.WorkQueuePolicy,
		Replicas:    replicas,
	}, {
		Name:              timerStream,
		Description:       "Timers of waiting runs",
		Subjects:          []string{"keel.timer.>"},
		Retention:         jetstream.WorkQueuePolicy,
		AllowMsgSchedules: true,
		AllowRollup:       true,
		Replicas:          replicas,
	}}
}

// EnsureStream creates a stream if it is missing. One that exists keeps its settings.
func (st Store) EnsureStream(ctx context.Context, config jetstream.StreamConfig) error {
	_, err := st.bus.js.Stream(ctx, config.Name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		err = st.createStream(ctx, config)
	}
	if err != nil {
		return fmt.Errorf("create the stream %s: %w", config.Name, err)
	}
	return nil
}

func (st Store) createStream(ctx context.Context, config jetstream.StreamConfig) error {
	defer st.LiftLimit()()
	if config.MaxBytes > 0 {
		// The server sets a stream's limit aside at once, which a small store cannot spare.
		room, err := st.usage(ctx, config.Replicas)
		if err != nil {
			return err
		}
		config.MaxBytes = LowestLimit(config.MaxBytes, room.Limit/int64(16*max(config.Replicas, 1)))
	}
	_, err := st.bus.js.CreateStream(ctx, config)
	return err
}

func (st Store) updateStream(ctx context.Context, config jetstream.StreamConfig) error {
	defer st.LiftLimit()()
	_, err := st.bus.js.UpdateStream(ctx, config)
	return err
}

// Provision creates the streams that are missing. Those that exist keep their settings.
func (st Store) Provision(ctx context.Context, replicas int) error {
	if err := st.CheckServer(ctx, replicas); err != nil {
		return err
	}
	if unfinished, err := st.Restoring(ctx); unfinished || err != nil {
		return cmp.Or(err, ErrRestoring)
	}
	if err := st.bus.provisionKey(ctx, replicas); err != nil {
		return err
	}
	for _, config := range append(streamConfigs(replicas), progressConfig(replicas)) {
		if err := st.EnsureStream(ctx, config); err != nil {
			return err
		}
	}
	_, err := st.bus.blobStore(ctx)
	if errors.Is(err, jetstream.ErrBucketNotFound) {
		_, err = st.bus.js.CreateObjectStore(ctx, jetstream.ObjectStoreConfig{
			Bucket: blobBucket, Description: "Payloads too large for a message", Replicas: replicas,
		})
	}
	if err != nil {
		return fmt.Errorf("create the object store %s: %w", blobBucket, err)
	}
	return nil
}
