package regress

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"

	"github.com/keel-agents/keel/agents/loop"
	"github.com/keel-agents/keel/backtest"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// Estimate is what asking should cost, if the new runs take as many steps and tokens as the old.
type Estimate struct {
	// Runs counts those that need a model, and Calls the model calls.
	Runs, Calls int
	Usage       events.Usage
	// Unpriced names a model whose calls Usage has no dollars for, if there is one.
	Unpriced string
}

// Estimate calls no model. It leaves out the answers that are stored. It fails if a model that is needed
// cannot be called, might run a tool by itself, or has no price while there is a MaxDollars.
func (b *Backtest) Estimate(ctx context.Context, runs iter.Seq2[Recorded, error]) (sum Estimate, _ error) {
	for e, err := range inOrder(ctx, b.Parallel, runs, b.estimate) {
		if err != nil {
			return sum, err
		}
		sum.Runs, sum.Calls, sum.Usage = sum.Runs+min(e.Calls, 1), sum.Calls+e.Calls, sum.Usage.Plus(e.Usage)
		sum.Unpriced = max(sum.Unpriced, e.Unpriced)
	}
	return sum, nil
}

// What a call is taken to have, in tokens, where the recording does not say.
const (
	usualOutput = 300
	judgeInput  = 500
)

func (b *Backtest) estimate(ctx context.Context, run Recorded) (e Estimate, _ error) {
	t := b.open(ctx, run)
	if t.result.Outcome == backtest.Failed {
		return e, nil
	}
	t.dry = true
	rerun, err := t.recording.Rerun(t.now, t.changes, t.outside(ctx, candidateSample, t.now))
	if err := t.addRest(&e, t.now, rerun, err); err != nil {
		return e, err
	}
	if b.Judge != "" && len(t.changes) > 0 {
		if err := b.checkModel(t.judgeModel()); err != nil {
			return e, err
		}
		call := events.Usage{Input: judgeInput + 2*t.result.Before.Usage.Output, Output: usualOutput}
		e.add(t.judgeModel(), call, call)
	}
	own := t.recording.Setup()
	for i := range b.Repeat {
		rerun, err := t.recording.Repeat(t.changes, t.outside(ctx, repeatSample(i), own))
		if err := t.addRest(&e, own, rerun, err); err != nil {
			return e, fmt.Errorf("--repeat asks the models that the runs had: %w", err)
		}
	}
	return e, nil
}

// addRest adds the recorded steps from the one at which a dry rerun stopped with an error.
func (t *trial) addRest(e *Estimate, setup loop.Setup, rerun loop.Rerun, stopped error) error {
	first, needsModel := errors.AsType[wouldAsk](stopped)
	if !needsModel {
		return stopped
	}
	for _, model := range setup.Agent.TextModels() {
		if err := t.checkModel(model); err != nil {
			return err
		}
	}
	var calls []events.Usage
	for _, event := range t.recording.Log {
		if response, ok := event.Data.(events.LLMResponse); ok && event.Step >= rerun.Log[len(rerun.Log)-1].Step {
			calls = append(calls, events.Usage{Input: max(response.Usage.Input, first.inputTokens), Output: response.Usage.Output})
		}
	}
	if calls == nil {
		calls = []events.Usage{{Input: first.inputTokens, Output: usualOutput}}
	}
	e.add(setup.Agent.Models[0], calls...)
	return nil
}

func (e *Estimate) add(model events.ModelSpec, calls ...events.Usage) {
	for _, usage := range calls {
		if model.Price == nil {
			e.Unpriced = model.Name()
		} else {
			usage.Dollars = model.Price.Of(usage)
		}
		e.Calls, e.Usage = e.Calls+1, e.Usage.Plus(usage)
	}
}

// checkModel says why a backtest may not call a model, or returns nil.
func (b *Backtest) checkModel(model events.ModelSpec) error {
	if err := b.Models.Check(model); err != nil {
		return fmt.Errorf("%s cannot be asked: %w", model.Name(), err)
	}
	if b.MaxDollars > 0 && model.Price == nil {
		return fmt.Errorf("--max-dollars needs the price of %s; give it one under models", model.Name())
	}
	var options struct{ Extra map[string]json.RawMessage }
	_ = json.Unmarshal(model.Options, &options) // The registry has checked them, and there may be none.
	for _, field := range slices.Sorted(maps.Keys(options.Extra)) {
		if !slices.Contains(inertFields(), field) && string(options.Extra[field]) != "null" {
			return fmt.Errorf("the options of %s have extra.%s, by which its provider might run a tool of its own; backtest a copy of the config without it",
				model.Name(), text.Line(field, 80))
		}
	}
	return nil
}

// inertFields is the fields of a request's body that only shape, route or label an answer. Any other might
// have the service act, as tools, mcp_servers and a stored prompt do, and services keep adding such fields.
func inertFields() []string {
	return []string{
		"cache_control", "cache_prompt", "chat_template_kwargs", "enable_thinking", "frequency_penalty", "generationConfig", "grammar", "include",
		"labels", "logit_bias", "logprobs", "max_completion_tokens", "max_output_tokens", "max_tokens", "metadata", "min_p", "output_config",
		"parallel_tool_calls", "presence_penalty", "prompt_cache_key", "prompt_cache_retention", "provider", "reasoning", "reasoning_effort",
		"repeat_penalty", "repetition_penalty", "response_format", "safetySettings", "safety_identifier", "seed", "service_tier", "stop",
		"stop_sequences", "store", "stream_options", "temperature", "text", "thinking", "thinking_budget", "tool_choice", "toolConfig", "top_k",
		"top_logprobs", "top_p", "truncation", "user", "verbosity",
	}
}
