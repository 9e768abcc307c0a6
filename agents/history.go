package agents

import (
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

// followHistory makes a run follow the last turn that agrees with its prompt's history, and
// leaves in that history only what the session lacks.
func (w *Worker) followHistory(ref events.Ref, started *events.RunStarted, last string) error {
	turns, err := w.store.Turns(w.lifetime, ref, last)
	if err != nil {
		return err
	}
	started.After, started.History = reconcile(turns, started.History)
	return w.checkCarried(ref, started)
}

// reconcile finds the turns that the start of a history repeats. It returns the id of the last of them,
// or "", and the rest of the history. Only the user's messages are compared, since clients reformat
// answers. The match may begin at any turn, since they also drop their oldest messages.
func reconcile(turns []kv.Turn, history []events.Message) (after string, rest []events.Message) {
	var positions []int
	var sent []string
	for i, m := range history {
		if m.IsPrompt() {
			positions, sent = append(positions, i), append(sent, textDigest(m.Text))
		}
	}
	heard := make([]heardInTurn, len(turns))
	for i, turn := range turns {
		heard[i] = heardIn(turn)
	}
	longest := 0
	for first := range turns {
		matched, end := 0, first
		for ; end < len(turns); end++ {
			n := heard[end].match(sent[matched:])
			if n == 0 {
				break
			}
			matched += n
		}
		// Of equal matches, one that reaches the session's end wins, since it branches nothing.
		if matched > longest || matched > 0 && matched == longest && end == len(turns) {
			longest, after = matched, turns[end-1].ID
		}
		if end == len(turns) {
			break // A later start can only match less.
		}
	}
	switch longest {
	case 0:
		return "", history
	case len(sent):
		return after, nil
	}
	return after, history[positions[longest]:]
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
func (h heardInTurn) match(sent []string) int {
	n := len(h.prompts)
	if len(sent) < n || !slices.Equal(sent[:n], h.prompts) {
		return 0
	}
	for _, later := range h.later {
		if n < len(sent) && sent[n] == later {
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
