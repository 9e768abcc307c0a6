package agents

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// A prompt follows its session's last turn, unless it has a history or names a run to follow. Either
// can branch the session. That is decided when the session takes the prompt, so no other run can come between.

// followRun makes a run follow the turn of the one that its prompt names, or refuses it.
func (w *Worker) followRun(ref events.Ref, started *events.RunStarted, last string) error {
	if err := w.checkCarried(ref, started); err != nil {
		return err
	}
	return w.findFollowed(ref, started, last)
}

func (w *Worker) findFollowed(ref events.Ref, started *events.RunStarted, last string) error {
	turns, err := w.store.Turns(w.lifetime, ref, last)
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(turns, func(t kv.Turn) bool { return t.Run == started.Follows }); i >= 0 {
		started.After = turns[i].ID
		return nil
	}
	// It is on another branch, or has added no turn.
	var log []events.Event
	for rec, err := range w.bus.Runs.Log(w.lifetime, started.Follows, bus.Record{}) {
		if err != nil && !errors.Is(err, bus.ErrUnknownRun) {
			return err
		}
		log = append(log, rec.Event)
	}
	s := loop.Fold(log)
	switch {
	case s.Ended == nil || s.First.Agent != ref.Agent || s.First.SessionKey() != ref.SessionKey():
		started.Refused = fmt.Sprintf("the session has no run %s to follow", text.Line(started.Follows, 80))
	case s.Started.Joined != "":
		started.Follows = s.Started.Joined // Its prompt is in that run's turn.
		return w.findFollowed(ref, started, last)
	case loop.TurnID(s) != "":
		started.After = loop.TurnID(s)
	default:
		started.After = s.Started.After
	}
	return nil
}

// maxBranches bounds the branches of a session, beside its current one, that a history is compared with.
const maxBranches = 50

// followHistory makes a run follow the last turn that agrees with its prompt's history, and
// leaves in that history only what the session lacks. That turn may be on a branch which
// the session has left, since a chat's user can go back to an earlier edit or answer.
func (w *Worker) followHistory(ref events.Ref, started *events.RunStarted, last string) error {
	sent := exchangesIn(started.History)
	var best overlap
	branches := []string{last}
	for i := 0; i < len(branches) && i <= maxBranches; i++ {
		turns, err := w.store.Turns(w.lifetime, ref, branches[i])
		if err != nil {
			return err
		}
		if found := overlapOf(turns, sent); found.compare(best) > 0 {
			best = found
		}
		if best.exchanges == len(sent) && best.differing == 0 {
			break
		}
		for _, turn := range slices.Backward(turns) {
			if turn.Displaces != "" && !slices.Contains(branches, turn.Displaces) {
				branches = append(branches, turn.Displaces)
			}
		}
	}
	started.After = best.last
	switch best.exchanges {
	case 0:
	case len(sent):
		started.History = nil
	default:
		started.History = started.History[sent[best.exchanges].at:]
	}
	return w.checkCarried(ref, started)
}

// comesAfter reports whether a prompt's history has the prompt of a run that is under way.
// If it has not, it edits or regenerates that one, and so cannot steer its run.
func (w *Worker) comesAfter(s *loop.State, history []events.Message) (bool, error) {
	turns, err := w.store.Turns(w.lifetime, s.First.Ref, s.Started.After)
	own := kv.Turn{ID: s.First.Run, Input: s.Started.Input, Sent: s.Started.Sent, Messages: s.Started.History, Carried: len(s.Started.History)}
	return overlapOf(append(turns, own), exchangesIn(history)).last == own.ID, err
}

// exchange is a user's message in a client's history, and what the assistant last said in reply.
type exchange struct {
	// at is the message's index in the history, and prompt its digest.
	at             int
	prompt, answer string
}

func exchangesIn(history []events.Message) (exchanges []exchange) {
	for i, m := range history {
		switch said := strings.TrimSpace(m.Text); {
		case m.IsPrompt():
			exchanges = append(exchanges, exchange{at: i, prompt: textDigest(said)})
		case m.Role == events.RoleAssistant && said != "" && len(exchanges) > 0:
			exchanges[len(exchanges)-1].answer = said
		}
	}
	return exchanges
}

// hasAnswerOf reports whether the client has a turn's answer. It may have put the text of earlier steps before that.
func (e exchange) hasAnswerOf(turn kv.Turn) bool {
	output := strings.TrimSpace(turn.Output)
	return e.answer == output || output != "" && strings.HasSuffix(e.answer, output)
}

// overlap is the turns that the start of a history repeats. The zero value is none.
type overlap struct {
	// last is the id of the last of them.
	last string
	// exchanges is how many of the history's they are, and differing how many have another answer there.
	exchanges, differing int
}

// compare is positive if o is the better match. Answers only break a tie, since clients reformat them.
func (o overlap) compare(other overlap) int {
	return cmp.Or(cmp.Compare(o.exchanges, other.exchanges), cmp.Compare(other.differing, o.differing))
}

// overlapOf finds the best match on one branch. It may begin at any turn, since clients drop their oldest messages.
func overlapOf(turns []kv.Turn, sent []exchange) (best overlap) {
	heard := make([]heardInTurn, len(turns))
	for i, turn := range turns {
		heard[i] = heardIn(turn)
	}
	for first := range turns {
		var found overlap
		end := first
		for ; end < len(turns); end++ {
			n := heard[end].match(sent[found.exchanges:])
			if n == 0 {
				break
			}
			found.last, found.exchanges = turns[end].ID, found.exchanges+n
			if !sent[found.exchanges-1].hasAnswerOf(turns[end]) {
				found.differing++
			}
		}
		// Of equal matches, one that reaches the session's end wins, since it branches nothing.
		if order := found.compare(best); order > 0 || order == 0 && end == len(turns) {
			best = found
		}
		if end == len(turns) {
			break // A later start can only match less.
		}
	}
	return best
}

// heardInTurn is the digests of what the user said in a turn.
type heardInTurn struct {
	// prompts is those of the history that it carried, and then its own.
	prompts []string
	// later is what came while it ran, such as the answer to a question. A client may or may not show those as messages.
	later []string
}

func heardIn(turn kv.Turn) heardInTurn {
	heard := heardInTurn{prompts: turn.Sent}
	if heard.prompts == nil {
		heard.prompts = promptDigests(turn.Messages[:turn.Carried], turn.Input)
	}
	for i, m := range turn.Messages {
		if i > turn.Carried && (m.IsPrompt() || m.Steering || m.Name == "ask_user") {
			heard.later = append(heard.later, textDigest(m.Text))
		}
	}
	return heard
}

// match returns how many of the first of a client's messages are the turn's, or 0 if they are not.
func (h heardInTurn) match(sent []exchange) int {
	n := len(h.prompts)
	if len(sent) < n || !slices.EqualFunc(sent[:n], h.prompts, func(e exchange, prompt string) bool { return e.prompt == prompt }) {
		return 0
	}
	for _, later := range h.later {
		if n < len(sent) && sent[n].prompt == later {
			n++
		}
	}
	return n
}

func promptDigests(carried []events.Message, input string) (digests []string) {
	for _, m := range carried {
		if m.IsPrompt() {
			digests = append(digests, textDigest(m.Text))
		}
	}
	return append(digests, textDigest(input))
}

func textDigest(s string) string { return naming.Digest(strings.TrimSpace(s)) }

// refusedMessage replaces a message of a history that a hook refuses. To refuse the whole prompt
// would end the conversation for good, since a chat client sends that message with every later one.
const refusedMessage = "[A check refused this message.]"

// checkCarried passes each of the user's messages in a run's history through the Before hooks, as a prompt.
// Otherwise a client could put there what a hook would refuse or redact.
func (w *Worker) checkCarried(ref events.Ref, started *events.RunStarted) error {
	if len(w.config.Hooks) == 0 || len(started.History) == 0 {
		return nil
	}
	sent := promptDigests(started.History, started.Input)
	if started.Sent != nil {
		sent[len(sent)-1] = started.Sent[0]
	}
	for i, m := range started.History {
		if !m.IsPrompt() {
			continue
		}
		p, err := w.checkAsPrompt(ref, *started, m)
		if err != nil {
			return err
		}
		started.History[i].Text, started.History[i].Attachments = p.Text, p.Attachments
	}
	if !slices.Equal(sent, promptDigests(started.History, started.Input)) {
		started.Sent = sent
	}
	return nil
}

// checkInstructions is [Worker.checkCarried] for a prompt's instructions. A fork's or a retry's have been checked.
func (w *Worker) checkInstructions(ref events.Ref, started *events.RunStarted) error {
	if len(w.config.Hooks) == 0 || started.Instructions == "" || started.Origin != nil {
		return nil
	}
	p, err := w.checkAsPrompt(ref, *started, events.Message{Text: started.Instructions})
	started.Instructions = p.Text
	return err
}

// checkAsPrompt returns a message as the Before hooks leave it, given the rest of the run's prompt.
func (w *Worker) checkAsPrompt(ref events.Ref, started events.RunStarted, m events.Message) (events.Prompt, error) {
	p := events.Prompt{Text: m.Text, ID: started.PromptID, Session: ref.Session}
	p.Caller, p.Labels, p.State, p.Attachments = started.Caller, maps.Clone(started.Labels), slices.Clone(started.State), m.Attachments
	refusal := w.runBeforeHooks(ref, &p, false)
	if w.accepting.Err() != nil {
		return p, bus.ErrElsewhere
	}
	if refusal != nil {
		return events.Prompt{Text: refusedMessage}, nil
	}
	return p, nil
}
