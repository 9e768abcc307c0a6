package agents

import "sync"

// subjectLocks keeps one process's handlers from all moving the same prompts. Each subject
// has a lock of its own while it is in use, so a slow one holds up no other. The zero value is ready.
type subjectLocks struct {
	mu    sync.Mutex
	inUse map[string]*subjectLock
}

type subjectLock struct {
	sync.Mutex
	users int
}

func (l *subjectLocks) lock(subject string) (unlock func()) {
	l.mu.Lock()
	if l.inUse == nil {
		l.inUse = map[string]*subjectLock{}
	}
	own := l.inUse[subject]
	if own == nil {
		own = &subjectLock{}
		l.inUse[subject] = own
	}
	own.users++
	l.mu.Unlock()

	own.Lock()
	return func() {
		own.Unlock()
		l.mu.Lock()
		defer l.mu.Unlock()
		own.users--
		if own.users == 0 {
			delete(l.inUse, subject)
		}
	}
}
