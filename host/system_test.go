package host_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/tools"
)

func TestTheSystemPromptHasTheStateThatItsRunBeganWith(t *testing.T) {
	r := newRig(t, callsFromPrompt)
	upgrade := tools.Func("upgrade", "Upgrades.", func(context.Context, tools.Call, struct{}) (tools.Result, error) {
		return tools.Result{Output: "ok", State: []byte(`{"plan":"gold"}`)}, nil
	})
	r.start(1, oneAgent+"    system: '{{ state.name }} on [{{ state.plan }}], {{name}}'\n    persona: '{{ session }} {{ run.started }}'\n", upgrade)

	log := r.run(keel.Prompt{Text: "upgrade {}", Session: "s", PromptOptions: events.PromptOptions{State: []byte(`{"name":"Ada"}`)}})
	assert.Regexp(t, `^Ada on \[\], {{name}}\s+s `+log[0].Time.UTC().Format(time.DateOnly)+"$", r.lastSystem())
	r.run(keel.Prompt{Text: "cwd {}", Session: "s"})
	assert.Contains(t, r.lastSystem(), "Ada on [gold]")
}
