package listing

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/cache"
	"github.com/keel-agents/keel/internal/iterate"
)

// Approval is a call that waits for a person's approval, or for an answer.
type Approval struct {
	events.Ref
	ParentRun string            `json:",omitempty"`
	Labels    map[string]string `json:",omitempty"`
	Since     time.Time
	// It has either a Request for approval, or the answer that is Wanted.
	Request events.ApprovalRequested `json:",omitzero"`
	Wanted  events.AnswerRequested   `json:",omitzero"`
	// Seq is the sequence of that event in the log.
	Seq uint64
	// Cursor is its position in the list. Cursors sort as text.
	Cursor string `json:",omitempty"`
	// Omitted says that an index has left out all but the call's id, because the request is large.
	Omitted bool `json:",omitempty"`
}

// AnswersOf returns the part of the list [KindAnswers] that has one kind of answer, or for "" all of it.
func AnswersOf(kind events.AnswerKind) Kind { return KindAnswers + Kind(kind) }

// List returns the narrowest list that the call is in: [KindApprovals], or one of [AnswersOf].
func (a Approval) List() Kind {
	if a.Wanted.CallID != "" {
		return AnswersOf(a.Wanted.Kind)
	}
	return KindApprovals
}

var approvalCursor = regexp.MustCompile(`^([0-9a-f]{16}\.[0-9a-f]{16})?$`)

// Approvals yields one list of the calls that wait in the runs that match a filter, after a cursor: those of the
// oldest prompt first, and then as they were requested. The filter may only say whose the runs are.
// If run is set, the list has only that run's calls and its sub-agents'.
func Approvals(ctx context.Context, b *bus.Bus, list Kind, f Filter, run, after string) iter.Seq2[Approval, error] {
	return iterate.Over(func(emit func(Approval) error) error {
		if !approvalCursor.MatchString(after) {
			return ErrBadCursor
		}
		if err := f.Check(); err != nil {
			return err
		}
		if run != "" {
			return approvalsOf(ctx, b, list, []string{run}, f, after, emit)
		}
		index := findIndex(ctx, b)
		for limit := firstPage; ; limit = min(4*limit, MaxPage) {
			page, err := index.approvals(ctx, list, f, after, limit)
			if err != nil {
				return approvalsFromStore(ctx, b, list, f, after, emit)
			}
			for _, a := range page.Approvals {
				after = a.Cursor
				if err := emitWhole(ctx, b, a, emit); err != nil {
					return err
				}
			}
			if !page.More {
				return nil
			}
		}
	})
}

// emitWhole reads from the log what an index has omitted. It skips a call that no longer waits.
func emitWhole(ctx context.Context, b *bus.Bus, a Approval, emit func(Approval) error) error {
	if !a.Omitted {
		return emit(a)
	}
	s, err := describe(ctx, b, a.Run, false)
	if err != nil {
		return ignoreErased(err)
	}
	whole := s.Calls[cmp.Or(a.Request.CallID, a.Wanted.CallID)].Approval
	if whole == nil || whole.Seq != a.Seq {
		return nil
	}
	whole.Cursor = a.Cursor
	return emit(*whole)
}

func approvalsFromStore(ctx context.Context, b *bus.Bus, list Kind, f Filter, after string, emit func(Approval) error) error {
	runs, err := b.Runs.Unended(ctx)
	if err != nil {
		return err
	}
	return approvalsOf(ctx, b, list, runs, f, after, emit)
}

// approvalsOf emits the calls that wait in some runs and in their sub-agents'.
func approvalsOf(ctx context.Context, b *bus.Bus, list Kind, runs []string, f Filter, after string, emit func(Approval) error) error {
	var all []Approval
	matches, seen := f.matcher(), map[string]bool{}
	for ; len(runs) > 0; runs = runs[1:] {
		if seen[runs[0]] {
			continue
		}
		seen[runs[0]] = true
		s, err := describe(ctx, b, runs[0], false)
		if err := ignoreErased(err); err != nil {
			return err
		}
		if s == nil {
			continue
		}
		for _, call := range s.Calls {
			if call.ChildRun != "" {
				runs = append(runs, call.ChildRun)
			}
		}
		if !matches(s) {
			continue
		}
		waiting, err := s.Approvals(ctx, b)
		if err != nil {
			return err
		}
		all = append(all, slices.DeleteFunc(waiting, func(a Approval) bool { return a.Cursor <= after || !strings.HasPrefix(string(a.List()), string(list)) })...)
	}
	slices.SortFunc(all, func(a, b Approval) int { return strings.Compare(a.Cursor, b.Cursor) })
	for _, a := range all {
		if err := emitWhole(ctx, b, a, emit); err != nil {
			return err
		}
	}
	return nil
}

// maxListedRequest bounds the bytes of a request that a list holds in memory, or an index stores.
const maxListedRequest = 8 << 10

// Approvals returns the run's own calls that wait, with their cursors, and with large requests
// omitted. For a sub-agent's, it reads which prompt the run descends from.
func (s *Summary) Approvals(ctx context.Context, b *bus.Bus) (waiting []Approval, _ error) {
	for _, call := range s.Calls {
		if call.Approval != nil {
			waiting = append(waiting, *call.Approval)
		}
	}
	prompt := s.PromptSeq
	if root := cmp.Or(s.Root, s.ParentRun); root != "" && len(waiting) > 0 {
		start, err := startOf(ctx, b, root)
		if err := ignoreErased(err); err != nil {
			return nil, err
		}
		started, _ := start.Event.Data.(events.RunStarted)
		prompt = started.PromptSeq
	}
	for i, a := range waiting {
		a.Cursor = fmt.Sprintf("%016x.%016x", prompt, a.Seq)
		if cache.SizeOf(&a.Wanted)+len(a.Request.Arguments) > maxListedRequest {
			a.Request, a.Wanted = events.ApprovalRequested{CallID: a.Request.CallID}, events.AnswerRequested{CallID: a.Wanted.CallID, Kind: a.Wanted.Kind}
			a.Omitted = true
		}
		waiting[i] = a
	}
	return waiting, nil
}
