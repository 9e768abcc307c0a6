package files_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

const (
	// shiftJIS is "# 表示 日本語x", in which the second byte of 表 is a backslash, and a line of code.
	shiftJIS  = "# \x95\\\x8E\xA6 \x93\xFA\x96{\x8C\xEAx\nname = 1\n"
	iso2022JP = "# \x1b$BF|K\\\x1b(B\nname = 1\n"
)

func TestWriteFileKeepsTheFormat(t *testing.T) {
	for name, c := range map[string]struct{ file, content, want string }{
		"CRLF":             {"a\r\nb\r\n", "x\ny\r\nz\n", "x\r\ny\r\nz\r\n"},
		"CR":               {"a\rb\r", "x\ny\n", "x\ry\r"},
		"CRLF asked for":   {"a\n", "x\r\n", "x\r\n"},
		"mixed":            {"a\r\nb\nc\r\n\nd\r\n\r\n", "new\na\nB\nc\n\nd\n\nend", "new\r\na\r\nB\nc\r\n\nd\r\n\r\nend"},
		"BOM":              {"\uFEFFa\r\n", "é\n", "\uFEFFé\r\n"},
		"BOM given too":    {"\uFEFFa", "\uFEFFb", "\uFEFFb"},
		"UTF-16LE":         {"\xFF\xFEa\x00\r\x00\n\x00", "é\n", "\xFF\xFE\xE9\x00\r\x00\n\x00"},
		"UTF-16BE":         {"\xFE\xFF\x00a", "b", "\xFE\xFF\x00b"},
		"UTF-16, no mark":  {"a\x00b\x00", "é", "\xE9\x00"},
		"UTF-32":           {"\xFF\xFE\x00\x00a\x00\x00\x00", "b", "\xFF\xFE\x00\x00b\x00\x00\x00"},
		"Latin-1":          {"caf\xE9\r\n", "tea\n", "tea\r\n"},
		"its own ?":        {"caf\xE9\nwhy?\n", "why?\n", "why?\n"},
		"binary":           {"\x89PNG\r\n\x00\x00", "é\n", "é\n"},
		"no declaration":   {"# Live coding: tips\n", "# Live coding: tips\né", "# Live coding: tips\né"},
		"declared no more": {"# coding: latin-1\n", "# coding: utf-8\né", "# coding: utf-8\né"},
	} {
		d := newDesk(t, tree{"f": c.file})
		d.ok("write_file", args{"path": "f", "content": c.content})
		assert.Equal(t, tree{"f": c.want}, d.tree(), name)
	}
}

func TestWhatALegacyEncodingCannotHoldIsRefused(t *testing.T) {
	content := tree{
		"sjis": shiftJIS, "jis": iso2022JP, "latin": "caf\xE9\nname = 1\n",
		"xml": `<?xml version="1.0" encoding="ISO-8859-1"?><name/>`, "py": "#!/bin/python\n# -*- coding: cp1252 -*-\nname = 1\n",
		"html": `<html><head><meta charset="Shift_JIS"></head>name`,
	}
	d := newDesk(t, content)
	for path, file := range content {
		d.fails("edit", edit(path, "name", "名é"), "may have only ASCII")
		d.fails("batch_edit", args{"edits": []args{edit(path, "name", "x1"), edit(path, "x1", "é")}}, "may have only ASCII")
		d.fails("write_file", args{"path": path, "content": strings.ToValidUTF8(file, "") + "é"}, "may have only ASCII")
	}
	d.fails("edit", edit("sjis", `\`, "/"), "a part of one of its characters")
	d.fails("edit", edit("jis", "F|", "x"), "a part of one of its characters")
	d.fails("write_file", args{"path": "sjis", "content": d.ok("read_file", args{"path": "sjis"})}, "would be lost")
	d.fails("write_file", args{"path": "latin", "content": "le caf?\nname = 1\n"}, "would be lost")
	d.fails("edit", edit("latin", "caf?\nname", "caf?\nid"), "match only the text beside it")
	assert.Equal(t, content, d.tree())

	d.ok("edit", edit("sjis", "x\nname", "y\nid"))
	d.ok("edit", edit("jis", "name", "id"))
	assert.Equal(t, strings.Replace(shiftJIS, "x\nname", "y\nid", 1), d.tree()["sjis"])
	assert.Equal(t, strings.Replace(iso2022JP, "name", "id", 1), d.tree()["jis"])
}
