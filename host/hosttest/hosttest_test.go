package hosttest_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/host/hosttest"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/scripted"
	"github.com/keel-agents/keel/tools"
)

type listening struct {
	testing.TB
	heard string
}

func (l *listening) Errorf(format string, args ...any) { l.heard += fmt.Sprintf(format, args...) }

func TestTheKeysAtHandChangeNoSavedRun(t *testing.T) {
	for _, key := range []string{"ANTHROPIC", "OPENAI", "GOOGLE", "GEMINI", "DEEPSEEK", "DASHSCOPE"} {
		t.Setenv(key+"_API_KEY", "")
	}
	t.Setenv("ANTHROPIC_API_KEY", "unused")
	opts := host.Options{Providers: []providers.Service{{Name: "anthropic", Provider: scripted.New(scripted.Say("hello"))}}}
	file, err := os.Create(filepath.Join(t.TempDir(), "hello.jsonl"))
	require.NoError(t, err)
	_, err = hosttest.Run(t, hosttest.Start(t, opts), "", keel.Prompt{Text: "hi"}).WriteTo(file)
	require.NoError(t, err)
	require.NoError(t, file.Close())

	t.Setenv("ANTHROPIC_API_KEY", "")
	hosttest.Check(t, host.Options{}, file.Name())
}

func TestASavedRunIsARegressionTest(t *testing.T) {
	opts := host.Options{
		Providers: []providers.Service{{Name: "fake", Provider: scripted.New(scripted.Call("refund", "{}"), scripted.Say("{{result}}"))}},
		Tools:     []tools.Tool{tools.Func("refund", "Refunds.", func(context.Context, tools.Call, struct{}) (string, error) { return "done", nil })},
		Agents:    []agents.Agent{{Name: "a", Model: "fake/m", Permissions: agents.Permissions{Tools: agents.Rule{Allow: []string{"refund"}}}}},
	}
	file, err := os.Create(filepath.Join(t.TempDir(), "refund.jsonl"))
	require.NoError(t, err)
	_, err = hosttest.Run(t, hosttest.Start(t, opts), "a", keel.Prompt{Text: "go"}).WriteTo(file)
	require.NoError(t, err)
	require.NoError(t, file.Close())
	hosttest.Check(t, opts, file.Name())

	opts.Agents[0].Permissions = agents.Permissions{}
	changed := &listening{TB: t}
	hosttest.Check(changed, opts, file.Name())
	assert.Contains(t, changed.heard, "+it ends as denied")

	t.Setenv(hosttest.UpdateEnv, "1")
	hosttest.Check(t, opts, file.Name())
	t.Setenv(hosttest.UpdateEnv, "")
	hosttest.Check(t, opts, file.Name())
}
