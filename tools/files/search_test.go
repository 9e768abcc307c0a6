package files_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGlob(t *testing.T) {
	d := newDesk(t, tree{"a.go": "", "s/b.go": "", "s/c.md": "", "s/t/d.go": "", "out/e.go": "", ".gitignore": "out/", ".git/f.go": ""})
	for pattern, want := range map[string]string{
		"*.go": "a.go", "**/*.go": "a.go s/b.go s/t/d.go", "./s/*.{go,md}": "s/b.go s/c.md", "*/*/*.go": "s/t/d.go",
		"s/**": "s/b.go s/c.md s/t/ s/t/d.go", "*/": "s/", "{a,s/t/d}.go": "a.go s/t/d.go", "out/*": "out/e.go", d.path("s/b.*"): "s/b.go",
	} {
		assert.Equal(t, strings.Fields(want), strings.Fields(d.ok("glob", args{"pattern": pattern})), pattern)
	}
	assert.Equal(t, "s/b.go", d.ok("glob", args{"pattern": "*.go", "path": "s"}))
	assert.Equal(t, "out/e.go\ns/b.go", d.ok("glob", args{"pattern": "*/*.go", "include_ignored": true}))
	assert.Contains(t, d.ok("glob", args{"pattern": "missing/*"}), "no matches")
	d.fails("glob", args{"pattern": "[a"}, "not a glob")
}

func TestFindText(t *testing.T) {
	d := newDesk(t, tree{"a.go": "x\r\nf(a.b)\r\n", "s/b.md": "F(A.B)\nf(axb)", "binary": "f(a.b)\x00", "utf16": "\xFF\xFEh\x00i\x00", ".git/c": "f(a.b)"})
	assert.Equal(t, "a.go:2:f(a.b)", d.ok("find_text", args{"text": "f(a.b)"}))
	assert.Equal(t, "a.go:2:f(a.b)\ns/b.md:1:F(A.B)", d.ok("find_text", args{"text": "f(a.b)", "ignore_case": true}))
	assert.Equal(t, "a.go:2:f(a.b)\ns/b.md:2:f(axb)", d.ok("find_text", args{"pattern": `^f.a.b.$`}))
	assert.Equal(t, "utf16:1:hi", d.ok("find_text", args{"text": "hi"}))
	for _, a := range []args{{"glob": "*.md"}, {"glob": "s/**"}, {"path": "s"}, {"path": "s/b.md"}} {
		a["text"] = "f("
		assert.Equal(t, "s/b.md:2:f(axb)", d.ok("find_text", a))
	}
	d.fails("find_text", args{"pattern": "f("}, "give text")
	d.fails("find_text", args{}, "either text or pattern")
	d.fails("find_text", args{"text": "f", "path": "binary"}, "binary file")
}

func TestFindTextInLargeFiles(t *testing.T) {
	const chunk = 256 << 10
	d := newDesk(t, tree{
		"lines": strings.Repeat("hay\n", chunk) + "needle\n" + strings.Repeat("hay\n", chunk) + "needle",
		"long":  strings.Repeat("€", chunk/3) + "needle" + strings.Repeat("€", chunk) + "needle\nneedle",
	})
	assert.Equal(t, fmt.Sprintf("lines:%d:needle\nlines:%d:needle", chunk+1, 2*chunk+2), d.ok("find_text", args{"text": "needle", "path": "lines"}))
	assert.Regexp(t, "^long:1:…€+needle€+…\nlong:2:needle$", d.ok("find_text", args{"text": "needle", "path": "long"}))
}

// FuzzFindText holds the search's short cuts to what package regexp says of each line.
func FuzzFindText(f *testing.F) {
	const sample = "Alpha beta\n\nBETA@[`{z\nÉcole gamma42\nalphabet\nZZ top"
	for _, pattern := range []string{
		`beta`, `(?i)beta@\[`, `alpha|gamma`, `(?i:ALPHA) b|ZZ`, `^$`, `a*`, `(xyz)?top`, `(xyz){0,2}top`, `\d+$`, `(?i)école`, `Z{2}|`, `a\nb`, `[a-c]{2}`,
	} {
		f.Add(pattern, sample)
	}
	f.Fuzz(func(t *testing.T, pattern, content string) {
		re, err := regexp.Compile(pattern)
		if err != nil || pattern == "" || !utf8.ValidString(content) || len(content) > 200 ||
			strings.HasPrefix(content, "-> ") || strings.ContainsAny(content, "\x00\r\uFEFF\uFFFD\u212A\u017F") {
			t.Skip()
		}
		want, number := []string{}, 0
		for line := range strings.Lines(content) {
			if number, line = number+1, strings.TrimSuffix(line, "\n"); re.MatchString(line) {
				want = append(want, fmt.Sprintf("f:%d:%s", number, line))
			}
		}
		got := newDesk(t, tree{"f": content}).ok("find_text", args{"pattern": pattern})
		assert.Equal(t, strings.Join(want, "\n"), strings.TrimPrefix(got, "(no matches outside what git ignores)"))
	})
}

func TestSearchIgnoresWhatGitDoes(t *testing.T) {
	if _, err := exec.LookPath("git"); err != nil {
		t.Skip("git is not installed")
	}
	d := newDesk(t, nil)
	git := func(arguments ...string) string {
		cmd := exec.CommandContext(t.Context(), "git", append([]string{"-c", "core.excludesFile=" + os.DevNull}, arguments...)...)
		cmd.Dir = d.dir
		out, err := cmd.Output()
		require.NoError(t, err)
		return string(out)
	}
	git("init")
	d.put(tree{
		".git/info/exclude": "local*\n",
		".gitignore": "# note\n*.log\r\n!keep.log\n/top\nbuild/\n!build/kept\ndoc/*.txt\na/**/z\ncache/**\n!cache/kept\n" +
			"{x,y}\n\\#hash\n\\!bang\nspace  \nv[[:digit:]]\nn[!a]\n!local-kept\n**/any/where\n[\n",
		"s/.gitignore": "!*.log\n/only\nt/deep\n",
		"w/.gitignore": "*\n!*/\n!*.go\n",
	})
	for name := range strings.FieldsSeq(`a.log keep.log s/a.log sibling/a.log top s/top build/kept s/build/a t/build doc/a.txt doc/d/a.txt
		s/doc/a.txt a/z a/b/c/z b/z cache/a cache/kept x {x,y} #hash !bang space v1 vx na nb local1 s/local2 local-kept s/any/where
		any/where only s/only s/t/only s/t/deep w/a w/d/a.go w/d/b [`) {
		d.put(tree{name: "needle"})
	}
	for _, folder := range []string{".", "s", "s/t", "w/d"} {
		var want []string
		for name := range strings.FieldsSeq(git("ls-files", "--others", "--exclude-standard", folder)) {
			if filepath.Base(name) != ".gitignore" {
				want = append(want, name+":1:needle")
			}
		}
		assert.ElementsMatch(t, want, strings.Fields(d.ok("find_text", args{"text": "needle", "path": folder})), folder)
	}
}

func TestARepositoryInsideAnotherHasItsOwnRules(t *testing.T) {
	d := newDesk(t, tree{".gitignore": "*.log", "in/.git/info/exclude": "b", "in/a.log": "x", "in/b": "x", "z.log": "x"})
	assert.Equal(t, "in/a.log:1:x", d.ok("find_text", args{"text": "x"}))
}

// BenchmarkFindText searches Go's source tree in turn with grep -r, and reports the ratio.
func BenchmarkFindText(b *testing.B) {
	goroot, err := exec.Command("go", "env", "GOROOT").Output()
	require.NoError(b, err)
	d := newDesk(b, nil)
	d.dir, d.agent.MaxToolOutput = filepath.Join(strings.TrimSpace(string(goroot)), "src"), 1<<20
	for _, c := range []struct {
		name, flags, query string
		args               args
	}{
		{"literal", "-rF", "ErrDeadlineExceeded", args{"text": "ErrDeadlineExceeded"}},
		{"caseless", "-rFi", "deadlineexceeded", args{"text": "deadlineexceeded", "ignore_case": true}},
		{"pattern", "-rE", `func \w+Handler\(`, args{"pattern": `func \w+Handler\(`}},
		{"choice", "-rE", `FIXME|XXX|HACK`, args{"pattern": `FIXME|XXX|HACK`}},
		{"classes", "-rE", `[g-z]{24}[0-9]`, args{"pattern": `[g-z]{24}[0-9]`}},
	} {
		b.Run(c.name, func(b *testing.B) {
			var grep time.Duration
			for b.Loop() {
				require.NotContains(b, d.ok("find_text", c.args), "[cut: ")
				b.StopTimer()
				began := time.Now()
				cmd := exec.Command("grep", c.flags, c.query, d.dir)
				cmd.Env = []string{"LC_ALL=C"} // Its fastest locale.
				_, _ = cmd.Output()            // With output to /dev/null it would stop at the first match.
				grep += time.Since(began)
				require.Contains(b, []int{0, 1}, cmd.ProcessState.ExitCode())
				b.StartTimer()
			}
			b.ReportMetric(float64(b.Elapsed())/float64(grep), "x-grep")
		})
	}
}
