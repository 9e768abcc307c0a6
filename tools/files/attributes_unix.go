//go:build linux || darwin

package files

import (
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// copyAttributes gives a draft the owner, group, mode, extended attributes and ACL of the file that it is to
// replace. It fails if it cannot give them all.
func copyAttributes(draft, original *os.File) error {
	want, wantErr := original.Stat()
	got, gotErr := draft.Stat()
	if err := errors.Join(wantErr, gotErr); err != nil {
		return err
	}
	wantStat, gotStat := want.Sys().(*syscall.Stat_t), got.Sys().(*syscall.Stat_t)
	if wantStat.Uid != gotStat.Uid || wantStat.Gid != gotStat.Gid {
		if err := draft.Chown(int(wantStat.Uid), int(wantStat.Gid)); err != nil {
			return err
		}
	}
	if err := copyXattrs(int(draft.Fd()), int(original.Fd())); err != nil {
		return err
	}
	// The mode comes last, since a new owner or ACL clears the setuid and setgid bits.
	return draft.Chmod(want.Mode() & (fs.ModePerm | fs.ModeSetuid | fs.ModeSetgid | fs.ModeSticky))
}

func copyXattrs(draft, original int) error {
	want, wantErr := xattrsOf(original)
	got, gotErr := xattrsOf(draft)
	if err := errors.Join(wantErr, gotErr); err != nil {
		return err
	}
	for name := range got {
		if _, wanted := want[name]; !wanted { // Such as the ACL that a folder gives new files.
			if err := unix.Fremovexattr(draft, name); err != nil {
				return err
			}
		}
	}
	// In this order user.* comes before the ACL, which may take away the right to set them.
	for _, name := range slices.Backward(slices.Sorted(maps.Keys(want))) {
		if value, has := got[name]; !has || value != want[name] {
			if err := unix.Fsetxattr(draft, name, []byte(want[name]), 0); err != nil {
				return err
			}
		}
	}
	return nil
}

// contentXattrs vouch for a file's content, so the kernel drops or renews them at any write.
var contentXattrs = []string{"security.capability", "security.ima", "security.evm"}

func xattrsOf(fd int) (map[string]string, error) {
	names, err := readSized(func(into []byte) (int, error) { return unix.Flistxattr(fd, into) })
	if errors.Is(err, errors.ErrUnsupported) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	values := map[string]string{}
	for name := range strings.SplitSeq(names, "\x00") {
		if name == "" || slices.Contains(contentXattrs, name) {
			continue
		}
		values[name], err = readSized(func(into []byte) (int, error) { return unix.Fgetxattr(fd, name, into) })
		if err != nil {
			return nil, err
		}
	}
	return values, nil
}

// readSized makes a system call that returns the size it needs when it is given no buffer.
func readSized(read func(into []byte) (int, error)) (string, error) {
	size, err := read(nil)
	if err != nil || size == 0 {
		return "", err
	}
	data := make([]byte, size)
	size, err = read(data)
	if err != nil {
		return "", err
	}
	return string(data[:size]), nil
}
