package console_test

import (
	"context"
	"testing"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
)

func TestARunShowsWhatHooksMadeOfItsAnswer(t *testing.T) {
	r := newRig(t, func(opts *host.Options) {
		opts.Hooks = []agents.Hook{{
			Answer: func(_ context.Context, _ events.Ref, p events.Prompt) (string, error) {
				return map[string]string{askUnmetered: "It is free."}[p.Text], nil
			},
			Check: func(_ context.Context, _ events.Ref, d *agents.Draft) error {
				if !d.FromHook {
					d.Text = "Try them on."
				}
				return nil
			},
		}}
	})
	b := r.newTab()
	b.open("runs/" + r.run("", askUnmetered, events.TypeRunEnded))
	b.see(".notice", "A hook answered, with no model")
	b.see(".prose", "It is free.")
	b.open("runs/" + r.run("", askSizes, events.TypeRunEnded))
	b.see(".notice", "A hook replaced the model's answer")
	b.see(".step .reply > .prose", "Try them on.")
}
