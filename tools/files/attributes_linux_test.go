package files_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const (
	aclName = "system.posix_acl_access"
	// acl gives the user 4321 the right to read, in the kernel's binary form.
	acl = "\x02\x00\x00\x00" + "\x01\x00\x06\x00\xff\xff\xff\xff" + "\x02\x00\x04\x00\xe1\x10\x00\x00" +
		"\x04\x00\x04\x00\xff\xff\xff\xff" + "\x10\x00\x04\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff"
)

type attributes struct {
	mode      fs.FileMode
	uid, gid  uint32
	note, acl string
}

func (d *desk) attributesOfA() attributes {
	const name = "a"
	info, err := os.Stat(d.path(name))
	require.NoError(d, err)
	xattr := func(key string) string {
		value := make([]byte, 100)
		n, _ := unix.Getxattr(d.path(name), key, value)
		return string(value[:max(n, 0)])
	}
	stat := info.Sys().(*syscall.Stat_t)
	return attributes{info.Mode(), stat.Uid, stat.Gid, xattr("user.note"), xattr(aclName)}
}

// changeEachWay replaces the content of a, which is "1", with each tool in turn.
func (d *desk) changeEachWay(check func(want string)) {
	d.ok("edit", edit("a", "1", "a longer 2"))
	check("a longer 2")
	d.ok("write_file", args{"path": "a", "content": "3"})
	check("3")
	d.ok("write_file", args{"path": "source", "content": "4"})
	d.ok("copy", args{"path": "source", "destination": "a", "overwrite": true})
	d.ok("rm", args{"path": "source"})
	check("4")
}

func TestAFileKeepsItsAttributes(t *testing.T) {
	for name, set := range map[string]func(d *desk) error{
		"owner and setuid": func(d *desk) error {
			return errors.Join(os.Chown(d.path("a"), 1234, 5678), os.Chmod(d.path("a"), 0o750|fs.ModeSetuid|fs.ModeSetgid))
		},
		"extended attribute":                 func(d *desk) error { return unix.Setxattr(d.path("a"), "user.note", []byte("kept"), 0) },
		"ACL":                                func(d *desk) error { return unix.Setxattr(d.path("a"), aclName, []byte(acl), 0) },
		"no ACL, in a folder that gives one": func(d *desk) error { return unix.Setxattr(d.dir, "system.posix_acl_default", []byte(acl), 0) },
	} {
		t.Run(name, func(t *testing.T) {
			d := newDesk(t, tree{"a": "1"})
			if err := set(d); err != nil {
				t.Skip("this user or file system cannot set it:", err)
			}
			before := d.attributesOfA()
			d.changeEachWay(func(want string) {
				assert.Equal(t, tree{"a": want}, d.tree())
				assert.Equal(t, before, d.attributesOfA())
			})
		})
	}
}

func TestAFileKeepsItsHardLinks(t *testing.T) {
	d := newDesk(t, tree{"a": "1"})
	require.NoError(t, os.Link(d.path("a"), d.path("b")))
	d.changeEachWay(func(want string) { assert.Equal(t, tree{"a": want, "b": want}, d.tree()) })
	d.ok("batch_edit", args{"edits": []args{edit("a", "4", "5"), edit("b", "5", "6")}})
	assert.Equal(t, tree{"a": "6", "b": "6"}, d.tree())
}

func TestAHardLinkCarriesNoChangeOutOfTheWorkspace(t *testing.T) {
	d := newDesk(t, tree{"a": "1"})
	require.NoError(t, os.Chmod(d.path("a"), 0o751))
	before, outside := d.attributesOfA(), t.TempDir()
	held := "1"
	linkOut := func() { require.NoError(t, os.Link(d.path("a"), filepath.Join(outside, held))) }
	linkOut()
	d.changeEachWay(func(want string) {
		assert.Equal(t, tree{"a": want}, d.tree())
		assert.Equal(t, before, d.attributesOfA())
		content, err := os.ReadFile(filepath.Join(outside, held))
		require.NoError(t, err)
		assert.Equal(t, held, string(content))
		held = want
		linkOut()
	})
}

func TestABatchEditsEachNameOfAFileThatLosesItsLinks(t *testing.T) {
	d := newDesk(t, tree{"a": "1 2"})
	outside := filepath.Join(t.TempDir(), "c")
	require.NoError(t, errors.Join(os.Link(d.path("a"), d.path("b")), os.Link(d.path("a"), outside)))
	d.ok("batch_edit", args{"edits": []args{edit("a", "1", "one"), edit("b", "2", "two"), edit("a", "2", "zwei")}})
	assert.Equal(t, tree{"a": "one zwei", "b": "1 two"}, d.tree())
	content, err := os.ReadFile(outside)
	require.NoError(t, err)
	assert.Equal(t, "1 2", string(content))
}

func TestAUserEditsAnothersFileInPlace(t *testing.T) {
	d := newDesk(t, tree{"a": "1"})
	if err := os.Chown(d.path("a"), 1234, 5678); err != nil {
		t.Skip("only root can set this up")
	}
	require.NoError(t, os.Chmod(d.path("a"), 0o666))
	require.NoError(t, os.Chmod(d.dir, 0o777))
	require.NoError(t, os.Chmod(filepath.Dir(filepath.Dir(d.dir)), 0o755))
	before := d.attributesOfA()

	runtime.LockOSThread() // The user for files is the thread's own.
	defer runtime.UnlockOSThread()
	require.NoError(t, unix.Setfsuid(4321))
	defer func() { require.NoError(t, unix.Setfsuid(0)) }()
	d.changeEachWay(func(want string) {
		assert.Equal(t, tree{"a": want}, d.tree())
		assert.Equal(t, before, d.attributesOfA())
	})
}
