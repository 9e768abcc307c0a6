// Package doctor looks at a project and at its runtime, and says what is wrong and
// how to mend it. It changes nothing.
package doctor

import (
	"context"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
)

// Status is how a check came out.
type Status string

// The statuses. Only Fail means that something is broken.
const (
	OK   Status = "ok"
	Warn Status = "warn"
	Fail Status = "fail"
)

// Finding is one thing that a check found. A check may find several.
type Finding struct {
	Check  string `json:"check"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	Fix    string `json:"fix,omitempty"`
}

// Options says what to look at.
type Options struct {
	// Config is the path of a keel.yaml, or "" for none.
	Config string
	// Connect reaches the server. Its error is shown as it is, with the fix on its second line.
	Connect func() (*nats.Conn, error)
	// NotStarted, if it is set, is the error of Connect's that is only a warning.
	NotStarted error
	// StuckAfter is how long a run that is not waiting may go without an event.
	StuckAfter time.Duration
	// CallModels makes one short call, which is paid for, to each model that an agent uses.
	CallModels bool
}

// mostListed keeps one fault of many runs from filling the screen.
const mostListed = 10

// visit is one examination.
type visit struct {
	Options
	report func(Finding)
	// check names the one under way, and found says that it has reported something.
	check string
	found bool

	// These are nil unless the server has Keel's streams.
	bus    *bus.Bus
	client *keel.Client
	// runtimes is the metadata of each live one.
	runtimes []map[string]string
	project  project
}

// Examine makes every check that it can, and reports each finding as it is made.
func Examine(ctx context.Context, opts Options, report func(Finding)) {
	v := &visit{Options: opts, report: report}
	v.run(ctx, "config", v.checkConfig)
	nc, err := opts.Connect()
	if err == nil {
		defer nc.Close()
	}
	v.run(ctx, "server", func(ctx context.Context) error { return v.checkServer(ctx, nc, err) })
	if v.bus != nil {
		v.run(ctx, "runtimes", v.checkRuntimes)
		v.run(ctx, "streams", v.checkStreams)
		v.run(ctx, "flush", v.checkFlush)
		v.run(ctx, "space", v.checkSpace)
	}
	v.run(ctx, "providers", v.checkProviders)
	v.run(ctx, "mcp", v.checkMCP)
	if v.bus != nil {
		v.run(ctx, "triggers", v.checkTriggers)
		v.run(ctx, "runs", v.checkRuns)
		v.run(ctx, "set aside", v.checkAsides)
	}
}

func (v *visit) run(ctx context.Context, name string, check func(context.Context) error) {
	if v.check, v.found = name, false; ctx.Err() != nil {
		return
	}
	if err := check(ctx); err != nil {
		v.say(Fail, "the check could not be made: "+err.Error(), "check the server's log and this user's permissions, and try again")
	}
}

func (v *visit) say(status Status, detail, fix string) {
	v.found = true
	v.report(Finding{Check: v.check, Status: status, Detail: detail, Fix: fix})
}

// otherwise says that all is well, unless the check has found something.
func (v *visit) otherwise(detail string) {
	if !v.found {
		v.say(OK, detail, "")
	}
}
