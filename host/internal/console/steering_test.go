package console_test

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
)

func TestARunShowsItsSteeringAndWhatBecameOfItsApprovals(t *testing.T) {
	r := newRig(t, func(opts *host.Options) {
		config := strings.Replace(shopConfig, "timeout: 24h}]", "void_on: {event: shop.changed, filter: data.id == args.id}}]\n    when_busy: steer", 1)
		require.NoError(t, os.WriteFile(opts.Config, []byte(config), 0o600))
	})
	client, b := r.host.Client(), r.newTab()
	run := r.run("s", askTwoRefunds, events.TypeApprovalRequested)
	b.open("runs/" + run)
	b.see(".approval", "A matching event on shop.changed withdraws it")
	require.NoError(t, r.host.Conn().Publish("shop.changed", []byte(`{"id":"1"}`)))
	b.see(".approval", "9000")
	joined, err := client.Prompt(r.ctx(), "support", keel.Prompt{Session: "s", Text: askSizes})
	require.NoError(t, err)
	require.NoError(t, client.Approve(r.ctx(), run, keel.Verdict{Arguments: json.RawMessage(`{"id":"2","amount":90}`)}))
	b.see(".notice", "Steered: "+askSizes)

	b.open("runs/" + run + "?call=" + r.await(run, events.TypeToolResult).Data.(events.ToolResult).CallID)
	b.see(".notice", "Its approval was withdrawn")
	b.open("runs/" + run + "?call=" + r.await(run, events.TypeApprovalResolved).Data.(events.ApprovalResolved).CallID)
	b.see("h4", "Arguments, as a person corrected them")
	b.open("runs/" + joined.Run)
	b.see(".notice", "This prompt joined a run under way")
	b.see(".prose", "By about half a size")
}
