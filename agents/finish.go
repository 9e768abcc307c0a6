package agents

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

// reconnectTime is how long clients take to find a server that has restarted.
const reconnectTime = 5 * time.Second

// finish follows run.ended, which the delivery wrote itself or else found. All of it can be done again after a crash.
func (w *Worker) finish(s *state, d bus.Delivery, found bool) error {
	defer w.runs.Remove(s.first.Run)
	if err := errors.Join(w.forgetWaits(s), w.releaseTurn(s), w.forgetOrder(s)); err != nil {
		return err
	}
	if s.started.Parent != nil {
		return w.failIfPermanent(s.first.ParentRun, w.answerCall(w.life, s.first.ParentRun, s.report()))
	}
	owed := s.hasReply() || slices.ContainsFunc(w.config.Hooks, func(hook Hook) bool { return hook.After != nil })
	if owed && found {
		announced, err := w.wasAnnounced(s, d)
		if err != nil {
			return err
		}
		owed = !announced
	}
	if !owed {
		return w.wake(s.first.Ref, place{})
	}
	// A reply that must be tried again does not hold up the session.
	if err := errors.Join(w.reply(s), w.wake(s.first.Ref, place{})); err != nil {
		return err
	}
	if err := w.after(s); err != nil {
		return err
	}
	if err := w.replyAfterReconnect(s); err != nil {
		return err
	}
	w.bus.Runs.SaveReceipt(s.last)
	return nil
}

func (s *state) hasReply() bool {
	return s.started.Reply != "" || cmp.Or(s.started.Trigger, &events.Cause{}).Reply != ""
}

// wasAnnounced reports whether an ended run has had its reply and its hooks.
func (w *Worker) wasAnnounced(s *state, d bus.Delivery) (bool, error) {
	announced, err := w.bus.Runs.HasReceipt(w.life, s.last, d.Time)
	if !errors.Is(err, bus.ErrBeforeReceipts) {
		return announced, err
	}
	// A worker that died before announcing it left a redelivery, or a session that has not passed the run.
	head, err := w.store.Head(w.life, s.first.Ref)
	return d.Count == 1 && (!head.Active || head.Run != s.first.Run), err
}

// replyAfterReconnect is for whoever asked before a restart, and may not have been back in time for the first reply.
func (w *Worker) replyAfterReconnect(s *state) error {
	linked := w.link.since()
	wait := time.Until(linked.Add(reconnectTime))
	if wait <= 0 || s.started.PromptTime.After(linked) || !s.hasReply() {
		return nil
	}
	if bus.Pause(w.taking, wait) != nil {
		return bus.ErrElsewhere
	}
	return w.reply(s)
}

// after calls the hooks. If the worker stops meanwhile, another calls them again.
func (w *Worker) after(s *state) error {
	for _, hook := range slices.Backward(w.config.Hooks) {
		if hook.After != nil {
			func() {
				defer w.survive("hook", new(error))
				hook.After(inChain(w.life, s.first), s.first.Ref, *s.ended)
			}()
		}
	}
	return w.life.Err()
}

func (w *Worker) forgetOrder(s *state) error {
	if s.started.Origin == nil {
		return nil
	}
	return w.store.RemovePendingStart(w.life, s.first.Ref)
}

func (w *Worker) reply(s *state) error {
	err := w.bus.Inbox.Answer(w.life, s.started.Reply, s.first.Ref, *s.ended)
	if cause := s.started.Trigger; cause != nil {
		err = errors.Join(err, w.bus.Reply(w.life, *cause, s.last))
	}
	if bus.Permanent(err) {
		w.bus.Damage.ReportRun(w.life, s.first.Ref, fmt.Errorf("its reply cannot be sent: %w", err))
		return nil
	}
	return err
}

// releaseTurn gives back the turn under a rate limit that a cancelled run was waiting for.
func (w *Worker) releaseTurn(s *state) error {
	if s.timer.SlotFor == "" || !s.timer.Until.After(time.Now()) {
		return nil
	}
	provider, _, _ := strings.Cut(s.timer.SlotFor, "/")
	return w.store.ReleaseSlot(w.life, provider, slotGap(s.timer.PerMinute), s.timer.Until)
}
