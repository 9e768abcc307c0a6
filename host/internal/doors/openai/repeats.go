package openai

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"strings"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/internal/naming"
)

// The OpenAI SDKs repeat a request by themselves, and send no id. So the id that a request gets is
// recorded under its digest, where a repeat finds it in any process.

// identify returns the id of the prompt, or of the question that it answers. It is the same for a repeat of the request.
func (r *Request) identify(ctx context.Context, c *auth.Client, p keel.Prompt) (string, error) {
	name := r.digest
	if r.key != "" {
		name = naming.Digest(r.Agent, r.Session, r.key)
	}
	id, err := r.recall(ctx, c, name, p)
	if id != "" || err != nil {
		return id, err
	}
	id, err = r.question(ctx, c, p)
	switch {
	case err != nil:
		return "", err
	case id == "" && r.key != "":
		return r.key, nil
	case id == "":
		id = rand.Text()
	}
	if r.key == "" && !r.FromSDK() {
		return id, nil // No repeat of it could be told from a new request.
	}
	// Before the prompt is stored, or a kill between the two would let the repeat start a second run.
	return id, c.SaveRequest(ctx, name, id)
}

// repeatWindow is how long after a run's end an SDK's retry is taken for a repeat of the request that started it.
// The SDKs wait 10 minutes for an answer. A later retry is of a new request, whose first try never arrived.
const repeatWindow = 15 * time.Minute

// recall returns the id that the request had when it was first received, or "".
func (r *Request) recall(ctx context.Context, c *auth.Client, name string, p keel.Prompt) (string, error) {
	if !r.MayBeRepeat() || r.key != "" && (!r.AnswersInText || r.Session == "") {
		return "", nil // A key is the prompt's id, unless the message may be an answer.
	}
	id, err := c.SavedRequest(ctx, name)
	if id == "" || r.key != "" {
		return id, err
	}
	run, isQuestion := doors.RunOf(id)
	if !isQuestion {
		run = cmp.Or(p.Caller, c.Caller()).Owner().RefOf(r.Agent, p.Session, id).Run
	}
	earlier, err := c.Run(ctx, run)
	if err == nil && !earlier.Ended.IsZero() && time.Since(earlier.Ended) > repeatWindow {
		return "", nil
	}
	return id, ignore(err, keel.ErrUnknownRun)
}

// question returns the id of the question that a message answers, or "". If the user has gone back to before
// the question, or sends files, which only a prompt can have, it cancels the run that asked. That would block the session.
func (r *Request) question(ctx context.Context, c *auth.Client, p keel.Prompt) (string, error) {
	if !r.AnswersInText {
		return "", nil
	}
	active, err := doors.Active(ctx, c, r.Agent, p.Session)
	if active == "" {
		return "", err
	}
	run, err := doors.Look(ctx, c, active)
	asked, found := FirstQuestion(run.Waits)
	if !found {
		return "", ignore(err, keel.ErrUnknownRun)
	}
	if r.key != "" {
		_, err := c.Ended(ctx, run.RefOf(r.Agent, p.Session, r.key).Run)
		if !errors.Is(err, keel.ErrUnknownRun) {
			return "", err // It repeats a prompt.
		}
	}
	answers := p.Text != run.Input
	if r.resends() {
		answers = len(p.History) > 0 && strings.Contains(p.History[len(p.History)-1].Text, strings.TrimSpace(asked.Question))
	}
	if answers && len(p.Attachments) == 0 {
		return asked.ID, nil
	}
	return "", doors.Cancel(ctx, c, active, "its user sent another prompt in place of an answer")
}
