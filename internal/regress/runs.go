package regress

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"slices"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/kv"
)

// Recorded is a run to test, from [Files] or [Stored]. The answers that are paid for on its account are kept
// where the run is, so that whatever removes the one removes the other.
type Recorded interface {
	// name returns the run, if that is known before it is read, or its file.
	name() (run events.Ref, file string)
	load(ctx context.Context) (keel.Recording, error)
	// answer returns what saveAnswer kept under a name, or [bus.ErrNotFound].
	answer(ctx context.Context, name string) (kv.PaidAnswer, error)
	saveAnswer(ctx context.Context, name string, answer kv.PaidAnswer) error
	// ForgetAnswers removes the answers that were kept for this candidate.
	ForgetAnswers(ctx context.Context) error
}

// Sample returns n of the runs, or all of them if n is 0. They are chosen by a hash of their names, so a
// backtest that is run again, with this candidate or another, takes the same ones.
func Sample(runs iter.Seq2[Recorded, error], n int) ([]Recorded, error) {
	type ranked struct {
		Recorded
		rank  string
		index int
	}
	var chosen []ranked
	keepLowest := func() {
		slices.SortFunc(chosen, func(a, b ranked) int { return cmp.Compare(a.rank, b.rank) })
		chosen = chosen[:min(cmp.Or(n, len(chosen)), len(chosen))]
	}
	index := 0
	for run, err := range runs {
		if err != nil {
			return nil, err
		}
		ref, file := run.name()
		chosen, index = append(chosen, ranked{run, naming.Digest(ref.Run, file), index}), index+1
		if n > 0 && len(chosen)/2 > n {
			keepLowest()
		}
	}
	keepLowest()
	slices.SortFunc(chosen, func(a, b ranked) int { return a.index - b.index })
	sample := make([]Recorded, len(chosen))
	for i, c := range chosen {
		sample[i] = c.Recorded
	}
	return sample, nil
}

// Each yields the runs of a list.
func Each(runs []Recorded) iter.Seq2[Recorded, error] {
	return func(yield func(Recorded, error) bool) {
		for _, run := range runs {
			if !yield(run, nil) {
				return
			}
		}
	}
}

// Stored is the runs in a store. candidate is a digest that tells this backtest's answers from those of others.
type Stored struct {
	client    *keel.Client
	store     *kv.Store
	recorder  *kv.Recorder
	candidate string
}

// NewStored returns the runs of a client's store.
func NewStored(client *keel.Client, store *kv.Store, candidate string) *Stored {
	return &Stored{client: client, store: store, recorder: store.NewRecorder(), candidate: candidate}
}

// Runs yields the runs that match and have ended, and calls unended for each of the others that match.
func (s *Stored) Runs(ctx context.Context, filter keel.Filter, unended func()) iter.Seq2[Recorded, error] {
	filter.Brief = true
	return func(yield func(Recorded, error) bool) {
		for run, err := range s.client.Runs(ctx, filter) {
			if err == nil && run.Ended.IsZero() {
				unended()
				continue
			}
			if !yield(storedRun{s, events.Ref{Agent: run.Agent, Session: run.Session, Run: run.ID, Owner: run.Caller.Owner()}}, err) {
				return
			}
		}
	}
}

type storedRun struct {
	from *Stored
	ref  events.Ref
}

func (r storedRun) name() (events.Ref, string) { return r.ref, "" }

// load is [keel.Client.Record] without the chunks, and with the agents cached.
func (r storedRun) load(ctx context.Context) (keel.Recording, error) {
	var all keel.Recording
	for e, err := range r.from.client.Events(ctx, r.ref.Run) {
		if err == nil {
			e, err = r.from.recorder.Complete(ctx, e)
		}
		if err != nil {
			return nil, err
		}
		all = append(all, e)
	}
	return all, nil
}

func (r storedRun) answer(ctx context.Context, name string) (kv.PaidAnswer, error) {
	return r.from.store.PaidAnswer(ctx, r.ref, r.from.candidate, name)
}

func (r storedRun) saveAnswer(ctx context.Context, name string, answer kv.PaidAnswer) error {
	return r.from.store.SavePaidAnswer(ctx, r.ref, r.from.candidate, name, answer)
}

func (r storedRun) ForgetAnswers(ctx context.Context) error {
	return r.from.store.RemovePaidAnswers(ctx, r.ref, r.from.candidate)
}

// Files returns the runs that were saved in some files, each file once. candidate is as for [Stored].
func Files(paths []string, candidate string) []Recorded {
	var runs []Recorded
	seen := map[string]bool{}
	for _, path := range paths {
		if clean := filepath.Clean(path); !seen[clean] {
			seen[clean], runs = true, append(runs, savedRun{path, candidate})
		}
	}
	return runs
}

type savedRun struct{ path, candidate string }

// savedAnswer is a line of the file beside a saved run.
type savedAnswer struct {
	Name string `json:"name"`
	kv.PaidAnswer
}

// answersPath is a hidden name, so that a shell's * does not take the file for a run.
func (r savedRun) answersPath() string {
	dir, file := filepath.Split(r.path)
	return filepath.Join(dir, "."+file+"."+text.Prefix(r.candidate, 8)+".answers")
}

func (r savedRun) name() (events.Ref, string) { return events.Ref{}, r.path }

func (r savedRun) load(context.Context) (keel.Recording, error) { return readFile(r.path) }

func (r savedRun) answer(_ context.Context, name string) (kv.PaidAnswer, error) {
	lines, err := os.ReadFile(r.answersPath())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return kv.PaidAnswer{}, err
	}
	for line := range bytes.Lines(lines) {
		var saved savedAnswer
		if err := json.Unmarshal(line, &saved); err == nil && saved.Name == name { // A kill may have cut one short.
			return saved.PaidAnswer, nil
		}
	}
	return kv.PaidAnswer{}, bus.ErrNotFound
}

func (r savedRun) saveAnswer(_ context.Context, name string, answer kv.PaidAnswer) error {
	line, err := text.JSON(savedAnswer{name, answer})
	if err != nil {
		return err
	}
	file, err := os.OpenFile(r.answersPath(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(slices.Concat([]byte("\n"), line)) // The newline comes first, to end a line that was cut short.
	return errors.Join(err, file.Sync(), file.Close())
}

func (r savedRun) ForgetAnswers(context.Context) error {
	if err := os.Remove(r.answersPath()); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
