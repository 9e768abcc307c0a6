package proctree

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// call is a system call for which a thread of the command waits.
type call struct {
	notification
	*located
	broker *broker
	result int
	// held is closed when the call is answered.
	held []int
}

// pathArg is a path in the command's memory, and the descriptor of the folder where it starts.
type pathArg struct {
	from    int
	address uint64
}

func (c *call) int(n int) int { return int(int32(c.args[n])) }

// path is argument n, and pathAt argument n+1 with n as its folder.
func (c *call) path(n int) pathArg   { return pathArg{unix.AT_FDCWD, c.args[n]} }
func (c *call) pathAt(n int) pathArg { return pathArg{c.int(n), c.args[n+1]} }

// read stops early where the command's memory does.
func (c *call) read(address uint64, size int) ([]byte, error) {
	data := make([]byte, size)
	local := []unix.Iovec{{Base: &data[0]}}
	local[0].SetLen(size)
	n, err := unix.ProcessVMReadv(int(c.tid), local, []unix.RemoteIovec{{Base: uintptr(address), Len: size}}, 0)
	if err != nil {
		return nil, err
	}
	return data[:n], nil
}

// writeValue copies a value into the command's memory.
func writeValue[T unix.Stat_t | unix.Statx_t | uint64](c *call, address uint64, value *T) error {
	size := int(unsafe.Sizeof(*value))
	local := []unix.Iovec{{Base: (*byte)(unsafe.Pointer(value))}}
	local[0].SetLen(size)
	n, err := unix.ProcessVMWritev(int(c.tid), local, []unix.RemoteIovec{{Base: uintptr(address), Len: size}}, 0)
	if err == nil && n < size {
		return unix.EFAULT
	}
	return err
}

func (c *call) readString(address uint64) (string, error) {
	data, err := c.read(address, unix.PathMax)
	if err != nil {
		return "", err
	}
	text, _, ended := bytes.Cut(data, []byte{0})
	if !ended {
		return "", unix.ENAMETOOLONG
	}
	return string(text), nil
}

// status returns a number from the thread's entry in /proc.
func (c *call) status(field string, base int) (int, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", c.tid))
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(status), "\n"+field+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	number, err := strconv.ParseInt(value, base, 32)
	return int(number), err
}

func (c *call) pid() (int, error) { return c.status("Tgid", 10) }

// adoptUmask comes before the broker creates a file. Nothing else in the supervisor does.
func (c *call) adoptUmask() error {
	mask, err := c.status("Umask", 8)
	if err == nil {
		unix.Umask(mask)
	}
	return err
}

// hold opens a place without any access to it, until the call is answered.
func (c *call) hold(folder int, name string, flags int) (int, error) {
	fd, err := unix.Openat(folder, name, unix.O_PATH|unix.O_CLOEXEC|flags, 0)
	if err != nil {
		return missing, err
	}
	c.held = append(c.held, fd)
	return fd, nil
}

func (c *call) closeHeld() {
	for _, fd := range c.held {
		unix.Close(fd)
	}
	c.held = nil
}
