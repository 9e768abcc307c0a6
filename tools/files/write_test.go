package files_test

import (
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/tools/files"
)

func edit(path, oldText, newText string) args {
	return args{"path": path, "old_text": oldText, "new_text": newText}
}

func TestWriteFile(t *testing.T) {
	d := newDesk(t, tree{"old": "1", "link": "-> made"})
	for _, path := range []string{"old", "a/b/new", "link"} {
		d.ok("write_file", args{"path": path, "content": "2"})
	}
	d.fails("write_file", args{"path": "a", "content": ""}, "is a folder")
	d.fails("write_file", args{"path": "c/", "content": ""}, "names a folder")
	assert.Equal(t, tree{"old": "2", "a/b/new": "2", "link": "-> made", "made": "2"}, d.tree())
}

func TestAReaderNeverSeesHalfAWrite(t *testing.T) {
	const size = 1 << 18
	d := newDesk(t, tree{"a": strings.Repeat("0", size)})
	done := make(chan struct{})
	go func() {
		defer close(done)
		for i := range 10 {
			_, err := d.call(t.Context(), "write_file", args{"path": "a", "content": strings.Repeat(fmt.Sprint(i), size)})
			assert.NoError(t, err)
		}
	}()
	for {
		select {
		case <-done:
			return
		default:
			data, _ := os.ReadFile(d.path("a"))
			assert.Equal(t, size, len(data))
		}
	}
}

func TestModesAreKept(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows has no modes")
	}
	d := newDesk(t, tree{"a": "1"})
	require.NoError(t, os.Chmod(d.path("a"), 0o770))
	d.ok("edit", edit("a", "1", "2"))
	d.ok("write_file", args{"path": "a", "content": "3"})
	d.ok("copy", args{"path": "a", "destination": "b"})
	info, err := os.Stat(d.path("b"))
	require.NoError(t, err)
	assert.Equal(t, fs.FileMode(0o770), info.Mode())
}

func TestEditKeepsWhatItDoesNotChange(t *testing.T) {
	for name, c := range map[string]struct{ file, oldText, newText, want string }{
		"LF":                 {"a\nb\n", "a\nb", "x\ny\nz", "x\ny\nz\n"},
		"CRLF":               {"a\r\nb\r\n", "a\nb", "x\ny\nz", "x\r\ny\r\nz\r\n"},
		"CRLF in arguments":  {"a\nb\n", "a\r\nb", "x\r\ny", "x\ny\n"},
		"CRLF, last line":    {"a\r\nb", "b", "b\nc", "a\r\nb\r\nc"},
		"CRLF, line removed": {"a\r\nb\r\nc\r\n", "\nb", "", "a\r\nc\r\n"},
		"mixed":              {"a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "w\nx\ny\nz", "w\r\nx\ny\r\nz\n"},
		"mixed, line added":  {"a\nb\r\nc\n", "a\nb\nc", "a\nb1\nb2\nc", "a\nb1\r\nb2\r\nc\n"},
		"lone CR":            {"a\rb\r\r\nc", "c", "d", "a\rb\r\r\nd"},
		"only CR":            {"a\rb\r", "a\nb", "x\ny\nz", "x\ry\rz\r"},
		"shared bytes":       {"é", "é", "è", "è"},
		"BOM":                {"\uFEFFa", "a", "é", "\uFEFFé"},
		"UTF-16LE":           {"\xFF\xFEa\x00\r\x00\n\x00", "a\n", "é\n", "\xFF\xFE\xE9\x00\r\x00\n\x00"},
		"UTF-16BE":           {"\xFE\xFF\x00a", "a", "b", "\xFE\xFF\x00b"},
		"Latin-1":            {"caf\xE9 x", "x", "y", "caf\xE9 y"},
	} {
		d := newDesk(t, tree{"f": c.file})
		d.ok("edit", edit("f", c.oldText, c.newText))
		assert.Equal(t, tree{"f": c.want}, d.tree(), name)
	}
}

func TestEditErrorsHelp(t *testing.T) {
	content := tree{"f": "x\nfunc a() {\n\treturn 1\n}\nx\nooo", "binary": "a\x00", "broken": "\xFF\xFEa\x00\x00\xD8"}
	d := newDesk(t, content)
	d.fails("edit", edit("f", "x", "y"), "matches 2 times, at lines 1, 5")
	d.fails("edit", edit("f", "oo", "y"), "matches 2 times")
	d.fails("edit", edit("f", "func a() {\n  return 1", "y"), "at line 2:\nfunc a() {\n\treturn 1")
	d.fails("edit", edit("f", "nothing", "y"), "matches 0 times")
	d.fails("edit", edit("f", "", "y"), "old_text is empty")
	d.fails("edit", edit("f", "x", "x"), "the same")
	d.fails("edit", edit("binary", "a", "b"), "binary file")
	d.fails("edit", edit("broken", "a", "b"), "would damage")
	d.fails("edit", edit("missing", "a", "b"), "does not exist")
	assert.Equal(t, content, d.tree())
}

func TestReplaceAll(t *testing.T) {
	d := newDesk(t, tree{"f": "a\r\na\n", "big": strings.Repeat("a", 1<<16)})
	assert.Equal(t, "Made 2 replacements in f.", d.ok("edit", args{"path": "f", "old_text": "a", "new_text": "a\nb", "replace_all": true}))
	assert.Equal(t, "a\r\nb\r\na\nb\n", d.tree()["f"])
	d.fails("edit", args{"path": "big", "old_text": "a", "new_text": strings.Repeat("b", 1000), "replace_all": true}, "over the limit")
}

func TestBatchEditIsAllOrNothing(t *testing.T) {
	content := tree{"a": "1", "b": "1", "link": "-> a"}
	d := newDesk(t, content)
	edits := []args{edit("a", "1", "2"), edit("b", "1", "2"), edit("link", "2", "3")}
	d.fails("batch_edit", args{"edits": append(edits, edit("b", "1", "4"))}, "edit 4 of 4")
	assert.Equal(t, content, d.tree())
	d.ok("batch_edit", args{"edits": edits})
	assert.Equal(t, tree{"a": "3", "b": "2", "link": "-> a"}, d.tree())
}

func TestParallelEditsLoseNothing(t *testing.T) {
	d := newDesk(t, tree{"f": "end"})
	var group sync.WaitGroup
	for range 16 {
		other := *d
		other.tools = files.Tools(noPolicy) // They share nothing, as in another process.
		group.Go(func() {
			_, err := other.call(t.Context(), "edit", edit("f", "end", "+end"))
			assert.NoError(t, err)
		})
	}
	group.Wait()
	assert.Equal(t, tree{"f": strings.Repeat("+", 16) + "end"}, d.tree())
}

func TestMkdirAndRm(t *testing.T) {
	d := newDesk(t, tree{"file": "", "full/a": ""})
	d.ok("mkdir", args{"path": "a/b"})
	d.ok("mkdir", args{"path": "a/b"})
	d.fails("mkdir", args{"path": "file"}, "file: ")
	d.ok("rm", args{"path": "a/b"})
	d.ok("rm", args{"path": "file"})
	d.fails("rm", args{"path": "file"}, "does not exist")
	d.fails("rm", args{"path": "full"}, "set recursive")
	d.ok("rm", args{"path": "full", "recursive": true})
	assert.Equal(t, "a/", d.ok("ls", nil))
}

func TestRenameAndCopy(t *testing.T) {
	d := newDesk(t, tree{"a": "1", "b": "2", "d/e/f": "3", "d/link": "-> ../.env"})
	for _, name := range []string{"rename", "copy"} {
		d.fails(name, args{"path": "a", "destination": "b"}, "set overwrite")
		d.fails(name, args{"path": "a", "destination": "d", "overwrite": true}, "such as d/a")
		d.fails(name, args{"path": "a", "destination": "new/"}, "such as new/a")
		d.fails(name, args{"path": "a", "destination": "./a", "overwrite": true}, "itself")
		d.fails(name, args{"path": "d", "destination": "d/e/d"}, "itself")
		d.fails(name, args{"path": "missing", "destination": "new"}, "does not exist")
	}
	d.ok("copy", args{"path": "d", "destination": "x/copy"})
	d.ok("rename", args{"path": "d/e", "destination": "y/moved"})
	d.ok("rename", args{"path": "a", "destination": "b", "overwrite": true})
	d.ok("rename", args{"path": "b", "destination": "B"})
	assert.Equal(t, tree{"B": "1", "y/moved/f": "3", "d/link": "-> ../.env", "x/copy/e/f": "3", "x/copy/link": "-> ../.env"}, d.tree())
}

// FuzzEdit holds an edit to a plain replacement, line endings aside.
func FuzzEdit(f *testing.F) {
	f.Add("a\r\nb\na\nb", "a\nb", "b\n\na")
	f.Fuzz(func(t *testing.T, content, oldText, newText string) {
		plain := strings.NewReplacer("\r\n", "\n").Replace
		all := plain(content) + "|" + plain(oldText) + "|" + plain(newText)
		if !utf8.ValidString(all) || strings.ContainsAny(all, "\x00\r\uFEFF>") {
			t.Skip()
		}
		d := newDesk(t, tree{"f": content})
		_, err := d.call(t.Context(), "edit", args{"path": "f", "old_text": oldText, "new_text": newText, "replace_all": true})
		want := plain(content)
		if err == nil {
			want = strings.ReplaceAll(want, plain(oldText), plain(newText))
		}
		assert.Equal(t, want, plain(d.tree()["f"]))
	})
}
