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
	"sync"
	"syscall"
	"time"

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
		if d.flushesLeft--; d.flushesLeft == 0 {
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

// check lets pass a call whose process or file is gone.
func (d *disk) check(err error) {
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ESRCH) && !errors.Is(err, io.EOF) {
		d.trial.find(brokenRig, "follow a flush: %v", err)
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
