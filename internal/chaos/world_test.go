//go:build linux

package chaos

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/internal/naming"
)

// entry is a call that reached the model or the shop.
type entry struct {
	// receipt is unique, and is in the reply, so that the log shows which call it stored.
	receipt string
	// key is the same on every try: a job's step, or a tool call's Idempotency-Key.
	key    string
	tool   string
	worker string
	at     time.Time
	// failed says that the reply was an error.
	failed bool
}

// ledger is what really happened, whatever Keel stored.
type ledger struct {
	mu      sync.Mutex
	entries []entry
}

var receiptFormat = regexp.MustCompile(`receipt-\d+`)

func (l *ledger) add(e entry, header http.Header) (receipt string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	e.receipt, e.at = fmt.Sprint("receipt-", len(l.entries)), time.Now()
	e.worker = strings.TrimPrefix(header.Get("Authorization"), "Bearer ")
	l.entries = append(l.entries, e)
	return e.receipt
}

// awaitPayment returns as soon as a worker makes a call that is not idempotent, or after a while.
func (l *ledger) awaitPayment(worker string) {
	since := func(n int) []entry {
		l.mu.Lock()
		defer l.mu.Unlock()
		return l.entries[n:]
	}
	paid := func(e entry) bool { return e.worker == worker && notIdempotent(e.tool) }
	for before, giveUp := len(since(0)), time.Now().Add(3*time.Second); time.Now().Before(giveUp) && !slices.ContainsFunc(since(before), paid); {
		time.Sleep(5 * time.Millisecond)
	}
}

// byKey returns the tries of each call, oldest first.
func (l *ledger) byKey() map[string][]entry {
	l.mu.Lock()
	defer l.mu.Unlock()
	tries := map[string][]entry{}
	for _, e := range l.entries {
		tries[e.key] = append(tries[e.key], e)
	}
	return tries
}

func (l *ledger) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	var out strings.Builder
	for _, e := range l.entries {
		fmt.Fprintln(&out, e.at.Format(clock), e.receipt, e.worker, e.key, e.tool, "failed:", e.failed)
	}
	return out.String()
}

// world is a model that follows the plan, and a shop that has the tools.
type world struct {
	modelURL, shopURL string
	ledger            ledger
	endpoint          *endpoint
	builds            builds
	jobs              map[string]*job
	// latency is the longest that a call takes.
	latency time.Duration
	// While failing is above 0, half of the model's calls fail.
	failing atomic.Int32
}

// findingsTB makes a finding of what the model server would fail the test for.
type findingsTB struct {
	testing.TB
	trial *trial
}

func (w findingsTB) Errorf(format string, args ...any) { w.trial.find(malformed, format, args...) }

func newWorld(tr *trial, p plan, latency time.Duration) *world {
	w := &world{jobs: p.jobs(), latency: latency}
	for _, j := range p.jobs() {
		w.jobs[j.sub().name] = j.sub()
	}
	w.endpoint = &endpoint{trial: tr, ids: map[string]string{}, taken: map[string]bool{}}
	routes := http.NewServeMux()
	routes.Handle("/notify", w.endpoint)
	routes.HandleFunc("/", w.serveTool)
	shop := httptest.NewServer(routes)
	tr.t.Cleanup(shop.Close)
	w.modelURL, w.shopURL = keeltest.NewModel(findingsTB{tr.t, tr}, w.serveModel).URL, shop.URL
	return w
}

// serveTool has its effect at once, and then takes a while to say so.
func (w *world) serveTool(reply http.ResponseWriter, r *http.Request) {
	receipt := w.ledger.add(entry{key: r.Header.Get("Idempotency-Key"), tool: r.URL.Path[1:]}, r.Header)
	w.builds.note(r.Header, receipt)
	_ = bus.Pause(r.Context(), rand.N(w.latency+1))
	_, _ = io.WriteString(reply, receipt)
}

func stepKey(job string, step int) string { return fmt.Sprintf("%s/step-%d", job, step) }

// summaryKey begins the key of a call for a summary.
const summaryKey = "summary-"

var stepFormat = regexp.MustCompile(`/step-(\d+)`)

func (w *world) serveModel(req keeltest.Request, reply *keeltest.Reply) {
	key, actions, j := summaryKey+naming.Digest(req.Prompt()), []action(nil), (*job)(nil)
	if len(req.Tools) > 0 { // Only the call for a summary has none.
		var step int
		j, step = w.dueStep(req.Messages)
		if j == nil {
			reply.Fail(http.StatusBadRequest, "the conversation is at no step of any job")
			return
		}
		key = stepKey(j.name, step)
		if j.refused && step == 1 && len(req.Messages) > 1 {
			w.ledger.add(entry{key: key, failed: true}, req.Header)
			reply.Fail(http.StatusBadRequest, "no")
			return
		}
		if step <= len(j.steps) {
			actions = j.steps[step-1]
		}
	}
	fails := w.failing.Load() > 0 && rand.IntN(2) == 0
	receipt := w.ledger.add(entry{key: key, failed: fails}, req.Header)
	if status := []int{0, http.StatusTooManyRequests, http.StatusInternalServerError}[rand.IntN(3)]; fails && status != 0 {
		reply.Fail(status, "try again")
		return
	}
	reply.Text(key + " ")
	if fails {
		return // The stream is cut.
	}
	if err := bus.Pause(reply, rand.N(w.latency+1)); err != nil {
		return
	}
	reply.Text(receipt)
	if actions == nil {
		reply.Say()
		return
	}
	var calls []string
	for _, a := range actions {
		tool, arguments := j.call(a)
		calls = append(calls, tool, arguments)
	}
	reply.Call(calls...)
}

// dueStep reads the job and the step that is due off the prompt, or the model's own last words.
func (w *world) dueStep(messages []events.Message) (j *job, step int) {
	for _, m := range slices.Backward(messages) {
		if m.Role == events.RoleTool {
			continue
		}
		if said := stepFormat.FindStringSubmatch(m.Text); said != nil && m.Role == events.RoleAssistant {
			step, _ = strconv.Atoi(said[1]) // They are digits.
		}
		// The prompt of a run that was cancelled before any answer is joined to the next one.
		names := jobName.FindAllString(m.Text, -1)
		if names == nil {
			return nil, 0
		}
		return w.jobs[names[len(names)-1]], step + 1
	}
	return nil, 0
}
