package agents

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
	"github.com/keel-agents/keel/tools/protect"
)

// enterWorkspace gives a call its session's folder, and creates that if the tool is to work in
// it. Only for such a tool is it an error that the session has none.
func enterWorkspace(agent *loop.PinnedAgent, call *tools.Call, tool events.ToolSpec) error {
	dir, err := agent.Folder(call.Ref, call.State)
	own := dir != "" && agent.FolderPerCaller && call.Owner != events.Owner{}
	switch {
	case own:
		call.Workspace = CallerFolder(dir, call.Owner)
	case dir != "":
		call.Workspace = filepath.Clean(dir)
	}
	if err == nil && dir != "" && tool.OnHost {
		err = os.MkdirAll(call.Workspace, 0o750)
	}
	if err == nil && own && tool.OnHost {
		ignoreCallersInGit(dir)
	}
	if err != nil && tool.OnHost {
		return fmt.Errorf("the agent's workspace: %w", err)
	}
	return nil
}

// CallerFolder returns the folder that an owner has in place of a workspace. Its parent holds those
// of the whole tenant. No agent's tools reach it from another workspace, even the one that it lies in.
func CallerFolder(workspace string, owner events.Owner) string {
	return filepath.Join(workspace, protect.CallersFolder, callerFolderName(owner.Tenant), callerFolderName(owner.User))
}

var notPlain = regexp.MustCompile(`[^a-z0-9]+`)

// callerFolderName begins with enough of a name for a person to know it. The digest keeps apart
// the names that a file system would not, such as Ann and ann.
func callerFolderName(name string) string {
	return text.Prefix(notPlain.ReplaceAllString(strings.ToLower(name), "_"), 32) + "_" + naming.Digest(name)
}

// ignoreCallersInGit keeps customers' files out of the project's commits.
func ignoreCallersInGit(workspace string) {
	path := filepath.Join(workspace, protect.CallersFolder, ".gitignore")
	if _, err := os.Lstat(path); err != nil {
		_ = os.WriteFile(path, []byte("*\n"), 0o600) // The next call tries again.
	}
}

// workspaceOf returns the session's folder, or "" if it has none.
func workspaceOf(s *loop.State, agent *loop.PinnedAgent, history *events.View) string {
	call := newToolCall(s, agent, history, events.ToolCall{})
	_ = enterWorkspace(agent, &call, events.ToolSpec{}) // Only a tool that works there needs the folder.
	return call.Workspace
}

const (
	instructionsFile = "AGENTS.md"
	maxInstructions  = 32 << 10
)

// instructionsRequest asks a process on an agent's host for the AGENTS.md of a run's workspace.
type instructionsRequest struct{ Run, Spec string }

// readInstructions returns the AGENTS.md of a run's workspace, or "". It asks the agent's host if that is another.
func (w *Worker) readInstructions(r *run, s *loop.State, agent *loop.PinnedAgent) (*string, error) {
	if agent.Workspace == "" {
		return new(""), nil
	}
	if agent.Host == w.config.Host {
		history, err := w.sessionSummary(r, s)
		if err != nil {
			return nil, err
		}
		return new(readInstructionsIn(workspaceOf(s, agent, history), w.config.IsSecret)), nil
	}
	ctx, cancel := context.WithTimeout(w.accepting, 2*time.Second)
	defer cancel()
	request, _ := json.Marshal(instructionsRequest{Run: s.First.Run, Spec: agent.Hash}) // Strings always encode.
	reply, err := w.bus.Requests.Send(ctx, bus.InstructionsSubject(agent.Host), request)
	if errors.Is(err, bus.ErrNoRuntime) {
		err = errors.New("no process has that --host")
	}
	if err != nil && w.accepting.Err() == nil {
		w.log.Warn("the run goes without "+instructionsFile+": the agent's host did not send it", "run", s.First.Run, "host", agent.Host, "error", err)
	}
	return new(string(reply)), w.accepting.Err()
}

// onInstructions answers for this process's host.
func (w *Worker) onInstructions(_ string, body []byte) ([]byte, error) {
	var request instructionsRequest
	if err := json.Unmarshal(body, &request); err != nil {
		return nil, err
	}
	r := w.run(request.Run)
	s, readErr := r.read(w.lifetime)
	agent, pinErr := w.pins.load(w.lifetime, request.Spec)
	if err := errors.Join(readErr, pinErr); err != nil {
		return nil, err
	}
	history, err := w.sessionSummary(r, &s)
	return []byte(readInstructionsIn(workspaceOf(&s, agent, history), w.config.IsSecret)), err
}

// hasSecretName is the default for [WorkerConfig.IsSecret].
func hasSecretName(workspace, path string) bool {
	return protect.Policy{}.Checker(workspace, "").IsSecret(path)
}

// readInstructionsIn returns a folder's AGENTS.md, or "". It follows a link only to Markdown within
// the folder, and to no secret: an agent that can make links must not have the keys in .env read to it.
func readInstructionsIn(dir string, isSecret func(workspace, path string) bool) string {
	if dir == "" {
		return ""
	}
	if _, err := os.Lstat(filepath.Join(dir, instructionsFile)); err != nil {
		return ""
	}
	dir, _ = filepath.EvalSymlinks(dir)
	target, _ := filepath.EvalSymlinks(filepath.Join(dir, instructionsFile))
	name, _ := filepath.Rel(dir, target)
	if info, err := os.Stat(target); err != nil || !info.Mode().IsRegular() || !strings.EqualFold(filepath.Ext(name), ".md") {
		return ""
	}
	if !filepath.IsLocal(name) || isSecret(dir, target) {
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
	data, _ := io.ReadAll(io.LimitReader(file, 4*maxInstructions)) // What was read is better than nothing.
	instructions, err := text.Decode(data)
	if err != nil {
		instructions = text.Printable(strings.ToValidUTF8(string(data), "\uFFFD")) // A legacy encoding is still mostly readable.
	}
	instructions = strings.TrimSpace(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(instructions))
	if len(instructions) > maxInstructions {
		return text.Prefix(instructions, maxInstructions) + "\n[Only the first 32 KiB are shown here.]"
	}
	return instructions
}
