package main

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/bench/internal/work"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

const (
	tokenEvery = time.Second / 50
	tokenBytes = len("00000 ")
	// gathering is how long the first model call waits for the last.
	gathering = time.Minute
)

// stage is a model that waits until all its runs have called it, and then streams
// to each on a fixed schedule. A prompt is the number of its run.
type stage struct {
	runs, tokens int
	arrived      atomic.Int64
	open         chan struct{}
	opened       time.Time
}

// due is when a provider would send a token. Delay counts from then, and not from
// when a busy process got round to the model. The runs are evenly out of phase.
func (s *stage) due(run, token int) time.Time {
	return s.opened.Add(tokenEvery*time.Duration(token) + tokenEvery*time.Duration(run)/time.Duration(s.runs))
}

func (s *stage) text() string {
	var text strings.Builder
	for token := range s.tokens {
		fmt.Fprintf(&text, "%05d ", token%100_000)
	}
	return text.String()
}

func (s *stage) Generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	run, err := strconv.Atoi(req.Messages[0].Text)
	if err != nil {
		return events.LLMResponse{}, err
	}
	text := s.text()
	if s.arrived.Add(1) == int64(s.runs) {
		s.opened = time.Now()
		close(s.open)
	}
	select {
	case <-s.open:
	case <-ctx.Done():
		return events.LLMResponse{}, ctx.Err()
	case <-time.After(gathering):
		return events.LLMResponse{}, fmt.Errorf("only %d of %d runs call the model at once", s.arrived.Load(), s.runs)
	}
	for token := range s.tokens {
		time.Sleep(time.Until(s.due(run, token)))
		req.OnDelta(providers.Delta{Text: text[token*tokenBytes:][:tokenBytes]})
	}
	return events.LLMResponse{Text: text, Finish: events.FinishStop}, nil
}

// stream has o.AtOnce runs stream for o.For, each with a follower. Its figures are of every token's delay.
func (w *worker) stream(ctx context.Context, o work.Order) (work.Figures, error) {
	s := &w.stage
	s.runs, s.tokens, s.open = o.AtOnce, max(int(o.For/tokenEvery), 1), make(chan struct{})
	s.arrived.Store(0)
	want := s.text()

	var mu sync.Mutex
	all := make([]time.Duration, 0, s.runs*s.tokens)
	_, err := numbered(func(ctx context.Context, _ work.Order, run int) error {
		delays, err := w.listen(ctx, run, want)
		mu.Lock()
		defer mu.Unlock()
		all = append(all, delays...)
		return err
	})(ctx, work.Order{AtOnce: s.runs, Count: s.runs})
	if err != nil {
		return work.Figures{}, err
	}
	return work.Summarize(all, time.Since(s.opened)), nil
}

func (w *worker) listen(ctx context.Context, run int, want string) ([]time.Duration, error) {
	ref, err := w.client.Prompt(ctx, talker, keel.Prompt{Text: strconv.Itoa(run)})
	if err != nil {
		return nil, err
	}
	delays, heard := make([]time.Duration, 0, w.stage.tokens), 0
	hear := func(text string) error {
		if !strings.HasPrefix(want[heard:], text) {
			return fmt.Errorf("a follower got %.40q at byte %d", text, heard)
		}
		now := time.Now()
		heard += len(text)
		for len(delays) < heard/tokenBytes {
			delays = append(delays, now.Sub(w.stage.due(run, len(delays))))
		}
		return nil
	}
	for e, err := range w.client.Follow(ctx, ref.Run) {
		switch data := e.Data.(type) {
		case events.LLMChunk:
			err = hear(data.Text)
		case events.LLMResponse: // Tokens that came in no chunk arrive now.
			err = hear(data.Text[min(heard, len(data.Text)):])
		case events.RunEnded:
			var answer string
			answer, err = output(data)
			if err == nil && answer != want {
				err = fmt.Errorf("a run answered %.40q", answer)
			}
		}
		if err != nil {
			return nil, err
		}
	}
	return delays, nil
}
