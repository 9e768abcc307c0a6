package proctree

import "encoding/binary"

const (
	// flagsOffset is that of sa_flags in the kernel's struct sigaction.
	flagsOffset = 8
	saRestart   = 0x10000000
)

// restartAfterChildren adds SA_RESTART to a handler of SIGCHLD. A signal interrupts a call that waits for the broker,
// and no program expects that of stat: in dash, `[ -f file ]` would be false whenever a background job ended just then.
func (c *call) restartAfterChildren(action uint64) error {
	data, err := c.read(action+flagsOffset, 8)
	if err != nil || len(data) < 8 {
		return errProceed // It only asks for the present handler, or the kernel will refuse it.
	}
	flags := binary.NativeEndian.Uint64(data) | saRestart
	_ = writeValue(c, action+flagsOffset, &flags) // In memory that is read-only it stays as it is.
	return errProceed
}
