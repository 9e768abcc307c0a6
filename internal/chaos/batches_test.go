//go:build linux

package chaos

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/events"
)

// burst is how many events a job is sent as, to a trigger with a batch. With 0 its trigger has none.
type burst int

const (
	// lone is closed by the clock.
	lone burst = 1
	// full is closed by its max, however far apart its events come.
	full burst = 3
)

// writeBatchSkills adds a skill for each kind of burst in a plan.
func (tr *trial) writeBatchSkills(p plan) {
	const form = "---\nname: burst-%d\ndescription: Handles a burst.\n" +
		"trigger: {type: event, event: shop.burst.%[1]d, session: \"{{ data.session }}\", batch: {key: \"{{ data.job }}\", %s}}\n---\nDo what it says.\n"
	for size, bounds := range map[burst]string{lone: "quiet: 200ms", full: "quiet: 1d, max: 3"} {
		if slices.ContainsFunc(p, func(s session) bool { return s.burst == size }) {
			tr.write(fmt.Sprintf("skills/burst-%d/SKILL.md", size), fmt.Sprintf(form, size, bounds))
		}
	}
}

// sendBurst can be repeated, since the shop's stream drops a part that it has.
func (u *users) sendBurst(ctx context.Context, s session, j *job) error {
	for part := range s.burst {
		body := fmt.Appendf(nil, `{"session":%q,"job":%q,"part":"part-%d"}`, s.name, j.name, part)
		if _, err := u.js.Publish(ctx, fmt.Sprint("shop.burst.", s.burst), body, jetstream.WithMsgID(fmt.Sprint(j.name, "/", part))); err != nil {
			return err
		}
	}
	return nil
}

var burstPart = regexp.MustCompile(`job-\d+","part":"part-\d+`)

// judgeBurst checks that a job's run was given each of its events once, in order, and no others.
func (u *users) judgeBurst(s session, j *job, run *storedRun) {
	var want []string
	for part := range s.burst {
		want = append(want, fmt.Sprintf(`%s","part":"part-%d`, j.name, part))
	}
	if !slices.Equal(burstPart.FindAllString(run.started().Input, -1), want) {
		u.find(notOnce, "the events of %s in %s", j.name, run)
	}
}

// batchSubject is the part of a batch's subject that is the same in every play.
var batchSubject = regexp.MustCompile(`^keel\.batch\.[^.]+\.[a-z]+`)

func TestACrashAtEveryWriteOfABatch(t *testing.T) {
	t.Parallel()
	s := scenario{
		plan: func() plan {
			return plan{{name: "bursts", agent: events.DefaultAgent, entrance: byTrigger, burst: lone, jobs: []*job{{name: "job-1"}}}}
		},
		stride: 1 << 32, always: regexp.MustCompile(`keel\.batch|keel\.prompt|KEEL_BATCHES|KEEL_TRIGGERS`),
	}
	points, missed := sweep(t, runtimeBinary, s, func(u *users, _ crashPoint) bool {
		u.mustBeClean()
		return true
	})
	t.Logf("crashed at %d points; not reached: %q", points-len(missed), missed)
	assert.GreaterOrEqual(t, points, 2*5, "the copy, the close, the prompt, what was seen and the purge")
	assert.NotRegexp(t, `keel\.batch`, strings.Join(missed, " "))
}
