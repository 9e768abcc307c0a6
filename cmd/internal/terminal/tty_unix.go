//go:build unix

package terminal

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// makeRaw changes only the input, so that a newline from any writer, such as the
// next command in a pipe, still returns the cursor.
func makeRaw(f *os.File) (*term.State, error) {
	fd := int(f.Fd())
	before, err := term.MakeRaw(fd)
	if err != nil {
		return nil, err
	}
	mode, err := unix.IoctlGetTermios(fd, getMode)
	if err == nil {
		mode.Oflag |= unix.OPOST
		err = unix.IoctlSetTermios(fd, setMode, mode)
	}
	if err != nil {
		return nil, errors.Join(err, term.Restore(fd, before))
	}
	return before, nil
}

// flushInput drops the keys that the system holds and nobody has read.
func flushInput(f *os.File) error {
	mode, err := unix.IoctlGetTermios(int(f.Fd()), getMode)
	if err != nil {
		return err
	}
	for {
		err := unix.IoctlSetTermios(int(f.Fd()), flushAndSetMode, mode)
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// enableEscapes has nothing to do: a terminal here obeys them already.
func enableEscapes(*os.File) bool { return true }
