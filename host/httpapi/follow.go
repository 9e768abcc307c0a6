package httpapi

import (
	"cmp"
	"context"
	"net/http"
	"path"
	"regexp"
	"strings"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// sequenceFormat is an event's place in its run, written so that it sorts as text.
var sequenceFormat = regexp.MustCompile(`^\d{8}(\.\d{6})?$`)

// followRun keeps nothing for a reader: the id of a message is a place in the log,
// which any process can go on from.
func (a *API) followRun(w http.ResponseWriter, r *http.Request) error {
	id := r.PathValue("run")
	wanted, err := readTypes(r)
	if err != nil {
		return err
	}
	// A CloudEvent's own id, which is the run and the sequence, does as well.
	after := strings.TrimPrefix(cmp.Or(r.Header.Get("Last-Event-ID"), r.URL.Query().Get("after")), id+"-")
	if after != "" && !sequenceFormat.MatchString(after) {
		return invalid("%q is not the id of one of this run's messages, such as 00000003", text.Line(after, 80))
	}
	ctx, cancel := context.WithTimeout(r.Context(), requestTimeout)
	ended, err := a.client.Ended(ctx, id)
	if cancel(); err != nil {
		return err
	}

	s := a.newStream(w, r)
	defer s.close()
	if !ended {
		s.open()
	}
	for e, err := range a.client.Follow(s.ctx, id) {
		if err != nil {
			return s.failed(err)
		}
		if sequence := e.Sequence.String(); sequence > after && wanted(e.Type()) {
			s.send(sequence, e)
		}
		s.doneWith(e)
	}
	if !s.opened {
		w.WriteHeader(http.StatusNoContent) // After any 200, a browser would connect again.
	}
	return nil
}

func (a *API) watch(w http.ResponseWriter, r *http.Request) error {
	wanted, err := readTypes(r)
	if err != nil {
		return err
	}
	s := a.newStream(w, r)
	defer s.close()
	all := a.client.Watch(s.ctx) // Before the headers, so that whoever has them misses nothing later.
	s.open()
	for e, err := range all {
		if err != nil {
			return s.failed(err)
		}
		if e.Type() != events.TypeLLMChunk && wanted(e.Type()) {
			s.send("", e)
		}
		s.doneWith(e)
	}
	return nil
}

// readTypes takes types that it does not know, since a newer worker may log them.
func readTypes(r *http.Request) (func(events.Type) bool, error) {
	patterns := strings.FieldsFunc(strings.Join(r.URL.Query()["types"], ","), func(c rune) bool { return c == ',' || c == ' ' })
	for _, pattern := range patterns {
		if _, err := path.Match(pattern, ""); err != nil || !strings.ContainsAny(pattern, ".*") || strings.Contains(pattern, ">") {
			return nil, invalid("%q is not a type or a glob pattern; types is like llm.chunk,tool.*", text.Line(pattern, 40))
		}
	}
	return func(t events.Type) bool { return len(patterns) == 0 || text.MatchesAny(patterns, string(t)) }, nil
}
