//go:build unix

package e2e

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/keeltest"
)

// guideTests has the guides that need more than to be followed: something set up first, or checked afterwards.
var guideTests = map[string]func(r *reader, follow func()){
	"guide-go.md": func(r *reader, follow func()) {
		if testing.Short() {
			r.t.Skip("builds a program")
		}
		clone, err := filepath.Abs("../..")
		require.NoError(r.t, err)
		r.enter = func(command, comment string) {
			if !strings.HasPrefix(command, "go ") {
				r.runCommand(command, comment)
				return
			}
			// A build may take longer than a reader waits for other commands.
			cmd := r.command("sh", "-c", command)
			cmd.Env = append(cmd.Env, "KEEL="+clone, "GOWORK=")
			out, err := cmd.CombinedOutput()
			require.NoError(r.t, err, "%s: %s", command, out)
		}
		follow()
		first := runID.FindString(r.commands["./shop"].stdout.String())
		r.printed("./shop approve", first+" completed")
	},
	"guide-events.md": func(r *reader, follow func()) {
		var posted output
		chat := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			_, _ = io.Copy(&posted, req.Body)
			w.WriteHeader(http.StatusServiceUnavailable) // The guide shows a delivery that waits.
		}))
		r.t.Cleanup(chat.Close)
		r.write(".env", "CHAT_URL="+chat.URL)
		follow()
		r.await(&posted, `{"text":"checkout completed: I called ls`)
	},
	"guide-testing.md": func(r *reader, follow func()) {
		follow()
		assert.Contains(r.t, r.read("report.xml"), `tests="1" failures="0"`)
		assert.Equal(r.t, "all free", r.read("prices.csv"), "only the bad run wrote it")
	},
}

func TestTheGuidesWork(t *testing.T) {
	pages, err := filepath.Glob("../../docs/guide-*.md")
	require.NoError(t, err)
	require.NotEmpty(t, pages)
	for _, page := range pages {
		t.Run(filepath.Base(page), func(t *testing.T) {
			r := newReader(t, echo)
			if test := guideTests[filepath.Base(page)]; test != nil {
				test(r, func() { r.followPage(page) })
			} else {
				r.followPage(page)
			}
			assert.Empty(t, r.model.Requests(), "a guide needs only the offline model")
		})
	}
}

var (
	fencedBlock = regexp.MustCompile("(?s)```(\\w*)\n(.*?)```")
	fileComment = regexp.MustCompile(`^(?:#|//) (\S*\.\w+)\n`)
	skillName   = regexp.MustCompile(`^---\nname: (\S+)`)
	runID       = regexp.MustCompile(`\br_[a-z0-9]+`)
)

// reader does what a page says, in its order, in an empty folder and on free ports.
type reader struct {
	*rig
	http string
	// variables is a file of the shell's variables, which each command reads and then writes.
	variables string
	// enter runs a line of an sh block. A test may wrap it, to stand in for some commands.
	enter func(command, comment string)
	// commands is all that were started, and latest those whose output the next text block may show.
	commands   map[string]*process
	latest     []*process
	background []*process
	// again repeats the latest command, if its comment says that its result takes a moment.
	again func()
}

func newReader(t *testing.T, model func(keeltest.Request, *keeltest.Reply)) *reader {
	r := &reader{rig: newRig(t, "", model), commands: map[string]*process{}}
	if _, err := exec.LookPath("curl"); err != nil {
		t.Skip("needs curl on PATH")
	}
	r.http, r.enter = fmt.Sprint("127.0.0.1:", keeltest.FreePort(t)), r.runCommand
	r.variables = filepath.Join(t.TempDir(), "variables")
	require.NoError(t, os.WriteFile(r.variables, nil, 0o600))
	return r
}

// followPage goes through a page's blocks. It runs sh, expects text as output, and saves the others as files.
// It leaves out mermaid, and console, which is for what needs Docker or Kubernetes.
func (r *reader) followPage(page string) {
	content, err := os.ReadFile(page)
	require.NoError(r.t, err)
	onFreePorts := strings.NewReplacer("127.0.0.1:8420", r.http, "localhost:8420", r.http, "127.0.0.1:4222", r.url, "localhost:4222", r.url)
	for _, block := range fencedBlock.FindAllStringSubmatch(onFreePorts.Replace(string(content)), -1) {
		switch language, body := block[1], block[2]; language {
		case "mermaid", "console":
		case "text":
			r.expect(body)
		case "sh":
			r.latest = nil
			for line := range strings.Lines(strings.ReplaceAll(body, "\\\n", "")) {
				command, comment, _ := strings.Cut(line, " # ")
				r.enter(strings.TrimSpace(command), strings.TrimSpace(comment))
			}
		default:
			r.save(language, body)
		}
	}
}

// save writes a block to the file that a comment on its first line names. A skill goes
// to its usual folder, and other YAML to keel.yaml.
func (r *reader) save(language, body string) {
	name := "keel.yaml"
	switch file, skill := fileComment.FindStringSubmatch(body), skillName.FindStringSubmatch(body); {
	case file != nil:
		name = file[1]
	case skill != nil:
		name = filepath.Join("skills", skill[1], "SKILL.md")
	case language != "yaml":
		require.FailNow(r.t, "nothing tests this block of "+language, body)
	}
	require.NoError(r.t, os.MkdirAll(filepath.Join(r.dir, filepath.Dir(name)), 0o700))
	r.write(name, body)
}

// runCommand starts a command that ends in &, and runs any other to its end. That must exit
// with 0, unless its comment begins "exits with 1".
func (r *reader) runCommand(command, comment string) {
	r.again = nil
	line, inBackground := strings.CutSuffix(command, "&")
	switch {
	case inBackground && strings.HasPrefix(line, "runtime"):
		r.connect(r.shell(command, "KEEL_HTTP="+r.http+"; exec "+line))
	case inBackground:
		p := r.shell(command, "exec 2>&1; exec "+line)
		r.background = append(r.background, p)
		keeltest.Eventually(r.t, command+" to listen", func() bool { return p.stdout.String() != "" })
	default:
		code := 0
		if strings.HasPrefix(comment, "exits with 1") {
			code = 1
		}
		run := func() {
			require.Equal(r.t, code, r.exitCode(r.shell(command, "exec 2>&1\n"+line+"\n"+`export -p > "$0"`)), command)
		}
		run()
		if strings.Contains(comment, "a moment") {
			r.again = run
		}
	}
}

func (r *reader) shell(command, script string) *process {
	p := r.spawn("sh", "-aec", `. "$0"; `+script, r.variables)
	r.commands[command], r.latest = p, append(r.latest, p)
	return p
}

// expect waits until each line has been printed, by the latest sh block or by a command in the
// background. Run ids and the widths of columns may differ, and … stands for any text.
func (r *reader) expect(lines string) {
	plain := func(s string) string { return strings.Join(strings.Fields(runID.ReplaceAllString(s, "RUN")), " ") }
	for line := range strings.Lines(lines) {
		pattern := regexp.MustCompile(strings.ReplaceAll(regexp.QuoteMeta(plain(line)), "…", ".*"))
		keeltest.Eventually(r.t, fmt.Sprintf("%q to be printed", line), func() bool {
			for _, p := range slices.Concat(r.latest, r.background) {
				if pattern.MatchString(plain(p.stdout.String())) {
					return true
				}
			}
			if r.again != nil {
				r.again()
			}
			return false
		})
	}
}

// printed waits for text from the command that starts with prefix.
func (r *reader) printed(prefix, text string) {
	r.t.Helper()
	for command, p := range r.commands {
		if strings.HasPrefix(command, prefix) {
			r.await(&p.stdout, text)
			return
		}
	}
	require.FailNow(r.t, "the page does not show "+prefix)
}
