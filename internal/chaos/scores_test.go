//go:build linux

package chaos

import (
	"context"
	"slices"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// score gives a session's first run a thumbs down.
func (u *users) score(ctx context.Context, s session) {
	run := u.runOf(s.jobs[0])
	stored := u.retry(ctx, func(ctx context.Context) error {
		_, err := u.client.Score(ctx, run, events.Score{Name: "helpful"})
		return err
	})
	if stored {
		u.mu.Lock()
		defer u.mu.Unlock()
		u.scored = append(u.scored, run)
	}
}

// runOf returns the id of a job's run, which a trigger does not take from the job's name.
func (u *users) runOf(j *job) string {
	u.mu.Lock()
	defer u.mu.Unlock()
	for run, log := range u.seen {
		if u.world.jobOf(log) == j {
			return run
		}
	}
	return ""
}

// judgeScores checks that each score that was acknowledged finds its run.
func (u *users) judgeScores() {
	ctx, cancel := context.WithTimeout(u.ctx, keeltest.Patience)
	defer cancel()
	missing := slices.Clone(u.scored)
	u.retry(ctx, func(context.Context) error {
		for run, err := range u.client.Runs(ctx, keel.Filter{Scores: []string{"helpful<1"}}) {
			if err != nil {
				return err
			}
			missing = slices.DeleteFunc(missing, func(id string) bool { return id == run.ID })
		}
		return nil
	})
	if len(missing) > 0 {
		u.find(misread, "no score finds the runs %v", missing)
	}
}
