package embedded

import (
	"os"
	"runtime"
)

// flushers is how many streams may be waiting for the disk at once: the inbox, the log and the sessions.
const flushers = 3

// SpareProcs raises GOMAXPROCS, unless the user has set it, for a server that flushes each
// write. Go seldom notices a wait as short as a flush, and leaves that core idle.
// It changes the whole process, so only a main package calls it.
func SpareProcs() {
	if os.Getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + flushers)
	}
}
