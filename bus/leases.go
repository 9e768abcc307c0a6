package bus

import (
	"context"
	"errors"
	"sync"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	leasePrefix = "$KV.KEEL_LEASES."
	// leaseTTL is how long a silent process keeps a lease, by the server's clock.
	leaseTTL = AckWait
)

// Leases lets processes take turns at work. A lease's name is one token of a subject.
type Leases struct {
	streams *Streams
}

// leaseConfig is a bucket in the form of a stream, which alone can opt out of a flush for each renewal.
func leaseConfig(replicas int) jetstream.StreamConfig {
	return unflushed(jetstream.StreamConfig{
		Name:              LeaseStream,
		Description:       "Which process does each job that needs only one",
		Subjects:          []string{leasePrefix + ">"},
		MaxMsgsPerSubject: 1,
		MaxAge:            leaseTTL,
		Replicas:          replicas,
	})
}

// With takes a lease, calls work, and gives the lease back. It returns [ErrConflict]
// at once if another process has the lease. The context of work ends if the lease is lost.
//
// A frozen process learns of a loss late, so a lease only saves effort: work must be safe to
// do in two processes at once. The lease of a dead process expires after 2 seconds.
func (l *Leases) With(ctx context.Context, name string, work func(context.Context)) error {
	taken, seq, err := l.read(ctx, name)
	if err != nil {
		return err
	}
	if taken {
		return ErrConflict
	}
	seq, err = l.write(ctx, name, true, seq)
	if err != nil {
		return err
	}
	held, end := context.WithCancel(ctx)
	var working sync.WaitGroup
	working.Go(func() { defer end(); work(held) })
	for err == nil {
		if ended := Pause(held, leaseTTL/4); ended != nil {
			break
		}
		seq, err = l.write(ctx, name, true, seq)
	}
	end()
	working.Wait()
	if err == nil {
		_, err = l.write(ctx, name, false, seq)
	}
	return err
}

// Held reports whether some process holds a lease.
func (l *Leases) Held(ctx context.Context, name string) (bool, error) {
	held, _, err := l.read(ctx, name)
	return held, err
}

// read also returns the sequence that the lease's next write must follow.
func (l *Leases) read(ctx context.Context, name string) (held bool, seq uint64, err error) {
	msg, err := l.streams.Last(ctx, LeaseStream, leasePrefix+name)
	if errors.Is(err, ErrNotFound) {
		return false, 0, nil
	}
	return len(msg.Data) > 0, msg.Seq, err
}

// write outlasts ctx, so that a process that stops knows its sequence and can give the lease back.
func (l *Leases) write(ctx context.Context, name string, held bool, after uint64) (uint64, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaseTTL/2)
	defer cancel()
	msg := &nats.Msg{Subject: leasePrefix + name}
	if held {
		msg.Data = []byte("held")
	}
	return l.streams.PublishGuarded(ctx, msg, msg.Subject, after)
}
