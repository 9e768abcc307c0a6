package host_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/providers/scripted"
	"github.com/keel-agents/keel/skills"
	"github.com/keel-agents/keel/state"
	"github.com/keel-agents/keel/tools"
)

func TestPartsComeAndGoWhileAHostRuns(t *testing.T) {
	r := newRig(t, echo)
	h := r.startWith(oneAgent, host.Options{})
	clerk := agents.Agent{Name: "clerk", Model: "quick", Permissions: agents.Permissions{
		Tools: agents.Rule{Allow: []string{"stock"}}, Skills: agents.Rule{Allow: []string{"tone"}},
	}}
	require.ErrorContains(t, h.Agents().Add(clerk), `unknown model "quick"`)

	script := scripted.New(scripted.Call("stock", "{}"), scripted.Say("{{result}}"))
	require.NoError(t, h.Providers().Add(providers.Service{Name: "script", Provider: script}))
	require.NoError(t, h.Models().Add(providers.Model{Name: "quick", Provider: "script"}))
	require.NoError(t, h.Tools().Add(constantTool("stock", "three")))
	require.NoError(t, h.Skills().Add(skills.Skill{ID: "tone", Description: "How we write.", Body: "Be brief."}))
	require.NoError(t, h.Agents().Add(clerk))
	assert.Equal(t, "three", r.ask("clerk", "hi").Output)

	r.options(oneAgent+"  other: {model: quick}\n", host.Options{})
	require.NoError(t, h.Tools().Add(constantTool("stock", "four")))
	assert.Equal(t, "four", r.ask("clerk", "hi").Output, "they outlast a reload")
	assert.Len(t, h.Agents().List(), 3)
	model, _ := h.Models().Get("quick")
	assert.Equal(t, "script", model.Provider)

	assert.ErrorContains(t, h.Providers().Remove("script"), "cannot remove the provider: models.quick")
	assert.ErrorContains(t, h.Models().Remove("quick"), "agents.clerk.model")
	assert.ErrorContains(t, h.Skills().Remove("tone"), "agents.clerk.permissions.skills")
	assert.ErrorContains(t, h.Agents().Remove("other"), "only what Go added")
	assert.ErrorIs(t, h.Agents().Remove("clerk", "clark"), host.ErrNotFound)
	assert.Error(t, h.Tools().Add(constantTool("stock", "five"), constantTool("no good", "")))
	assert.Error(t, h.Tools().Add(nil))
	assert.Error(t, h.Skills().Add(skills.Skill{ID: "tone"}))
	assert.Equal(t, "four", r.ask("clerk", `{"text": "hi", "skill": "tone"}`).Output, "what is refused changes nothing")

	require.NoError(t, h.Agents().Remove("clerk"))
	assert.ErrorContains(t, h.Models().Remove("quick"), "keel.yaml:8: agents.other.model")
	r.options(oneAgent, host.Options{})
	require.NoError(t, h.Models().Remove("quick"))
	require.NoError(t, h.Providers().Remove("script"))
	require.NoError(t, h.Skills().Remove("tone"))
	require.NoError(t, h.Tools().Remove("stock"))
	_, kept := h.Tools().Get("stock")
	assert.False(t, kept)
	assert.Empty(t, h.Skills().List())
	assert.Len(t, h.Specs(), 1)

	require.NoError(t, h.Close())
	assert.ErrorIs(t, h.Tools().Add(constantTool("late", "")), host.ErrClosed)
}

func TestRemovingBringsBackWhatWasReplacedButNeverTheDefaultAgent(t *testing.T) {
	r := newRig(t, echo)
	h := r.startWith("", host.Options{Tools: []tools.Tool{constantTool("ls", "")}, Agents: []agents.Agent{{Name: "only"}}})
	require.NoError(t, h.Tools().Remove("ls"))
	ls, _ := h.Tools().Get("ls")
	assert.Contains(t, ls.Spec().Description, "Lists a folder")
	require.NoError(t, h.Agents().Remove("only"))
	assert.Empty(t, h.Agents().List())
}

func TestAnEditThatWaitedForAPartHoldsOnceItIsAdded(t *testing.T) {
	r := newRig(t, echo)
	h := r.startWith(oneAgent, host.Options{})
	r.options(strings.Replace(oneAgent, "main/m", "quick", 1), host.Options{})
	require.NoError(t, h.Models().Add(providers.Model{Name: "quick", Provider: "main", ID: "small"}))
	assert.Equal(t, "main/small", keeltest.All[events.RunStarted](r.run(keel.Prompt{Text: "hi"}))[0].Model)
}

func TestAnAddedSkillsTriggerMissesNoLaterEvent(t *testing.T) {
	r := newRig(t, echo)
	h := r.startWith(agentWithSkills, host.Options{})
	nextReply := r.subscribe("shop.seen")
	trigger := skills.Trigger{Type: skills.TriggerEvent, Event: "shop.opened", Reply: "shop.seen"}
	require.NoError(t, h.Skills().Add(skills.Skill{ID: "greet", Description: "Greets.", Body: "Say hello.", Trigger: trigger}))
	require.NoError(t, r.nc.Publish("shop.opened", []byte("at nine")))
	assert.Contains(t, nextReply().Data.(events.RunEnded).Output, "at nine")
}

func TestToolsMayChangeTheHostAtOnce(t *testing.T) {
	r := newRig(t, calling("learn", "{}"))
	h := r.startWith(oneAgent, host.Options{})
	require.NoError(t, h.Tools().Add(tool("learn", func(_ context.Context, call tools.Call) (string, error) {
		return "", h.Agents().Add(agents.Agent{Name: call.Session, Model: "main/m"})
	})))
	var asking sync.WaitGroup
	for i := range 6 {
		asking.Go(func() {
			_, err := r.client.Ask(r.ctx, "", keel.Prompt{Text: "hi", Session: fmt.Sprint("s", i)})
			assert.NoError(t, err)
		})
	}
	asking.Wait()
	assert.Len(t, h.Agents().List(), 7)
}

func TestParallelToolsChangeTheirOwnViewsOfTheState(t *testing.T) {
	type cart struct{ Items []string }
	type audit struct{ Used map[string]bool }
	r := newRig(t, calling("buy", "{}", "look", "{}"))
	buy := tools.Func("buy", "Buys tea.", func(_ context.Context, call tools.Call, _ struct{}) (tools.Result, error) {
		patch, err := state.Change(call.State, func(c *cart) { c.Items = append(c.Items, "tea") })
		return tools.Result{State: patch}, err
	})
	look := tool("look", func(_ context.Context, call tools.Call) (string, error) {
		return "", os.WriteFile(filepath.Join(r.dir, "seen"), call.State, 0o600)
	})
	auditing := func(ctx context.Context, call tools.Call, next func(context.Context) (tools.Result, error)) (tools.Result, error) {
		result, err := next(ctx)
		if err == nil {
			result.State, err = state.Amend(call.State, result.State, func(a *audit) {
				if a.Used == nil {
					a.Used = map[string]bool{}
				}
				a.Used[call.Name] = true
			})
		}
		return result, err
	}
	var items atomic.Int64
	peeking := func(next providers.Provider) providers.Provider {
		return providers.Func(func(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
			c, _ := state.Read[cart](req.State)
			items.Store(int64(len(c.Items)))
			return next.Generate(ctx, req)
		})
	}
	r.startWith(oneAgent, host.Options{
		Tools: []tools.Tool{buy, look}, ToolMiddleware: []tools.Middleware{{Wrap: auditing}}, ModelMiddleware: []providers.Middleware{peeking},
	})
	r.run(keel.Prompt{Text: "hi", Session: "ann", PromptOptions: events.PromptOptions{State: []byte(`{"customer": 7, "Items": ["milk"]}`)}})
	assert.EqualValues(t, 2, items.Load())
	assert.NotContains(t, string(r.lastRequest().Body), "milk")
	r.run(keel.Prompt{Text: "again", Session: "ann", PromptOptions: events.PromptOptions{Tools: []string{"look"}}})
	seen, err := os.ReadFile(filepath.Join(r.dir, "seen"))
	require.NoError(t, err)
	assert.JSONEq(t, `{"customer": 7, "Items": ["milk", "tea"], "Used": {"buy": true, "look": true}}`, string(seen))
}

func TestAStreamIsOneRunHoweverOftenItIsRead(t *testing.T) {
	r := newRig(t, echo)
	h := r.startWith(oneAgent, host.Options{})
	stream := r.client.Stream(r.ctx, "", keel.Prompt{Text: "hi"})
	for _, err := range stream {
		require.NoError(t, err)
		break
	}
	assert.Equal(t, "hi", keeltest.Collect(t, stream).Ended().Output)
	assert.Len(t, r.runs(keel.Filter{}), 1)

	require.NoError(t, h.Close())
	ctx, cancel := context.WithCancel(r.ctx)
	go func() {
		defer cancel()
		assert.Eventually(t, func() bool { return len(r.runs(keel.Filter{})) == 2 }, keeltest.Patience, keeltest.Patience/1000)
	}()
	answer, err := r.client.Ask(ctx, "", keel.Prompt{Text: "anyone?", Session: "ann"})
	assert.ErrorIs(t, err, context.Canceled)
	assert.NotEmpty(t, answer.Run, "a caller that gave up can still find the run")
}

func TestHooksRewriteRefuseAndHearTheEnd(t *testing.T) {
	r := newRig(t, echo)
	heard := make(chan string, 10)
	r.startWith(oneAgent, host.Options{Hooks: []agents.Hook{{
		Before: func(_ context.Context, _ events.Ref, p *events.Prompt) error {
			p.Text = strings.ReplaceAll(p.Text, "4111", "****")
			switch p.Text {
			case "rude":
				return errors.New("mind your words")
			case "boom":
				panic("boom")
			}
			return nil
		},
		After: func(_ context.Context, _ events.Ref, ended events.RunEnded) { heard <- string(ended.Status) },
	}}})

	log := r.run(keel.Prompt{Text: "card 4111"})
	assert.Equal(t, "card ****", keeltest.All[events.RunStarted](log)[0].Input)
	assert.Equal(t, "completed", keeltest.Receive(t, "the hook", heard))
	assert.Contains(t, r.ask("default", "rude").Error.Message, "mind your words")
	assert.Equal(t, "error", keeltest.Receive(t, "the hook", heard))
	assert.Contains(t, r.ask("default", "boom").Error.Message, "the hook panicked")
	assert.Len(t, r.model.Requests(), 1)
}

func TestAHookMayRefuseAForkButDoesNotRewriteItAgain(t *testing.T) {
	r := newRig(t, echo)
	r.startWith(oneAgent, host.Options{Hooks: []agents.Hook{{Before: func(_ context.Context, ref events.Ref, p *events.Prompt) error {
		p.Text = "[ann] " + p.Text
		if ref.Session == "barred" {
			return errors.New("not there")
		}
		return nil
	}}}})
	run := r.run(keel.Prompt{Text: "hi"})[0].Run
	assert.Equal(t, "[ann] hi", r.fork(run, keel.Fork{At: 1}).Ended().Output)
	assert.Contains(t, r.fork(run, keel.Fork{At: 1, Session: "barred"}).Ended().Error.Message, "not there")
}
