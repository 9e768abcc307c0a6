//go:build unix

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/keeltest"
)

// reader does what the README says, in its order, on free ports.
type reader struct {
	*rig
	http string
	// run stands in for RUN: the latest run that curl or the trigger started.
	run      string
	commands map[string]*process
	verdicts *nats.Subscription
	// prelude is the lines that change the shell, which each later command repeats.
	prelude string
}

func TestTheREADMEsCommandsWork(t *testing.T) {
	r := &reader{http: fmt.Sprint("127.0.0.1:", keeltest.FreePort(t)), commands: map[string]*process{}}
	r.rig = newRig(t, "", func(req keeltest.Request, reply *keeltest.Reply) {
		if results := req.Results(); results != nil {
			reply.Say("It is ", results[0])
		} else {
			reply.Call("lookup_order", `{"id":"7"}`)
		}
	})
	if _, err := exec.LookPath("curl"); err != nil {
		t.Skip("needs curl on PATH")
	}
	r.moveToDisk()
	r.write(".env", "MODEL_URL="+r.model.URL)
	readme, err := os.ReadFile("../../README.md")
	require.NoError(t, err)
	for _, block := range regexp.MustCompile("(?s)```(\\w*)\n(.*?)```").FindAllStringSubmatch(string(readme), -1) {
		r.followBlock(block[1], block[2])
	}

	r.printed("runtime --prompt", "offline scripted model")
	r.printed("kctl runs", "And 9?")
	r.printed("kctl triggers", "triage")
	r.printed("curl -N", `"type":"run.ended"`)
	for _, command := range []string{"kctl ask", "kctl watch", "kctl replay RUN", "kctl fork"} {
		r.printed(command, "shipped")
	}
	r.printed("kctl test", "run.jsonl")
	r.printed("kctl console", "http://"+r.http+"/#code=")
	if !hasNATSCLI() {
		t.Skip("the lines with nats were left out; they need it on PATH: go install github.com/nats-io/natscli/nats@v0.5.0")
	}
	r.printed("nats request", `"status":"completed","output":"It is `)
	r.printed("nats sub", `"type":"tool.result"`)
	r.printed("nats sub", `"type":"run.ended"`)
}

func hasNATSCLI() bool {
	_, err := exec.LookPath("nats")
	return err == nil
}

func (r *reader) followBlock(language, block string) {
	switch language {
	case "yaml":
		r.write("keel.yaml", block)
	case "markdown":
		require.NoError(r.t, os.MkdirAll(filepath.Join(r.dir, "skills", "triage"), 0o700))
		r.write("skills/triage/SKILL.md", block)
		var err error
		r.verdicts, err = r.nc.SubscribeSync("shop.payments.triaged")
		require.NoError(r.t, err)
		require.NoError(r.t, r.nc.Flush())
		keeltest.Eventually(r.t, "the trigger to run", func() bool {
			triggers, _ := r.client.Triggers(r.ctx)
			return len(triggers) == 1 && triggers[0].Running
		})
	case "sh":
		for line := range strings.Lines(block) {
			command, _, _ := strings.Cut(line, " #")
			r.enter(strings.TrimSpace(strings.Replace(command, "go run ./cmd/", "", 1)))
		}
	default:
		require.FailNow(r.t, "nothing tests the README's block of "+language)
	}
}

func (r *reader) enter(command string) {
	switch {
	case command == "go test ./...", command == "go install ./cmd/...": // This test, and the build in TestMain.
	case command == "runtime &":
		r.serve("--http", r.http)
	case strings.HasPrefix(command, "eval "):
		r.prelude += command + "; "
	case strings.HasPrefix(command, "nats reply") && !hasNATSCLI():
		r.service("shop.orders.get", func(*nats.Msg) string { return "shipped" })
	case strings.HasPrefix(command, "nats ") && !hasNATSCLI():
	default:
		line, background := strings.CutSuffix(strings.ReplaceAll(command, "RUN", r.run), "&")
		p := r.spawn("sh", "-c", "exec 2>&1; "+r.prelude+"exec "+line)
		r.commands[command] = p
		if background {
			keeltest.Eventually(r.t, command+" to listen", func() bool { return p.stdout.String() != "" })
			return
		}
		require.Equal(r.t, 0, r.exitCode(p), command)
		switch {
		case strings.HasPrefix(command, "curl --"):
			r.noteRun(p.stdout.String())
		case strings.HasPrefix(command, "kctl emit"):
			verdict, err := r.verdicts.NextMsgWithContext(r.ctx)
			require.NoError(r.t, err)
			assert.Regexp(r.t, `"status":"completed","output":"It is .*shipped`, string(verdict.Data))
			r.noteRun(string(verdict.Data))
		}
	}
}

func (r *reader) noteRun(reply string) {
	run := regexp.MustCompile(`"run":"(\w+)"`).FindStringSubmatch(reply)
	require.NotNil(r.t, run, reply)
	r.run = run[1]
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
	require.FailNow(r.t, "the README does not show "+prefix)
}
