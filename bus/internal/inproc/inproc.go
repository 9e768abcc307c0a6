// Package inproc is what a bus and the embedded server share when they are in one process: a
// view of the server's disk, group commit, and what is known of the archive.
//
// The server passes a [Link] to nats.go as its in-process connection provider, and bus.New finds
// it again in the connection's options. So every bus on that server shares the one Link.
package inproc

import (
	"sync/atomic"

	"github.com/nats-io/nats.go"
)

// ServerName is the name of a server whose store only its own process may seal. A client in
// another process knows by it that it must not. See [Sealed].
const ServerName = "keel-embedded"

// Link is the way into the embedded server.
type Link struct {
	nats.InProcessConnProvider
	Disk Disk
	// Shared says that other processes may seal the store, so this one keeps no [Sealed].
	Shared bool
	// RaiseFormat brings the mark in the store's folder up to this build's format, and flushes it.
	RaiseFormat func() error
	// Bulk is for batched reads, and for the archive. The server answers one connection's reads in
	// turn, and loads a whole block for an old message, so these must not share one with runs.
	Bulk *nats.Conn
	// Requests is what a planned restart waits for.
	Requests Requests

	// committers is by stream, and nil until group commit is enabled.
	committers atomic.Pointer[map[string]*Committer]
	admit      atomic.Pointer[func(bytes int64) (sent func())]
	outages    outages
	sealed     Sealed
}

// Disk is where the embedded server keeps its store.
type Disk interface {
	// Spare returns how many more bytes the store may take. It is negative while the disk is too full to hold a reserve.
	Spare() int64
	// LiftLimit takes away the account's limit, which follows the free space, until restore is called.
	LiftLimit() (restore func())
	// MinBatch times the disk, and returns the fewest messages that are worth an atomic batch.
	MinBatch() int
	// Stage prepares for an atomic batch. If the server refuses the batch, discard cleans up.
	Stage(stream, batch string) (discard func())
}

// OnAdmit sets the function that [Link.Admit] calls.
func (l *Link) OnAdmit(admit func(bytes int64) (sent func())) { l.admit.Store(&admit) }

// Admit is called before bytes that may be prompts are sent to the server. If the disk has
// no room for their runs, it returns once the inbox is closed. Call sent when their write returns.
func (l *Link) Admit(bytes int) (sent func()) {
	if admit := l.admit.Load(); admit != nil {
		return (*admit)(int64(bytes))
	}
	return func() {}
}

// EnableGroupCommit gives each stream in conns a [Committer] on its connection, which
// [Link.Close] closes. The streams must allow atomic batches.
func (l *Link) EnableGroupCommit(conns map[string]*nats.Conn) {
	minBatch := l.Disk.MinBatch()
	committers := map[string]*Committer{}
	for stream, nc := range conns {
		committers[stream] = &Committer{Conn: nc, stream: stream, link: l, minBatch: minBatch}
	}
	l.committers.Store(&committers)
}

// Committer returns nil for a stream with no group commit. A nil Link has none.
func (l *Link) Committer(stream string) *Committer {
	if l == nil {
		return nil
	}
	if committers := l.committers.Load(); committers != nil {
		return (*committers)[stream]
	}
	return nil
}

// Close ends the link's own connections.
func (l *Link) Close() {
	l.Bulk.Close()
	if committers := l.committers.Load(); committers != nil {
		for _, c := range *committers {
			c.Conn.Close()
		}
	}
}
