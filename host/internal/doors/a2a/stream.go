package a2a

import (
	"strings"

	"github.com/a2aproject/a2a-go/v2/a2a"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors"
)

// stream yields a run as a task, and then each change to it. It ends with the run or an error, or at a pause if untilPause is set.
func (h *handler) stream(run doors.Snapshot, untilPause bool, yield func(a2a.Event, error) bool) {
	task := taskOf(run, nil)
	if !yield(task, nil) || run.End != nil {
		return
	}
	s := &streamer{task: task, began: run, state: task.Status.State, behind: run.Text != ""}
	s.shown.WriteString(run.Text)
	for u, err := range doors.FollowOpenPauses(h.ctx, h.client, run.Run, run.From) {
		if err != nil {
			yield(nil, h.explain(err))
			return
		}
		for _, event := range s.translate(u) {
			if !yield(event, nil) {
				return
			}
		}
		if u.Kind == doors.Paused && untilPause {
			return
		}
	}
}

// streamer turns a run's updates into the events that a client lacks. They replay the run from its
// start, while the client begins with a snapshot.
type streamer struct {
	task  *a2a.Task
	began doors.Snapshot
	state a2a.TaskState

	said doors.Transcript
	// shown is the artifact's text as the client has it, and attempt is the At of the latest piece.
	shown   strings.Builder
	attempt int
	// behind says that said has yet to reach the snapshot's text.
	behind bool
}

func (s *streamer) translate(u doors.Update) (out []a2a.Event) {
	switch u.Kind {
	case doors.Paused:
		return []a2a.Event{s.setStatus(doors.Snapshot{Ref: s.began.Ref, Status: events.StatusWaiting, Time: u.Time, Waits: u.Waits})}
	case doors.Ended:
		return s.end(u)
	default:
	}
	if u.Time.After(s.began.Time) {
		out = s.progress(u)
	}
	if u.Kind == doors.Text || u.Kind == doors.Void {
		out = append(out, s.text(u)...)
	}
	return out
}

// progress tells of reasoning and tool calls in the status, since clients take every artifact for part of the answer.
func (s *streamer) progress(u doors.Update) []a2a.Event {
	kind, words := u.Progress()
	if kind == "" && s.state == a2a.TaskStateWorking {
		return nil
	}
	update := s.setStatus(doors.Snapshot{Status: events.StatusRunning, Time: u.Time})
	if kind != "" {
		update.Status.Message = a2a.NewMessageForTask(a2a.MessageRoleAgent, s.task, a2a.NewTextPart(words))
		update.Status.Message.SetMeta("keel/kind", kind)
	}
	return []a2a.Event{update}
}

// text appends to the artifact, or replaces it to take back what is void.
func (s *streamer) text(u doors.Update) []a2a.Event {
	s.said.Add(u)
	if u.Kind == doors.Text && u.At == s.attempt && !s.behind {
		return []a2a.Event{s.append(u.Text)}
	}
	s.attempt = u.At
	said, shown := s.said.String(), s.shown.String()
	isNewVoid := u.Kind == doors.Void && u.Time.After(s.began.Time)
	s.behind = s.behind && !isNewVoid && len(said) < len(shown) && strings.HasPrefix(shown, said)
	rest, continues := strings.CutPrefix(said, shown)
	switch {
	case s.behind, said == shown:
		return nil
	case continues && shown != "":
		return []a2a.Event{s.append(rest)}
	}
	s.shown.Reset()
	s.shown.WriteString(said)
	return []a2a.Event{s.update(answerOf(said, nil))}
}

// end leaves the artifact as GetTask has it: the answer alone, without what the model said in earlier steps.
func (s *streamer) end(u doors.Update) (out []a2a.Event) {
	end := u.End
	if s.shown.Len() > 0 || end.Output != "" || end.Result != nil {
		last := s.update(answerOf(end.Output, end.Result))
		if s.shown.Len() > 0 && s.shown.String() == end.Output {
			last.Artifact, last.Append = answerOf("", end.Result), true
		}
		last.LastChunk = true
		out = append(out, last)
	}
	status := s.setStatus(doors.Snapshot{Ref: s.began.Ref, Status: end.Status, Time: u.Time, End: &end})
	status.Metadata = usageOf(end)
	return append(out, status)
}

func (s *streamer) append(piece string) a2a.Event {
	s.shown.WriteString(piece)
	update := s.update(answerOf(piece, nil))
	update.Append = true
	return update
}

func (s *streamer) update(artifact *a2a.Artifact) *a2a.TaskArtifactUpdateEvent {
	return &a2a.TaskArtifactUpdateEvent{TaskID: s.task.ID, ContextID: s.task.ContextID, Artifact: artifact}
}

func (s *streamer) setStatus(run doors.Snapshot) *a2a.TaskStatusUpdateEvent {
	status := statusOf(s.task, run)
	s.state = status.State
	return &a2a.TaskStatusUpdateEvent{TaskID: s.task.ID, ContextID: s.task.ContextID, Status: status}
}
