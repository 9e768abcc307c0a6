// Package doctor is kctl doctor: it checks a project and its runtime, and says what is wrong
// and how to fix it. It changes nothing. Begin at [Examine], which lists the checks in order.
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

// maxListed keeps one fault of many runs from filling the screen.
const maxListed = 10

// checker holds what earlier checks have learned, for later ones.
type checker struct {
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
	c := &checker{Options: opts, report: report}
	c.run(ctx, "config", c.checkConfig)
	nc, err := opts.Connect()
	if err == nil {
		defer nc.Close()
	}
	c.run(ctx, "server", func(ctx context.Context) error { return c.checkServer(ctx, nc, err) })
	if c.bus != nil {
		c.run(ctx, "runtimes", c.checkRuntimes)
		c.run(ctx, "streams", c.checkStreams)
		c.run(ctx, "flush", c.checkFlush)
		c.run(ctx, "space", c.checkSpace)
		c.run(ctx, "archive", c.checkArchive)
	}
	c.run(ctx, "providers", c.checkProviders)
	c.run(ctx, "mcp", c.checkMCP)
	if c.bus != nil {
		c.run(ctx, "triggers", c.checkTriggers)
		c.run(ctx, "runs", c.checkRuns)
		c.run(ctx, "set aside", c.checkDamage)
	}
}

func (c *checker) run(ctx context.Context, name string, check func(context.Context) error) {
	if ctx.Err() != nil {
		return
	}
	c.check, c.found = name, false
	if err := check(ctx); err != nil {
		c.add(Fail, "the check could not be made: "+err.Error(), "check the server's log and this user's permissions, and try again")
	}
}

func (c *checker) add(status Status, detail, fix string) {
	c.found = true
	c.report(Finding{Check: c.check, Status: status, Detail: detail, Fix: fix})
}

// okIfNoFindings reports OK, unless the current check has already reported something.
func (c *checker) okIfNoFindings(detail string) {
	if !c.found {
		c.add(OK, detail, "")
	}
}
