package agents

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
)

func TestOnlyAnotherTenantOvertakesABurst(t *testing.T) {
	o := newOvertaking()
	reach := func(seq uint64) {
		assert.NoError(t, o.following("a", func(bus.Delivery) error { return nil })(bus.Delivery{Msg: bus.Msg{Seq: seq}}))
	}
	seq := uint64(0)
	send := func(tenant string, prompts int) (overtook int) {
		for range prompts {
			seq++
			if o.allows(bus.Queued{Seq: seq, Ref: events.Ref{Agent: "a", Owner: events.Owner{Tenant: tenant}}}) {
				overtook++
			}
		}
		return overtook
	}
	reach(1)
	assert.Zero(t, send("acme", 10_000), "its own order holds")
	assert.Equal(t, 1, send("globex", 1))
	assert.Equal(t, mostOvertaking, send("initech", 1000))
	reach(seq)
	assert.Zero(t, send("globex", 1), "the queue has caught up")
}
