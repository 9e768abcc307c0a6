package agents

import (
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
)

// This file is the I/O of calls that wait for an answer: taking answers in, starting long jobs, and
// passing on the questions of tools. agents/loop/answers.go decides.

// hiddenToken stands in for a job's token in what the job says.
const hiddenToken = "[hidden]"

// decideAnswer is [Worker.decisionFor] for an answer, which names its call by id or by a job's token.
func (w *Worker) decideAnswer(r *run, c *bus.Control) (decideFunc, error) {
	if err := c.CheckAnswer(); err != nil {
		return nil, err
	}
	s, err := r.read(w.lifetime)
	if err != nil {
		return nil, err
	}
	given := events.AnswerGiven{Output: c.Output.Text(), Error: c.Error, By: c.By, Caller: c.Caller, Request: c.ID}
	if c.Token != "" {
		c.CallID = loop.CallWithToken(&s, c.Token)
		if c.CallID == "" {
			return nil, bus.ErrUnknownRun // A wrong token learns nothing of the run.
		}
		given.Output, given.Error = strings.ReplaceAll(given.Output, c.Token, hiddenToken), strings.ReplaceAll(given.Error, c.Token, hiddenToken)
	}
	if err := w.fillInCall(r, c, func(s *loop.State, _ time.Time) []string { return loop.PendingAnswers(s) }); err != nil {
		return nil, err
	}
	given.CallID = c.CallID
	limit := events.MaxAnswer
	if s.Spec != "" {
		limit, err = w.maxToolOutput(w.lifetime, s.Spec)
	}
	return func(s *loop.State, _ time.Time) loop.Decision { return loop.DecideAnswer(s, given, limit) }, err
}

// onJobResult takes in what a job has published on its result subject. One that no call waits for is dropped.
func (w *Worker) onJobResult(d bus.Delivery) error {
	c := bus.ReadJobResult(d.Msg)
	r := w.run(c.Run)
	r.invalidate()
	decide, err := w.decideAnswer(r, &c)
	if err == nil {
		_, _, err = w.advanceWithRetry(w.accepting, r, decide)
	}
	if errors.Is(err, bus.ErrUnknownRun) {
		w.log.Warn("dropped a job's result, since no call has its subject", "run", text.Line(c.Run, 80))
		return nil
	}
	return w.abortIfPermanent(c.Run, err)
}

// awaitJobResults puts off a job's timeout while a result for its run is stored and not handled.
// After downtime the timer may be delivered before a result that came in time.
func (w *Worker) awaitJobResults(s *loop.State, timer int) error {
	if !loop.TimesOutJob(s, timer) {
		return nil
	}
	pending, err := w.bus.Queues.HasJobResult(w.lifetime, s.First.Run)
	if pending {
		return bus.ErrElsewhere
	}
	return err
}

// ackTimeout is how long a job's tool has to acknowledge a call.
const ackTimeout = 30 * time.Second

// prepareJob gives a long job's call the places to post its result to.
func (w *Worker) prepareJob(job *toolJob) *loop.Job {
	job.token = rand.Text()
	job.call.ResultSubject = bus.JobResultSubject(job.first.Run, job.token)
	if w.config.PublicURL != "" {
		job.call.ResultURL = w.config.PublicURL + "/v1/results/" + job.first.Run + "/" + job.token
	}
	return &loop.Job{TokenHash: loop.HashToken(job.token), Timeout: job.spec.Timeout}
}

// outcome returns the event that follows a tool's return: its result, or a request for the answer that the call now waits for.
func (job *toolJob) outcome(c loop.CallTool, returned tools.Result, result events.ToolResult) events.Data {
	switch {
	case job.spec.Async && result.Status != events.ToolError: // A job whose acknowledgement was lost may well have begun.
		return c.JobBegun(job.spec.Timeout)
	case result.Status != events.ToolOK || returned.Question == nil:
		return result
	}
	err := job.checkQuestion(*returned.Question, returned.Resume)
	if err == nil && returned.Resume == "" {
		err = errors.New("the tool asked a question, and left no state to go on from")
	}
	if err != nil {
		return c.Result(events.ToolError, "The call did not finish: "+err.Error())
	}
	return c.Question(*returned.Question, returned.Resume)
}

// checkQuestion says why a tool's question cannot be put to a person.
func (job *toolJob) checkQuestion(question events.Question, resume string) error {
	size := len(question.Text) + len(strings.Join(question.Options, "")) + len(question.Schema) + len(resume)
	switch {
	case !job.mayAsk:
		return tools.ErrNobodyToAsk
	case size > events.MaxAnswer:
		return fmt.Errorf("the tool's question has %d bytes with its state, and the limit is %d KiB", size, events.MaxAnswer>>10)
	case question.Schema == nil:
		return nil
	}
	if err := expr.CheckParameters(question.Schema); err != nil {
		return fmt.Errorf("the schema of the tool's question: %w", err)
	}
	return nil
}
