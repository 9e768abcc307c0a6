package config

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"
	"pgregory.net/rapid"
)

func edit(document, change string) (string, error) {
	path, value, sets := strings.Cut(change, "=")
	if sets {
		return setKey(document, strings.Split(path, "."), stringNode(value))
	}
	return deleteKey(document, strings.Split(path, "."))
}

func TestOnlyTheEntryChanges(t *testing.T) {
	for _, c := range [][3]string{
		{"", "a.b=x", "a:\n  b: x\n"},
		{"# note", "a=x", "# note\na: x\n"},
		{"---\n", "a=x", "---\na: x\n"},
		{"a:   1   # one\n\n\nb:   2\n", "a=true", "a: \"true\"   # one\n\n\nb:   2\n"},
		{"a: # none yet\nb: 2\n", "a.c=x", "a: # none yet\n  c: x\nb: 2\n"},
		{"a:\n    b: 1\n    # c: 2\n\n# next\nz: 1\n", "a.d.e=x", "a:\n    b: 1\n    d:\n        e: x\n    # c: 2\n\n# next\nz: 1\n"},
		{"a:\n  b: 1\n  # c: 2\n\nz: 1", "y=x", "a:\n  b: 1\n  # c: 2\n\nz: 1\ny: x\n"},
		{"a: old # why\nb: 1\n", "a=one\ntwo", "a: |- # why\n  one\n  two\nb: 1\n"},
		{"a: old\n     # deep\nb: 1\n", "a=one\ntwo", "a: \"one\\ntwo\"\n     # deep\nb: 1\n"},
		{"a: | # why\n  one\n  # text\n\n  b: two\n\nb: 1\n", "a=x", "a: x # why\n\nb: 1\n"},
		{"a: |\n  one", "b=x", "a: |\n  one\nb: x\n"},
		{"a: # why\n- 1\n- 2\nb: 1\n", "a=x", "a: x # why\nb: 1\n"},
		{"a: one\n  two\nb: 'it''s\n  so'\nc: \"\\\" }\"\n", "b", "a: one\n  two\nc: \"\\\" }\"\n"},
		{"é: {ü: 日本語, b: [1, \"]\"], # why\n    c: 3}\n", "é.b=x, y", "é: {ü: 日本語, b: \"x, y\", # why\n    c: 3}\n"},
		{"a: {}\n", "a.b.c=${X}", "a: {b: {c: \"${X}\"}}\n"},
		{"a: { b: 1, c: }\n", "a.d=x", "a: { b: 1, c: , d: x }\n"},
		{"a: {b: 1, c: 2}\n", "a.b", "a: {c: 2}\n"},
		{"a: {b: 1, c: 2}\n", "a.c", "a: {b: 1}\n"},
		{"{\n  \"a\": 1,\n  \"b\": 2\n}\n", "a", "{\n  \"b\": 2\n}\n"},
		{"# head\na:\n  b: 1\n  # c: 2\n\n# next\nz: 1\n", "a", "# head\n\n# next\nz: 1\n"},
		{"a:\n  b: 1\n", "a.b", "a:\n"},
		{"a: &x old\nb: *x\n", "a=new", "a: &x new\nb: *x\n"},
		{"a: &x {m: 1}\nb:\n  <<: *x\n", "b.m=x", "a: &x {m: 1}\nb:\n  <<: *x\n  m: x\n"},
	} {
		for _, newline := range []string{"\n", "\r\n"} {
			if newline != "\n" && !strings.Contains(c[0], "\n") {
				continue
			}
			got, err := edit(strings.ReplaceAll(c[0], "\n", newline), c[1])
			assert.NoError(t, err, c[0])
			assert.Equal(t, strings.ReplaceAll(c[2], "\n", newline), got)
		}
	}
}

func TestWhatCannotBeDoneSaysWhy(t *testing.T) {
	const document = "a: &x {m: {k: 1}}\nb: *x\nc: {<<: *x}\nd: text\n"
	for change, want := range map[string]string{
		"b.m=1": "b comes from an anchor", "c.m.j=1": "c.m comes from an anchor", "c.m": "c.m comes from an anchor",
		"a": "still in use", "d.e=1": "d has no keys", "e.f": "no such key",
	} {
		_, err := edit(document, change)
		assert.ErrorContains(t, err, want)
	}
}

func TestAnyTextCanBeSetAndRemovedAgain(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		document := rapid.SampledFrom([]string{"a:\n  b: 1 # one\n\n# z\nz: 2\n", "a: {b: 1}  # one\r\nz: 2\r\n"}).Draw(t, "document")
		text := rapid.OneOf(rapid.String(), rapid.StringMatching(`[ \n\t#:'"a{},|>&*-]{0,8}`))
		edited := document
		for range 2 {
			value := text.Draw(t, "value")
			var err error
			edited, err = edit(edited, "a.c="+value)
			require.NoError(t, err)
			var read struct{ A struct{ C string } }
			require.NoError(t, yaml.Unmarshal([]byte(edited), &read))
			require.Equal(t, value, read.A.C)
		}
		edited, err := edit(edited, "a.c")
		require.NoError(t, err)
		require.Equal(t, strings.Fields(document), strings.Fields(edited))
	})
}
