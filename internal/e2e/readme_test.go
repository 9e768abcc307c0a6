//go:build unix

package e2e

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/internal/keeltest"
)

// readme stands in for the commands of the README that a test cannot enter as they are written.
type readme struct {
	*reader
	// run stands in for RUN: the latest run that curl or the trigger started.
	run string
}

func TestTheREADMEsCommandsWork(t *testing.T) {
	r := &readme{reader: newReader(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if results := req.Results(); results != nil {
			reply.Say("It is ", results[0])
		} else {
			reply.Call("lookup_order", `{"id":"7"}`)
		}
	})}
	r.enter = r.adapt
	r.moveToDisk()
	r.write(".env", "MODEL_URL="+r.model.URL)
	r.followPage("../../README.md")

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

func (r *readme) adapt(command, comment string) {
	command = strings.TrimPrefix(command, "go run ./cmd/")
	switch {
	case command == "go test ./...", command == "go install ./cmd/...": // This test, and the build in TestMain.
	case strings.HasPrefix(command, "nats reply") && !hasNATSCLI():
		r.service("shop.orders.get", func(*nats.Msg) string { return "shipped" })
	case strings.HasPrefix(command, "nats ") && !hasNATSCLI():
	case command == "kctl triggers":
		keeltest.Eventually(r.t, "the trigger to run", func() bool {
			triggers, _ := r.client.Triggers(r.ctx)
			return len(triggers) == 1 && triggers[0].Running
		})
		r.runCommand(command, comment)
	case strings.HasPrefix(command, "kctl emit"):
		r.emit(command)
	case strings.HasPrefix(command, "curl --"):
		r.runCommand(command, comment)
		r.noteRun(r.commands[command].stdout.String())
	default:
		filled := strings.ReplaceAll(command, "RUN", r.run)
		r.runCommand(filled, comment)
		r.commands[command] = r.commands[filled]
	}
}

// emit sends the event, and checks the trigger's reply.
func (r *readme) emit(command string) {
	verdicts, err := r.nc.SubscribeSync("shop.payments.triaged")
	require.NoError(r.t, err)
	require.NoError(r.t, r.nc.Flush())
	r.runCommand(command, "")
	verdict, err := verdicts.NextMsgWithContext(r.ctx)
	require.NoError(r.t, err)
	assert.Regexp(r.t, `"status":"completed","output":"It is .*shipped`, string(verdict.Data))
	r.noteRun(string(verdict.Data))
}

func (r *readme) noteRun(reply string) {
	run := regexp.MustCompile(`"run":"(\w+)"`).FindStringSubmatch(reply)
	require.NotNil(r.t, run, reply)
	r.run = run[1]
}
