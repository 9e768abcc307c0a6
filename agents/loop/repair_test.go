package loop_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/providers"
)

// strictServer is a model with limits that the agent's config does not know of.
type strictServer struct {
	maxBytes, maxMessages int
	// classified says that a request over maxBytes is known for an overflow, and namesLimit that it has the figure.
	classified, namesLimit    bool
	noReasoning, noOldPicture bool
	// broken refuses every request that has tools, as for a bad schema.
	broken bool
	// crashes makes each refusal a plain 500.
	crashes bool
	// flukes is how many of the next requests are refused for no reason.
	flukes *int
}

const forbiddenWord = "FORBIDDEN"

func (srv strictServer) refusal(req providers.Request) error {
	size, refused := 0, srv.broken && len(req.Tools) > 0 || srv.maxMessages > 0 && len(req.Messages) > srv.maxMessages
	if srv.flukes != nil && *srv.flukes > 0 {
		*srv.flukes--
		refused = true
	}
	for _, part := range req.System {
		size, refused = size+len(part), refused || strings.Contains(part, forbiddenWord)
	}
	for _, tool := range req.Tools {
		size += len(tool.Description) + len(tool.Parameters)
	}
	for i, m := range req.Messages {
		size += m.Size() + 30
		isOld := slices.ContainsFunc(req.Messages[i+1:], events.Message.IsPrompt)
		refused = refused || strings.Contains(m.Text, forbiddenWord) || srv.noReasoning && m.Reasoning != "" || srv.noOldPicture && isOld && m.Attachments != nil
	}
	switch tooLarge := srv.maxBytes > 0 && size > srv.maxBytes; {
	case srv.crashes && (tooLarge || refused):
		return &providers.Error{Fault: providers.Unavailable, Status: 500, Message: "no"}
	case tooLarge && srv.classified && srv.namesLimit:
		return &providers.Error{Fault: providers.Overflow, Message: "no", MaxBytes: srv.maxBytes}
	case tooLarge && srv.classified:
		return &providers.Error{Fault: providers.Overflow, Message: "no"}
	case tooLarge, refused:
		return &providers.Error{Fault: providers.Rejected, Message: "no", Repairable: true}
	default:
		return nil
	}
}

// serve runs a prompt to its end. The model first calls a tool that returns result, unless that
// is empty. It returns how many requests were refused and how many accepted.
func (srv strictServer) serve(sim *simulator, started events.RunStarted, result string) (refused, accepted int) {
	sim.prompt(started)
	for sim.runUntilBlocked(); sim.state.Ended == nil; sim.runUntilBlocked() {
		require.Less(sim.t, refused+accepted, 100, "the run goes on for ever:\n%s", &sim.out)
		if sim.state.Last.Type() == events.TypeTimerSet {
			sim.pass(time.Second)
			continue
		}
		if sim.find("", 0) == nil {
			sim.endCall(0, events.ToolResult{CallID: sim.state.RunningCalls()[0].CallID, Status: events.ToolOK, Output: result})
			result = ""
			continue
		}
		call := sim.modelCall(0).pending.(loop.CallModel)
		if err := srv.refusal(call.Request); err != nil {
			refused++
			sim.endModelCall(0, events.LLMResponse{}, err)
			continue
		}
		accepted++
		response := events.LLMResponse{Text: strings.Repeat("word ", 40), Reasoning: "Hm."}
		if result != "" && !call.IsInternal() {
			response.ToolCalls = []events.ToolCall{events.NewToolCall("", "look", "{}")}
		}
		sim.endModelCall(0, response, nil)
	}
	return refused, accepted
}

func newStrictSimulator(t *testing.T, strategy events.Strategy) *simulator {
	sim := newSimulator(t, fmt.Sprintf("{tools: [{name: look, idempotent: true}], max_tool_output: 100000, memory: {strategy: %s}}", strategy))
	sim.t = t
	return sim
}

var strategies = []events.Strategy{events.Summarize, events.Trim, events.Handoff}

func TestWhateverTheHistoryTheNextPromptIsAnswered(t *testing.T) {
	for seed := range uint64(150) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			oneIn := func(n int) bool { return random.IntN(n) == 0 }
			anyText := func() string {
				words := strings.Repeat("text ", 1+random.IntN([]int{10, 300, 300, 8000}[random.IntN(4)]))
				if oneIn(12) {
					words += forbiddenWord
				}
				return words
			}
			sim := newStrictSimulator(t, strategies[random.IntN(3)])
			for range 4 {
				srv := strictServer{
					maxBytes: []int{0, 3000, 12_000, 40_000}[random.IntN(4)], maxMessages: []int{0, 0, 3, 8}[random.IntN(4)],
					classified: oneIn(2), namesLimit: oneIn(2), noReasoning: oneIn(4), noOldPicture: oneIn(4),
				}
				for range random.IntN(5) {
					prompt, result := events.RunStarted{Input: anyText()}, ""
					if oneIn(4) {
						prompt.Attachments = []events.Attachment{{MediaType: "image/png", Data: []byte("png")}}
					}
					if oneIn(2) {
						result = anyText()
					}
					srv.serve(sim, prompt, result)
					if failed := sim.state.Ended.Error; failed != nil {
						require.Regexp(t, `^p/main: no; .*(send less|lower max_|fewer tools)`, failed.Message, "an error has the server's words and a fix")
					}
				}
				srv.serve(sim, events.RunStarted{Input: "And now?"}, "")
				require.Equal(t, events.StatusCompleted, sim.state.Ended.Status, "%+v\n%s", srv, &sim.out)
				sim.out.Reset()
			}
		})
	}
}

// talk sends prompts of 1 kB, and returns how many requests were refused.
func (srv strictServer) talk(sim *simulator, prompts int) (refused int) {
	for range prompts {
		n, _ := srv.serve(sim, events.RunStarted{Input: strings.Repeat("text ", 200)}, "")
		require.Equal(sim.t, events.StatusCompleted, sim.state.Ended.Status)
		refused += n
	}
	return refused
}

func TestALimitIsRememberedOnceItIsFound(t *testing.T) {
	for _, strategy := range strategies {
		for _, srv := range []strictServer{{}, {classified: true}, {classified: true, namesLimit: true}} {
			for _, srv.maxBytes = range []int{5000, 9000, 12_000, 20_000, 36_000} {
				t.Run(fmt.Sprint(strategy, srv), func(t *testing.T) {
					sim := newStrictSimulator(t, strategy)
					strictServer{}.talk(sim, 30)
					require.Positive(t, srv.talk(sim, 1))
					require.Zero(t, srv.talk(sim, 30), "%s", &sim.out)
				})
			}
		}
	}
}

func TestARefusalForAnotherCauseCostsNothing(t *testing.T) {
	sim := newStrictSimulator(t, events.Summarize)
	strictServer{}.talk(sim, 10)
	refused, accepted := strictServer{broken: true}.serve(sim, events.RunStarted{Input: "Hi"}, "")
	require.Equal(t, [2]int{2, 0}, [2]int{refused, accepted}, "whole, and as a probe")

	sim.prompt(events.RunStarted{Input: "Hi"})
	sim.runUntilBlocked()
	sent := sim.modelCall(0).pending.(loop.CallModel).Request.Messages
	require.Len(t, sent, 21)
	require.Equal(t, "Hm.", sent[1].Reasoning)
}

func TestAnErrorThatDoesNotRepeatCostsNoHistory(t *testing.T) {
	for _, srv := range []strictServer{{flukes: new(1)}, {flukes: new(1), crashes: true}, {flukes: new(5), crashes: true}, {flukes: new(9), crashes: true}} {
		sim := newStrictSimulator(t, events.Summarize)
		strictServer{}.talk(sim, 10)
		srv.talk(sim, 1)
		turn := loop.NewTurn(&sim.state, sim.history)
		require.Equal(t, 22, turn.InView, "%s", &sim.out)
		require.Empty(t, turn.Standing.Learned)
	}
}

func TestASummaryThatIsRefusedOnceIsStillWritten(t *testing.T) {
	sim := newSimulator(t, "{memory: {max_messages: 10}}")
	sim.t = t
	strictServer{}.talk(sim, 5)
	strictServer{flukes: new(1)}.talk(sim, 1)
	require.NotEmpty(t, keeltest.All[events.ContextCompacted](sim.log)[0].Summary, "%s", &sim.out)
}

func TestAHistoryThatCrashesItsServerIsRepaired(t *testing.T) {
	for _, strategy := range strategies {
		for _, srv := range []strictServer{{maxBytes: 8000}, {maxMessages: 8}, {noReasoning: true}, {}} {
			sim := newStrictSimulator(t, strategy)
			strictServer{}.talk(sim, 10)
			if srv == (strictServer{}) {
				sim.history.Messages[len(sim.history.Messages)-1].Text = forbiddenWord
			}
			srv.crashes = true
			began := sim.now
			require.Positive(t, srv.talk(sim, 1))
			require.Less(t, sim.now.Sub(began), 15*time.Second, "%s", &sim.out)
		}
	}
}

func TestAnOutageIsWaitedOutAndCostsNoHistory(t *testing.T) {
	sim := newStrictSimulator(t, events.Summarize)
	strictServer{}.talk(sim, 10)
	began := sim.now
	strictServer{broken: true, crashes: true}.serve(sim, events.RunStarted{Input: "Hi"}, "")
	require.Equal(t, events.StatusError, sim.state.Ended.Status)
	require.GreaterOrEqual(t, sim.now.Sub(began), sim.agent.Models[0].RetryFor)
	require.Equal(t, 20, loop.NewTurn(&sim.state, sim.history).InView)
}

func TestALimitThatIsFoundIsNearTheRealOne(t *testing.T) {
	for _, before := range []int{0, 10, 30} {
		for _, srv := range []strictServer{{maxBytes: 12_000}, {maxBytes: 12_000, classified: true}} {
			sim := newStrictSimulator(t, events.Summarize)
			strictServer{}.talk(sim, before)
			require.Positive(t, srv.talk(sim, 15))
			require.Greater(t, float64(sim.history.Learned[0].Tokens)*3.5, 0.75*12_000, "after %d prompts", before)
		}
	}
}

func TestACancelledRunVerifiesWithoutTheTextThatCouldNotBeStored(t *testing.T) {
	for _, refused := range []events.Type{events.TypeStepEnd, events.TypeRunEnded} {
		sim := newStrictSimulator(t, events.Summarize)
		sim.prompt(events.RunStarted{Input: "Hi"})
		sim.runUntilBlocked()
		sim.append(events.CancelRequested{})
		partial := &loop.Partial{For: loop.LoadPartial{Follows: 2}, Text: "Once upon"}
		for sim.state.Ended == nil {
			next := loop.Decide(&sim.state, loop.Input{Handoff: sim.state.Handoff, Partial: partial})
			if next.(loop.Append).Data.Type() == refused {
				next = loop.WithoutOutput(next)
			}
			sim.append(next.(loop.Append).Data)
		}
		require.Empty(t, sim.state.Ended.Output)
		sim.checkLog()
	}
}

func TestARefusalForContentSetsNoLimitOnSize(t *testing.T) {
	sim := newStrictSimulator(t, events.Summarize)
	srv := strictServer{}
	srv.talk(sim, 10)
	srv.serve(sim, events.RunStarted{Input: "Look"}, forbiddenWord)
	require.Equal(t, events.StatusError, sim.state.Ended.Status)
	require.Positive(t, srv.talk(sim, 1))
	require.NotEmpty(t, loop.NewTurn(&sim.state, sim.history).Standing.Recap.Summary, "what came before it is summed up")
	for range 30 {
		srv.talk(sim, 1)
		require.Empty(t, keeltest.All[events.ContextCompacted](sim.log))
	}
}
