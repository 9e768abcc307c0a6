package engine

// history returns the session as it stood before a run. It is read once for the run.
func (w *Worker) history(r *run, s *state) (*past, error) {
	before, err := w.turnsFrom(1, s)
	if err == nil {
		r.past.Store(before)
	}
	return before, err
}

// latestTurn is enough for the session's sections and state.
func (w *Worker) latestTurn(s *state) (*past, error) { return w.turnsFrom(max(s.started.Turns, 1), s) }

func (w *Worker) turnsFrom(first int, s *state) (*past, error) {
	before := &past{}
	for number := first; number <= s.started.Turns; number++ {
		turn, err := w.store.Turn(w.life, s.first.Ref, number)
		if err != nil {
			return nil, err
		}
		before.add(turn)
	}
	return before, nil
}
