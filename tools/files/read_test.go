package files_test

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestLooking(t *testing.T) {
	d := newDesk(t, tree{"b.txt": "abc", "a/x": ""})
	assert.Equal(t, d.dir, d.ok("cwd", nil))
	assert.Equal(t, "a/\nb.txt", d.ok("ls", nil))
	assert.Equal(t, "x", d.ok("ls", args{"path": "a"}))
	d.fails("ls", args{"path": "b.txt"}, "is a file")
	d.fails("ls", args{"path": "c"}, "c does not exist")
	for path, want := range map[string]string{"a": "true: a folder", "b.txt": "true: a file of 3 bytes", "c/d": "false", "b.txt/d": "false"} {
		assert.Equal(t, want, d.ok("exists", args{"path": path}))
	}
}

func TestListsAreBounded(t *testing.T) {
	d := newDesk(t, nil)
	d.agent.MaxToolOutput = 300
	for i := range 50 {
		d.put(tree{fmt.Sprint("файл-", i): "строка"})
	}
	assert.Contains(t, d.ok("ls", nil), "[cut: ")
	assert.Contains(t, d.ok("glob", args{"pattern": "*"}), "[cut: ")
	assert.Contains(t, d.ok("find_text", args{"text": "строка"}), "[cut: ")
}

func TestReadFile(t *testing.T) {
	d := newDesk(t, tree{"a": "1\n2\n3", "empty": "", "binary": "a\x00", "bom": "\uFEFFé", "utf16": "\xFF\xFEh\x00i\x00", "latin": "caf\xE9", "d/x": ""})
	for path, want := range map[string]string{"a": "1\n2\n3", "empty": "(the file is empty)", "bom": "é", "utf16": "hi", "latin": "caf?"} {
		assert.Equal(t, want, d.ok("read_file", args{"path": path}))
	}
	assert.Equal(t, "2\n[there is more; read on with offset 3]", d.ok("read_file", args{"path": "a", "offset": 2, "limit": 1}))
	d.fails("read_file", args{"path": "a", "offset": 4}, "only 3 lines")
	d.fails("read_file", args{"path": "binary"}, "binary file of 2 bytes")
	d.fails("read_file", args{"path": "d"}, "is a folder")
}

func TestPagesAddUpToTheFile(t *testing.T) {
	content := strings.Repeat("a short line\n", 2000) + strings.Repeat("€", 20000) + "\nthe end"
	d := newDesk(t, tree{"a": content})
	d.agent.MaxToolOutput = 5000
	note := regexp.MustCompile(`(?:\n\[line \d+ is cut|\[there is more); read on with offset (\d+)(?: and skip (\d+))?\]$`)
	var read strings.Builder
	for offset, skip := 1, 0; ; {
		page := d.ok("read_file", args{"path": "a", "offset": offset, "skip": skip})
		read.WriteString(note.ReplaceAllString(page, ""))
		next := note.FindStringSubmatch(page)
		if next == nil {
			break
		}
		offset, _ = strconv.Atoi(next[1])
		skip, _ = strconv.Atoi(next[2])
	}
	assert.Equal(t, content, read.String())
}
