package main

import (
	"context"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/keel-agents/keel/bench/internal/work"
	"github.com/keel-agents/keel/bus"
)

// logBound is the most messages that the log holds once the sealer has caught up. The sealer
// cuts the log at a time and not at a count, so it may leave a few over its own bound.
const logBound = bus.MaxUnsealed + bus.MaxUnsealed/100

// backlog reads how far behind sealing and indexing are, and hurries neither.
// A message counts as sealed only once it has left the log.
func (w *worker) backlog(ctx context.Context, _ work.Order) (work.Figures, error) {
	js, err := jetstream.New(w.host.Conn())
	if err != nil {
		return work.Figures{}, err
	}
	stream, err := js.Stream(ctx, bus.RunStream)
	if err != nil {
		return work.Figures{}, err
	}
	log, index := stream.CachedInfo().State, w.host.IndexStatus()
	backlog := work.Backlog{Sealing: max(int(log.Msgs)-logBound, 0), Indexing: max(int(log.LastSeq)-int(index.Cursor), 0)}
	if !index.Ready {
		backlog.Indexing = max(backlog.Indexing, 1)
	}
	return work.Figures{Backlog: backlog}, nil
}
