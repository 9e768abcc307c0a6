package agents

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/protect"
	"github.com/keel-agents/keel/internal/text"
)

const (
	guideFile    = "AGENTS.md"
	longestGuide = 32 << 10
)

// guideRequest asks a process on an agent's host for the AGENTS.md of a run's workspace.
type guideRequest struct{ Run, Spec string }

// guide returns the AGENTS.md of a run's workspace, or "". It asks the agent's host if that is another.
func (w *Worker) guide(r *run, s *state, agent *pinned) (*string, error) {
	if agent.Workspace == "" {
		return new(""), nil
	}
	if agent.Host == w.config.Host {
		past, err := w.standing(r, s)
		if err != nil {
			return nil, err
		}
		return new(readGuideIn(s.workspace(agent, past), w.policy())), nil
	}
	ctx, cancel := context.WithTimeout(w.taking, 2*time.Second)
	defer cancel()
	request, _ := json.Marshal(guideRequest{Run: s.first.Run, Spec: agent.hash}) // Strings always encode.
	reply, err := w.bus.Requests.Send(ctx, bus.InstructionsSubject(agent.Host), request)
	if errors.Is(err, bus.ErrNoRuntime) {
		err = errors.New("no process has that --host")
	}
	if err != nil && w.taking.Err() == nil {
		w.log.Warn("the run goes without "+guideFile+": the agent's host did not send it", "run", s.first.Run, "host", agent.Host, "error", err)
	}
	return new(string(reply)), w.taking.Err()
}

// onGuide answers for this process's host.
func (w *Worker) onGuide(_ string, body []byte) ([]byte, error) {
	var request guideRequest
	if err := json.Unmarshal(body, &request); err != nil {
		return nil, err
	}
	r := w.run(request.Run)
	s, readErr := r.read(w.life)
	agent, pinErr := w.pins.load(w.life, request.Spec)
	if err := errors.Join(readErr, pinErr); err != nil {
		return nil, err
	}
	past, err := w.standing(r, &s)
	return []byte(readGuideIn(s.workspace(agent, past), w.policy())), err
}

func (w *Worker) policy() protect.Policy {
	if w.config.Policy == nil {
		return protect.Policy{}
	}
	return w.config.Policy()
}

// workspace returns the session's folder, or "" if it has none.
func (s *state) workspace(agent *pinned, past *events.View) string {
	call := s.toolCall(agent, past, events.ToolCall{})
	_ = agent.enter(&call, events.ToolSpec{}) // Only a tool that works there needs the folder.
	return call.Workspace
}

// readGuideIn follows a link only to Markdown within the folder, and to no secret: an
// agent that can make links must not have the keys in .env read to it.
func readGuideIn(dir string, rule protect.Policy) string {
	if dir == "" {
		return ""
	}
	if _, err := os.Lstat(filepath.Join(dir, guideFile)); err != nil {
		return ""
	}
	dir, _ = filepath.EvalSymlinks(dir)
	target, _ := filepath.EvalSymlinks(filepath.Join(dir, guideFile))
	name, _ := filepath.Rel(dir, target)
	if info, err := os.Stat(target); err != nil || !info.Mode().IsRegular() || !strings.EqualFold(filepath.Ext(name), ".md") {
		return ""
	}
	if !filepath.IsLocal(name) || rule.Checker(dir, "").IsSecret(target) {
		return ""
	}
	root, err := protect.OpenRoot(dir)
	if err != nil {
		return ""
	}
	defer root.Close()
	file, err := root.Open(filepath.ToSlash(name))
	if err != nil {
		return ""
	}
	defer file.Close()
	data, _ := io.ReadAll(io.LimitReader(file, 4*longestGuide)) // What was read is better than nothing.
	guide, err := text.Decode(data)
	if err != nil {
		guide = text.Printable(strings.ToValidUTF8(string(data), "\uFFFD")) // A legacy encoding is still mostly readable.
	}
	guide = strings.TrimSpace(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(guide))
	if len(guide) > longestGuide {
		return text.Prefix(guide, longestGuide) + "\n[Only the first 32 KiB are shown here.]"
	}
	return guide
}
