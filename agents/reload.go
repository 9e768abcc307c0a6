package agents

import (
	"sync/atomic"
	"time"
)

// reloader brings a worker's config or skills up to date with the disk. A prompt that is sent
// after an edit must see it, but runs that start together can share one reload.
type reloader struct {
	reload func()
	// began is when a reload began that has since finished. It may not be the latest, which only costs another.
	began atomic.Pointer[time.Time]
}

// now returns once every edit that was made before the call has been seen.
func (r *reloader) now() {
	began := time.Now()
	r.reload()
	r.began.Store(&began)
}

// since returns once every edit that was made before a time has been seen. The time must be
// from this process's clock, and not the server's. A zero time means now.
func (r *reloader) since(t time.Time) {
	if began := r.began.Load(); t.IsZero() || began == nil || !began.After(t) {
		r.now()
	}
}
