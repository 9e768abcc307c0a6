package loop

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

// A request that is refused for its history would be refused at every later prompt, so the loop
// repairs it and sends it again. Each server words a refusal in its own way, so the loop finds the
// cause by experiment. A probe, which has no history, shows whether the history is the cause at
// all. The request is then sent again as it was, so that no history is lost to a one-off error.
// The probe padded to the refused size shows whether the cause is the size or the content.
//
// Each repair is logged in the failure that led to it. The session keeps those that led to an answer.
const (
	// maxRepairs is how many repairs one model gets in a step before the last resort. That is
	// enough to take a million tokens down to a few hundred.
	maxRepairs = 20
	// maxServerErrors is how often a request fails with a server's error before its history is suspected.
	maxServerErrors = 5
	// leastRoom is the fewest tokens that a limit must leave for the conversation to be of use.
	leastRoom = 250
	// namedLimitShare is how much of a limit that the provider names is used, since sizes are estimates.
	namedLimitShare = 0.8
)

// planRepair returns the repair after a call that failed, or nil if the conversation cannot be
// the cause. It also follows a probe that was accepted. willRetry says that the failure is
// transient, and that there is time left to try again.
func planRepair(s *State, in Input, out ModelOutcome, willRetry bool) *events.Repair {
	call := out.Call
	repair := events.Repair{Size: sizeOf(call.Request), Summary: call.Request.Compaction, Window: call.Model.ContextWindow}
	fault, _ := errors.AsType[*providers.Error](out.Err)
	accepted := out.isAcceptedProbe()
	overflow := fault != nil && fault.Fault == providers.Overflow
	serverError := isServerError(fault)
	switch {
	case accepted:
	case overflow:
		repair.MaxTokens, repair.MaxBytes, repair.Tokens = fault.MaxTokens, fault.MaxBytes, fault.Tokens
	case fault == nil, !fault.Repairable && !serverError, out.Response.Usage.Output > 0: // A request whose answer began was not refused.
		return nil
	}

	b := newRequestBuilder(s, in.Agent, modelsInOrder(s, in.Agent)[0], in.History)
	tried := s.step.repairsOf(call.Model.Name())
	refused := refusedRequest{Repair: repair, overflow: overflow}
	if call.probe {
		refused = tried.refusal
	}
	tooLarge := refused.overflow || tried.tokens > 0 || tried.last == events.RepairPad && !accepted
	switch {
	case tried.last == events.RepairProbe && !accepted: // The history is not the cause.
	case call.Model.Name() != b.model.Name():
		repair.Action, repair.Limit = repairForMemoryModel(tried, refused)
	case refused.Summary:
		repair.Action, repair.Limit = b.repairSummary(tried, refused, tooLarge)
	default:
		repair.Action, repair.Limit = b.repairRequest(tried, refused, tooLarge)
	}
	if b.compactOnly && (repair.Action == events.RepairTrim || repair.Action == events.RepairDrop) {
		repair.Action, repair.Limit = "", 0 // No prompt waits for an answer, so nothing is worth losing the history for.
	}
	if !serverError || tried.serverErrors && tried.last != events.RepairProbe {
		return &repair
	}

	// A server's error is an outage until it has lasted, and for as long as the probe gets it too.
	failures, _ := s.step.failuresOf(call.Model.Name(), in.Now)
	if repair.Action == "" || willRetry && failures+1 < maxServerErrors {
		return nil
	}
	if call.Model.RetryFor <= 0 { // It is tried once, so the run's error can only give advice.
		repair.Action, repair.Limit = "", 0
	}
	return &repair
}

// isServerError reports whether a failure looks like an outage, and may yet be due to the messages:
// a chat template that cannot render them often gives a plain 500, or a gateway's 502.
func isServerError(fault *providers.Error) bool {
	return fault != nil && fault.Fault == providers.Unavailable && fault.RetryAfter == 0 &&
		(fault.Repairable || fault.Status == 500 || fault.Status == 502)
}

// isAcceptedProbe ignores what a probe's answer says, and whether there is one.
func (out ModelOutcome) isAcceptedProbe() bool {
	return out.Call.probe && (out.Err == nil || isIncomplete(out.Err))
}

// repairRequest returns the next repair of the step's own request, or "" if none is left.
// tooLarge says that its size is known to be the cause.
func (b requestBuilder) repairRequest(tried repairs, refused refusedRequest, tooLarge bool) (action events.RepairAction, limit int) {
	named := refused.namedLimit()
	// An overflow is taken at its word once, unless no compaction could cure it.
	inDoubt := !refused.overflow || tried.tokens > 0 || named > 0 && named <= b.leastSize()
	tryPlain := !tried.plain && b.plainMayHelp(refused, inDoubt)
	switch {
	case !tryPlain && !b.canDrop():
		return "", 0
	case !refused.overflow && !tried.has(events.RepairProbe, refused):
		return events.RepairProbe, 0
	case !refused.overflow && !tried.has(events.RepairResend, refused):
		return events.RepairResend, 0
	case tryPlain:
		return events.RepairPlain, 0
	case inDoubt && !tried.has(events.RepairProbe, refused):
		return events.RepairProbe, 0
	case !b.canShrink(), len(tried.all) >= maxRepairs:
		return events.RepairDrop, 0
	case tooLarge:
		return events.RepairShrink, nextLimit(tried, refused, b.leastSize(), b.model)
	case !tried.has(events.RepairPad, refused):
		return events.RepairPad, refused.Size
	default:
		return events.RepairHalve, max(b.current().messages/2, 1)
	}
}

// repairSummary returns the next repair of a request for a summary.
func (b requestBuilder) repairSummary(tried repairs, refused refusedRequest, tooLarge bool) (action events.RepairAction, limit int) {
	inDoubt := !tooLarge && tried.messages == 0
	limit = nextLimit(tried, refused, b.leastSize(), b.model)
	switch {
	case inDoubt && !tried.has(events.RepairProbe, refused):
		return events.RepairProbe, 0
	case !tooLarge && !tried.has(events.RepairResend, refused):
		return events.RepairResend, 0
	case inDoubt && !tried.has(events.RepairPad, refused):
		return events.RepairPad, refused.Size
	case tooLarge && limit >= leastRoom && len(tried.all) < maxRepairs:
		return events.RepairShrink, limit
	default:
		return events.RepairTrim, 0
	}
}

// repairForMemoryModel only shrinks. After any other refusal the agent's own model writes the summary.
func repairForMemoryModel(tried repairs, refused refusedRequest) (action events.RepairAction, limit int) {
	limit = nextLimit(tried, refused, 0, events.ModelSpec{})
	if !refused.overflow || limit < leastRoom || len(tried.all) >= maxRepairs {
		return "", 0
	}
	return events.RepairShrink, limit
}

// nextLimit returns the size to try after a request was too large, given the least that one
// can be. It goes by the provider's figure the first time, and otherwise takes off a part of what can be
// removed. The session keeps the first size that is accepted, so the early steps are small.
func nextLimit(tried repairs, refused refusedRequest, least int, model events.ModelSpec) int {
	halfway := func(size int) int { return least + (size-least)/2 }
	named := refused.namedLimit()
	if refused.MaxTokens > 0 {
		named = max(named-model.MaxOutputTokens, named/2)
	}
	switch {
	case tried.tokens == 0 && least < named && named < refused.Size:
		return max(int(namedLimitShare*float64(named)), halfway(named))
	case refused.Summary && refused.Size < least+least/4: // It has no tools, so it can go lower.
		return refused.Size / 2
	case len(tried.all) < maxRepairs/2:
		return refused.Size - (refused.Size-least+3)/4
	default:
		return halfway(refused.Size)
	}
}

// plainMayHelp reports whether the request has something for [events.RepairPlain] to remove that may
// be the cause. An attachment can be over a limit in bytes, though it counts as few tokens.
func (b requestBuilder) plainMayHelp(refused refusedRequest, inDoubt bool) bool {
	suspectAttachments := inDoubt || refused.MaxTokens == 0
	for i := b.from; i < len(b.messages); i++ {
		m := b.messages[i]
		hasAttachments, hasReasoning := len(m.Attachments) > 0 && i != b.prompt, m.Reasoning != "" || m.Opaque != nil
		if hasAttachments && suspectAttachments || hasReasoning && !refused.overflow {
			return true
		}
	}
	return false
}

// applyRepairs changes the messages and the memory's settings as the session has learned to,
// and as the step is trying to. Limits on size are left to the compaction.
func (b *requestBuilder) applyRepairs() {
	intact := len(b.messages)
	if learned := learnedFor(b.session.Learned, b.model.Name(), b.model.ContextWindow); learned.Intact != nil {
		intact = *learned.Intact
	}
	if b.repairs.plain {
		intact = 0
	}
	b.makePlain(len(b.messages) - intact)
	b.memory.MaxMessages = lowerLimit(b.memory.MaxMessages, b.repairs.messages)
	if b.repairs.trim {
		b.memory.Strategy = events.Trim
	}
}

// makePlain makes the first n messages [plain], but for the prompt.
func (b *requestBuilder) makePlain(n int) {
	for i := range n {
		if i != b.prompt {
			b.messages[i] = plain(b.messages[i])
		}
	}
}

// sizeLimit returns the size that repairs have set for a model's requests, or 0. One from an
// earlier step is ignored if no compaction could meet it, and the provider decides.
func (b requestBuilder) sizeLimit(model events.ModelSpec, tried repairs, minimum int) int {
	learned := learnedFor(b.session.Learned, model.Name(), model.ContextWindow).Tokens
	if tried.tokens > 0 || learned < minimum+leastRoom {
		return tried.tokens
	}
	return learned
}

// plain returns a message without its reasoning, and with a note in place of each attachment.
func plain(m events.Message) events.Message {
	for _, a := range m.Attachments {
		m.Text += fmt.Sprintf("\n[The attachment %q (%s) was here. It is left out, since the provider refused the request.]", a.Name, a.MediaType)
	}
	m.Attachments, m.Reasoning, m.Opaque = nil, "", nil
	return m
}

// canDrop reports whether the request has anything that [requestBuilder.dropped] would hide.
func (b requestBuilder) canDrop() bool { return b.canShrink() || tokensInRecap(b.session.Recap) > 0 }

// dropped is the compaction that leaves only the prompt and what the model has yet to answer.
func (b requestBuilder) dropped() events.ContextCompacted {
	return events.ContextCompacted{Strategy: events.Trim, Kept: len(b.messages) - b.lastCut().from}
}

const (
	probeNote = "This request only checks the connection. Call no tool, and answer with the one word OK."
	// filler has fewer bytes to a token than prose, so that padding is no shorter by either measure.
	filler = "ok "
)

// probeCall returns the refused request with no history, and with the same model, settings and
// tools. It is padded to a size, if that is not 0.
func (b requestBuilder) probeCall(refused refusedRequest, size int) CallModel {
	b.session.Recap, b.from = events.Recap{}, b.lastCut().from
	if !refused.overflow { // The latest step's images or reasoning may be the cause.
		b.makePlain(len(b.messages))
	}
	req := b.request()
	if refused.Summary {
		req = summaryRequest(b.summaryTask(shortestSummary), "user: Hello.")
	}
	req.System = append(req.System, probeNote)
	if size > 0 {
		missing := size + size/10 - sizeOf(req) // Escapes make real text longer than its estimate.
		req.Messages[0].Text += "\n" + strings.Repeat(filler, max(bytesIn(missing), 0)/len(filler))
	}
	return CallModel{Model: b.model, Request: req, probe: true}
}

// adviceOn says what to fix once no repair has helped.
func (b requestBuilder) adviceOn(failed events.Failure) string {
	if isUnavailable(failed) && b.model.RetryFor <= 0 {
		return "if the server answers other sessions, this one's history is the cause: raise the provider's retry_for above 0s " +
			"to have it repaired, or start a new session"
	}
	what, size, fix := b.largestPart()
	if isOverflow(failed) {
		return fmt.Sprintf("it is too large even without the session's history, and its largest part is %s, at about %d tokens; %s, "+
			"or use a model or a server that takes more", what, size, fix)
	}
	return fmt.Sprintf("the session's history is not the cause, so check the model's options, the agent's tools, and the prompt with its "+
		"attachments and results; if the request is too large, its largest part is %s, at about %d tokens, so %s", what, size, fix)
}

// refusedRequest is a request that a provider refused. overflow says that it called it too large.
type refusedRequest struct {
	events.Repair
	overflow bool
}

// namedLimit returns the limit that the provider named, in estimated tokens, or 0.
func (r refusedRequest) namedLimit() int {
	switch {
	case r.MaxTokens > 0 && r.Tokens > r.Size: // It counts more than was estimated.
		return int(float64(r.MaxTokens) * float64(r.Size) / float64(r.Tokens))
	case r.MaxTokens > 0:
		return r.MaxTokens
	default:
		return tokensIn(r.MaxBytes)
	}
}

// repairs is the sum of those that a step has tried on one model.
type repairs struct {
	all []events.Repair
	// last is the latest, and refusal the latest request that was refused and was no probe.
	last    events.RepairAction
	refusal refusedRequest
	// plain and trim say that those repairs apply. tokens and messages are limits, or 0.
	plain, trim      bool
	tokens, messages int
	// serverErrors says that what is being repaired is an error for which [isServerError] holds.
	serverErrors bool
}

func (st *step) repairsOf(model string) repairs {
	var r repairs
	var requestLimit int
	for _, f := range st.failures {
		if f.Model != model || f.Repair == nil {
			continue
		}
		if !r.isProbing() {
			r.refusal = refusedRequest{*f.Repair, isOverflow(f.Failure)}
		}
		r.all, r.last = append(r.all, *f.Repair), f.Repair.Action
		r.serverErrors = r.serverErrors || isUnavailable(f.Failure)
		switch r.last {
		case events.RepairPlain:
			r.plain = true
		case events.RepairHalve:
			r.messages = f.Repair.Limit
		case events.RepairShrink:
			r.tokens = f.Repair.Limit
			if !r.refusal.Summary {
				requestLimit = r.tokens
			}
		case events.RepairTrim: // No size helped the summary, so its refusals say nothing of the limit.
			r.trim, r.tokens = true, requestLimit
		}
	}
	return r
}

func (r repairs) isProbing() bool { return r.last == events.RepairProbe || r.last == events.RepairPad }

// has reports whether an action was tried for the same kind of request: a summary's, or the step's own.
func (r repairs) has(action events.RepairAction, refused refusedRequest) bool {
	return slices.ContainsFunc(r.all, func(tried events.Repair) bool { return tried.Action == action && tried.Summary == refused.Summary })
}

// isRepaired reports whether a failure led to a repair, and so does not count against its model.
func isRepaired(f events.Failure) bool { return f.Repair != nil && f.Repair.Action != "" }

// wasRefused reports whether the step's last failure may be due to what it sent.
func (st *step) wasRefused() bool {
	if len(st.failures) == 0 {
		return false
	}
	last := st.failures[len(st.failures)-1]
	return last.Repair != nil && !isUnavailable(last.Failure)
}
