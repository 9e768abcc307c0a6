package scripted

import (
	"context"
	"encoding/json"
	"regexp"
	"slices"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
)

const notice = "I am Keel's offline scripted model: I can only list folders and read files. " +
	"For a real model, put ANTHROPIC_API_KEY, OPENAI_API_KEY, GEMINI_API_KEY, DEEPSEEK_API_KEY or DASHSCOPE_API_KEY " +
	"in the environment or in .env, or name a provider in keel.yaml."

var fileName = regexp.MustCompile(`[\pL\pN_./-]*[\pL\pN_-]{2}\.[A-Za-z][A-Za-z0-9]*`)

// Offline returns the model that Keel uses when it has no other. It reads the
// file that a prompt names, or else lists the workspace, and says what it is.
func Offline() providers.Provider {
	return providers.Func(func(_ context.Context, req providers.Request) (events.LLMResponse, error) {
		return deliver(req, offlineStep(req)(req)), nil
	})
}

func offlineStep(req providers.Request) Step {
	if req.Compaction {
		return summary
	}
	turn := sincePrompt(req)
	if len(turn) == 0 {
		return Say(notice)
	}
	if last := turn[len(turn)-1]; last.Role == events.RoleTool {
		return Say("I called " + last.Name + ", and it said:\n\n" + text.Cut(last.Text, 2000) + "\n\n" + notice)
	}
	offers := func(name string) bool {
		return slices.ContainsFunc(req.Tools, func(t events.ToolSpec) bool { return t.Name == name })
	}
	if file := fileName.FindString(turn[0].Text); file != "" && offers("read_file") {
		path, _ := json.Marshal(file) // A string always encodes.
		return Call("read_file", `{"path":`+string(path)+`}`)
	}
	if offers("ls") {
		return Call("ls", `{"path":"."}`)
	}
	return Say(notice)
}
