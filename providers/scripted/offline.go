package scripted

import (
	"regexp"
	"slices"

	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/providers"
)

const notice = "I am Keel's offline scripted model: I can only list folders, read files, " +
	`and make a call that you spell out, as in: some_tool {"id": "7"}. ` +
	"For a real model, put ANTHROPIC_API_KEY, OPENAI_API_KEY, GEMINI_API_KEY, DEEPSEEK_API_KEY or DASHSCOPE_API_KEY " +
	"in the environment or in .env, or name a provider in keel.yaml."

var (
	fileName = regexp.MustCompile(`[\pL\pN_./-]*[\pL\pN_-]{2}\.[A-Za-z][A-Za-z0-9]*`)
	// spelledOut matches only a whole prompt, and so never an event's data.
	spelledOut = regexp.MustCompile(`(?s)^\s*([\w-]+)\s*(\{.*\})\s*$`)
)

// Offline returns the model that Keel uses when it has no other. It makes the call
// that a prompt spells out, as a tool's name and then a JSON object; or reads the
// file that it names; or else lists the workspace. Then it says what it is.
func Offline() providers.Provider { return React(offlineStep) }

func offlineStep(turn Turn) Step {
	if last := turn.Last(); last.Name != "" {
		return Say("I called " + last.Name + ", and it said:\n\n" + text.Cut(last.Text, 2000) + "\n\n" + notice)
	}
	call := spelledOut.FindStringSubmatch(turn.Prompt)
	if call != nil && slices.Contains(turn.Tools, call[1]) {
		return Call(call[1], call[2])
	}
	file := fileName.FindString(turn.Prompt)
	if file != "" && slices.Contains(turn.Tools, "read_file") {
		return CallWith("read_file", map[string]string{"path": file})
	}
	if slices.Contains(turn.Tools, "ls") {
		return Call("ls", `{"path":"."}`)
	}
	return Say(notice)
}
