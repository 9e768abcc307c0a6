package backup

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nats.go/micro"

	"github.com/keel-agents/keel/bus"
)

var (
	// ErrHasData means that a restore would overwrite something.
	ErrHasData = errors.New("the store has data, and a restore overwrites none")
	// ErrInUse means that a runtime would work on a store that is half restored.
	ErrInUse = errors.New("a runtime is running on the store")
)

// Restore makes an empty store what the archive says. With replicas at 0, each
// stream has as many as it had, or one on a lone server.
func (a *Archive) Restore(ctx context.Context, b *bus.Bus, replicas int) (Summary, error) {
	if replicas == 0 && b.JetStream().Conn().ConnectedClusterName() == "" {
		replicas = 1
	}
	if err := checkTarget(ctx, b, replicas); err != nil {
		return Summary{}, err
	}
	// No runtime starts while the mark is there, so a restore that is killed does no harm.
	if err := b.Store.EnsureStream(ctx, jetstream.StreamConfig{Name: bus.RestoreMark, Subjects: []string{"keel.restore"}, Replicas: a.replicas(replicas)}); err != nil {
		return Summary{}, bus.WithFix(err)
	}
	sum, err := a.fill(ctx, b, replicas)
	if ctx = context.WithoutCancel(ctx); err != nil {
		if err = bus.WithFix(err); wipe(ctx, b) != nil {
			return Summary{}, err
		}
	}
	return sum, errors.Join(err, b.JetStream().DeleteStream(ctx, bus.RestoreMark))
}

func (a *Archive) replicas(chosen int) int {
	if chosen > 0 {
		return chosen
	}
	return a.manifest.Streams[0].Config.Replicas
}

func checkTarget(ctx context.Context, b *bus.Bus, replicas int) error {
	if err := b.Store.CheckServer(ctx, replicas); err != nil {
		return err
	}
	names, err := b.Store.Streams(ctx)
	if err != nil {
		return err
	}
	for _, name := range names {
		// A runtime that did no work has written these, and a broken restore any.
		if fleeting(name) || name == triggerStream || name == bus.KeyStream || slices.Contains(names, bus.RestoreMark) {
			continue
		}
		found, err := b.JetStream().Stream(ctx, name)
		if err != nil {
			return fmt.Errorf("look at %s: %w", name, err)
		}
		if n := found.CachedInfo().State.Msgs; n > 0 {
			return fmt.Errorf("%w (messages in %s: %d)", ErrHasData, name, n)
		}
	}
	if _, err := b.JetStream().Conn().Request(micro.APIPrefix+".PING.keel", nil, 2*time.Second); err == nil {
		return ErrInUse
	}
	return nil
}

// wipe deletes every stream but the mark.
func wipe(ctx context.Context, b *bus.Bus) error {
	names, err := b.Store.Streams(ctx)
	for _, name := range names {
		if name != bus.RestoreMark {
			err = errors.Join(err, b.JetStream().DeleteStream(ctx, name))
		}
	}
	return err
}

func (a *Archive) fill(ctx context.Context, b *bus.Bus, replicas int) (sum Summary, err error) {
	if err := wipe(ctx, b); err != nil {
		return sum, err
	}
	for _, s := range a.manifest.Streams {
		if replicas > 0 && replicas != s.Config.Replicas {
			s.Config.Replicas, s.Config.Placement = replicas, nil
		}
		if s.Config.Name == chunkStream && s.Config.Replicas > 1 {
			continue // A cluster keeps them in memory, and a runtime creates their stream.
		}
		if err := a.restoreStream(ctx, b, s); err != nil {
			return sum, fmt.Errorf("restore %s: %w", s.Config.Name, err)
		}
	}
	sum = a.Summary()
	if err := b.Inbox.SkipTo(ctx, a.manifest.LastPrompt); err != nil {
		return sum, err
	}
	if sum.Paused, err = pauseTriggers(ctx, b); err != nil {
		return sum, err
	}
	sum.Unknown, err = claimOpenCalls(ctx, b)
	return sum, err
}

func (a *Archive) restoreStream(ctx context.Context, b *bus.Bus, s stream) error {
	name := s.Config.Name
	err := a.read(name+snapshotEntry, func(r io.Reader) error { return b.Store.RestoreSnapshot(ctx, s.Snapshot, r) })
	if err == nil {
		err = awaitReplicas(ctx, b, name)
	}
	if err == nil && replacesValues(s.Config) {
		err = a.rewrite(ctx, b, name+laterEntry)
	}
	if err == nil && name == sessionStream {
		err = a.rewrite(ctx, b, turnsEntry)
	}
	for _, c := range s.Consumers {
		if s.Config.Retention != jetstream.WorkQueuePolicy { // A work queue holds only what is still to do.
			c.Config.DeliverPolicy, c.Config.OptStartSeq, c.Config.OptStartTime = jetstream.DeliverByStartSequencePolicy, c.Floor+1, nil
		}
		if c.Config.Replicas = 0; err == nil {
			_, err = b.JetStream().CreateOrUpdateConsumer(ctx, name, c.Config)
		}
	}
	return err
}

// rewrite stores the messages of an entry.
func (a *Archive) rewrite(ctx context.Context, b *bus.Bus, entry string) error {
	return a.read(entry, func(r io.Reader) (err error) {
		for lines := json.NewDecoder(r); err == nil && lines.More(); {
			var msg bus.Msg
			if err = lines.Decode(&msg); err == nil {
				err = b.Store.Rewrite(ctx, msg)
			}
		}
		return err
	})
}

// awaitReplicas waits until a restored stream has spread from its leader.
func awaitReplicas(ctx context.Context, b *bus.Bus, name string) error {
	for {
		found, err := b.JetStream().Stream(ctx, name)
		if unready, _ := bus.Unready(err); err != nil && !unready {
			return err
		}
		if err == nil {
			cluster := found.CachedInfo().Cluster
			behind := func(peer *jetstream.PeerInfo) bool { return !peer.Current && !peer.Offline }
			if cluster == nil || cluster.Leader != "" && !slices.ContainsFunc(cluster.Replicas, behind) {
				return nil
			}
		}
		if err := bus.Pause(ctx, 50*time.Millisecond); err != nil {
			return err
		}
	}
}
