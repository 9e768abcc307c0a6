package bus

import (
	"sync/atomic"

	"github.com/nats-io/nats.go"
)

// DisposableStream holds nothing that is not also in the log.
const DisposableStream = chunkStream

// Local is the way into the embedded server. All buses that are connected through it share their flushes.
type Local struct {
	nats.InProcessConnProvider
	Disk Disk
	// lines is by stream.
	lines  atomic.Pointer[map[string]*line]
	keeper atomic.Pointer[roomKeeper]
}

// Disk is where the embedded server stores.
type Disk interface {
	// Spare returns how many more bytes the store may take. It is negative while the disk is too full to hold a reserve.
	Spare() int64
	// LiftLimit takes away the account's limit, which follows the free space, until restore is called.
	LiftLimit() (restore func())
	// Stage prepares for an atomic batch. If the server refuses the batch, discard cleans up.
	Stage(stream, batch string) (discard func())
}

// Admit comes before bytes that may be prompts are sent to the server. If the
// disk has no room for their runs, it returns once new prompts are refused.
func (l *Local) Admit(bytes int) {
	if keeper := l.keeper.Load(); keeper != nil {
		keeper.admit(int64(bytes))
	}
}

// Close ends the connections that the buses share.
func (l *Local) Close() {
	if lines := l.lines.Load(); lines != nil {
		for _, line := range *lines {
			line.nc.Close()
		}
	}
}

// LiftLimit lets streams be created and updated on an embedded server whose disk is nearly full. The
// server refuses that while the streams' own limits add up to more than the account's.
func (st Store) LiftLimit() (restore func()) {
	if st.bus.local == nil {
		return func() {}
	}
	return st.bus.local.Disk.LiftLimit()
}
