package embedded

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/nats-io/nats-server/v2/server"
)

// stageInMemory makes the folder in which the server stages a stream's batches a link into shared memory.
func (s *Server) stageInMemory(streams []string) error {
	var store syscall.Stat_t
	if err := syscall.Stat(s.dir, &store); err != nil {
		return err
	}
	// Named for the store, so that a restart clears what a killed process left.
	path := fmt.Sprintf("/dev/shm/keel-%d-%d", store.Dev, store.Ino)
	if err := errors.Join(os.RemoveAll(path), os.Mkdir(path, 0o700)); err != nil {
		return err
	}
	staging, err := os.Open(path)
	if err != nil {
		return err
	}
	s.staging, s.cleanups = path, append(s.cleanups, staging.Close, func() error { return os.RemoveAll(path) })
	// By descriptor, since another user could take the name if it were ever removed.
	target, err := filepath.EvalSymlinks("/proc/self/fd")
	if err != nil {
		return err
	}
	target = fmt.Sprint(target, "/", staging.Fd())
	for _, stream := range streams {
		link := s.dataPath(server.DEFAULT_GLOBAL_ACCOUNT, "streams", stream, "batches")
		if err := errors.Join(os.RemoveAll(link), os.Symlink(target, link)); err != nil {
			return err
		}
		s.cleanups = append(s.cleanups, func() error { return os.RemoveAll(link) })
	}
	return nil
}
