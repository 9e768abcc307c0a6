package terminal

import (
	"os"

	"golang.org/x/sys/windows"
	"golang.org/x/term"
)

func makeRaw(f *os.File) (*term.State, error) { return term.MakeRaw(int(f.Fd())) }

// flushInput drops the keys that the system holds and nobody has read.
func flushInput(f *os.File) error { return windows.FlushConsoleInputBuffer(windows.Handle(f.Fd())) }

// enableEscapes turns escape sequences on, and reports whether the console has them.
func enableEscapes(f *os.File) bool {
	var mode uint32
	handle := windows.Handle(f.Fd())
	err := windows.GetConsoleMode(handle, &mode)
	if err == nil {
		err = windows.SetConsoleMode(handle, mode|windows.ENABLE_VIRTUAL_TERMINAL_PROCESSING)
	}
	return err == nil
}
