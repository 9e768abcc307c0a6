package agents

import "github.com/keel-agents/keel/events"

// history returns the session as it stood before a run. It is read once for the run.
func (w *Worker) history(r *run, s *state) (*events.View, error) {
	if past := r.past.Load(); past != nil {
		return past, nil
	}
	past, err := w.store.View(w.life, s.first.Ref, s.started)
	if err != nil {
		return nil, err
	}
	r.past.Store(past)
	return past, nil
}

// standing is that without the messages, which one read gives.
func (w *Worker) standing(r *run, s *state) (*events.View, error) {
	if past := r.past.Load(); past != nil {
		return past, nil
	}
	last, err := w.store.Turn(w.life, s.first.Ref, s.started.After)
	return &events.View{Standing: last.Standing}, err
}
