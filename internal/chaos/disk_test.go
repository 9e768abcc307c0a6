//go:build linux

package chaos

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// flushTakes is slow enough that writes share their flushes.
const flushTakes = time.Millisecond

// disk is a folder that can lose power. It takes the place of a process's flushes, and
// notes what each would have saved: a file's length, or a folder's entries. A cut keeps only that.
type disk struct {
	trial *trial
	root  string

	mu sync.Mutex
	// nodes is by inode.
	nodes map[uint64]*inode
	// flushesLeft counts down to a crash, which comes in place of that flush. At 0 there is none.
	flushesLeft int
	flushes     int
	// down says that no flush returns any more, and cut that the power is gone too.
	down, cut bool
	crashed   chan struct{}
}

// inode is a file or folder as far as it is on disk.
type inode struct {
	// file stays open, so that it can be read after it is removed, and no other gets its inode.
	file   *os.File
	folder bool
	length int64
	// writeThrough says that it was opened with O_SYNC.
	writeThrough bool
	entries      map[string]*inode
}

func (tr *trial) newDisk() *disk {
	d := &disk{trial: tr, root: filepath.Join(tr.dir, "disk"), crashed: make(chan struct{}, 1)}
	require.NoError(tr.t, os.Mkdir(d.root, 0o700))
	require.NoError(tr.t, d.powerOn())
	tr.t.Cleanup(func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.down = true
		d.forget()
	})
	return d
}

// runtime is one on its own server, with its store some new folders deep in the disk.
func (d *disk) runtime(flags ...string) *process {
	p := d.trial.worker("runtime", append(flags, "--data", filepath.Join(d.root, "var", "keel"))...)
	p.launch = d.launch
	return p
}

// launch starts a process on what the last crash has left.
func (d *disk) launch(cmd *exec.Cmd, exited <-chan struct{}) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.cut {
		if err := d.loseUnflushed(); err != nil {
			return err
		}
	}
	d.down, d.cut = false, false
	return startIntercepted(cmd, exited, d.intercept)
}

// crashAfter has a later flush be the first that never returns. Then crashed delivers.
func (d *disk) crashAfter(flushes int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.flushesLeft = flushes + 1
}

func (d *disk) flushCount() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.flushes
}

// cutPower stops the disk a moment before the process, so that whatever it acknowledges without a flush is lost.
func (d *disk) cutPower(p *process) {
	d.mu.Lock()
	d.down, d.cut, d.flushesLeft = true, true, 0
	d.mu.Unlock()
	time.Sleep(50 * time.Millisecond)
	p.stop(syscall.SIGKILL)
}

func (d *disk) intercept(call systemCall) verdict {
	if call.number != unix.SYS_OPENAT {
		time.Sleep(flushTakes)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.flushesLeft > 0 {
		d.flushesLeft--
		if d.flushesLeft == 0 {
			d.down = true
			d.crashed <- struct{}{}
		}
	}
	if d.down {
		return neverReturn
	}
	d.flushes++
	if call.number == unix.SYS_OPENAT {
		d.check(d.openWriteThrough(call))
		return proceed
	}
	d.check(d.flush(fmt.Sprintf("/proc/%d/fd/%d", call.pid, call.args[0])))
	return succeed
}

// check ignores the error of a call whose process or file is gone.
func (d *disk) check(err error) {
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ESRCH) && !errors.Is(err, io.EOF) {
		d.trial.find(harnessFailed, "follow a flush: %v", err)
	}
}

// openWriteThrough creates the file ahead of the process, to know its inode.
func (d *disk) openWriteThrough(call systemCall) error {
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", call.pid))
	if err != nil {
		return err
	}
	defer memory.Close()
	buf := make([]byte, unix.PathMax)
	if n, err := memory.ReadAt(buf, int64(call.args[1])); n == 0 {
		return err
	}
	path, _, _ := bytes.Cut(buf, []byte{0})
	if !bytes.HasPrefix(path, []byte(d.root)) {
		return nil
	}
	file, err := os.OpenFile(string(path), os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	n, err := d.node(string(path))
	if err == nil {
		n.writeThrough = true
	}
	return err
}

func (d *disk) flush(path string) error {
	n, err := d.node(path)
	if err != nil {
		return err
	}
	if !n.folder {
		n.length, err = n.file.Seek(0, io.SeekEnd)
		return err
	}
	for {
		entries, err := d.list(n)
		if err == nil {
			n.entries = entries
		}
		if !errors.Is(err, errChanged) {
			return err
		}
	}
}

var errChanged = errors.New("the folder changed while it was read")

func (d *disk) list(folder *inode) (map[string]*inode, error) {
	path := fmt.Sprintf("/proc/self/fd/%d", folder.file.Fd())
	found, err := os.ReadDir(path)
	if err != nil {
		return nil, err
	}
	entries := map[string]*inode{}
	for _, entry := range found {
		n, err := d.node(filepath.Join(path, entry.Name()))
		if errors.Is(err, fs.ErrNotExist) {
			return nil, errChanged
		}
		if err != nil {
			return nil, err
		}
		entries[entry.Name()] = n
	}
	return entries, nil
}

// node returns what a path leads to. Nothing of a new one is on disk.
func (d *disk) node(path string) (*inode, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	number := info.Sys().(*syscall.Stat_t).Ino
	if known := d.nodes[number]; known != nil {
		return known, file.Close()
	}
	d.nodes[number] = &inode{file: file, folder: info.IsDir()}
	return d.nodes[number], nil
}

// loseUnflushed replaces the folder with what was on disk.
func (d *disk) loseUnflushed() error {
	root, err := d.node(d.root)
	if err != nil {
		return err
	}
	left := d.root + ".left"
	if err := root.copyTo(left); err != nil {
		return err
	}
	return errors.Join(os.RemoveAll(d.root), os.Rename(left, d.root), d.powerOn())
}

func (n *inode) copyTo(path string) error {
	if !n.folder {
		length := n.length
		if n.writeThrough {
			length = 1 << 40
		}
		info, err := n.file.Stat()
		if err != nil {
			return err
		}
		data, err := io.ReadAll(io.NewSectionReader(n.file, 0, length))
		return errors.Join(err, os.WriteFile(path, data, 0o600), os.Chtimes(path, time.Time{}, info.ModTime()))
	}
	err := os.Mkdir(path, 0o700)
	for name, entry := range n.entries {
		err = errors.Join(err, entry.copyTo(filepath.Join(path, name)))
	}
	return err
}

// powerOn takes all that is in the folder to be on disk.
func (d *disk) powerOn() error {
	d.forget()
	return filepath.WalkDir(d.root, func(path string, _ fs.DirEntry, err error) error {
		return errors.Join(err, d.flush(path))
	})
}

func (d *disk) forget() {
	for _, n := range d.nodes {
		_ = n.file.Close()
	}
	d.nodes = map[uint64]*inode{}
}

// systemCall is the kernel's struct seccomp_notif.
type systemCall struct {
	id        uint64
	pid, _    uint32
	number, _ uint32
	_         uint64
	args      [6]uint64
}

// callResult is the kernel's struct seccomp_notif_resp.
type callResult struct {
	id    uint64
	_     int64
	_     int32
	flags uint32
}

// verdict is what becomes of an intercepted call.
type verdict int

const (
	proceed verdict = iota
	// succeed returns 0 without making the call.
	succeed
	neverReturn
)

var errNoSeccomp = errors.New("cannot intercept flushes with seccomp")

// needInterception skips a test where the kernel or a sandbox does not allow it.
func needInterception(t *testing.T) {
	cmd, exited := exec.Command("true"), make(chan struct{})
	defer close(exited)
	if err := startIntercepted(cmd, exited, func(systemCall) verdict { return proceed }); err != nil {
		t.Skip(err)
	}
	_ = cmd.Wait()
}

// startIntercepted starts a command whose flushes, and opens with O_SYNC, each wait for judge.
func startIntercepted(cmd *exec.Cmd, exited <-chan struct{}, judge func(systemCall) verdict) error {
	started := make(chan error)
	go func() {
		// The filter is for this thread and its children. The thread stays locked, so it ends with the goroutine.
		runtime.LockOSThread()
		listener, err := filterFlushes()
		if err != nil {
			started <- fmt.Errorf("%w: %w", errNoSeccomp, err)
			return
		}
		defer unix.Close(listener)
		err = cmd.Start()
		started <- err
		if err == nil {
			serveCalls(listener, exited, judge)
		}
	}()
	return <-started
}

func filterFlushes() (listener int, err error) {
	const (
		load, ifEqual, ifSet, answer = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_JMP | unix.BPF_JSET, unix.BPF_RET
		// These are offsets in struct seccomp_data.
		number, openFlags = 0, 32
	)
	filter := []unix.SockFilter{
		{Code: load, K: number},
		{Code: ifEqual, K: unix.SYS_FSYNC, Jt: 4},
		{Code: ifEqual, K: unix.SYS_FDATASYNC, Jt: 3},
		{Code: ifEqual, K: unix.SYS_OPENAT, Jf: 3},
		{Code: load, K: openFlags},
		{Code: ifSet, K: unix.O_DSYNC, Jf: 1}, // O_SYNC includes it.
		{Code: answer, K: unix.SECCOMP_RET_USER_NOTIF},
		{Code: answer, K: unix.SECCOMP_RET_ALLOW},
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return 0, err
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return 0, errno
	}
	return int(fd), nil
}

// serveCalls returns once the process has exited and each of its calls is judged.
func serveCalls(listener int, exited <-chan struct{}, judge func(systemCall) verdict) {
	var judging sync.WaitGroup
	defer judging.Wait()
	for {
		select {
		case <-exited:
			return
		default:
		}
		if ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(listener), Events: unix.POLLIN}}, 100); ready < 1 {
			continue
		}
		var call systemCall
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(listener), unix.SECCOMP_IOCTL_NOTIF_RECV, uintptr(unsafe.Pointer(&call))); errno != 0 {
			continue // A signal has interrupted the call, which will be made again.
		}
		judging.Go(func() {
			result := callResult{id: call.id}
			switch judge(call) {
			case neverReturn:
				return
			case proceed:
				result.flags = unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE
			case succeed:
			}
			_, _, _ = unix.Syscall(unix.SYS_IOCTL, uintptr(listener), unix.SECCOMP_IOCTL_NOTIF_SEND, uintptr(unsafe.Pointer(&result)))
		})
	}
}
