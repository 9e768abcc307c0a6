//go:build unix

package proctree

import (
	"sync/atomic"
	"time"

	"github.com/keel-agents/keel/internal/walls"
)

// ruleEvery is how soon a running command is held to a new skills folder, or to where a link leads now.
const ruleEvery = time.Second

// located is a rule, and its places.
type located struct {
	rule  walls.Rule
	walls *walls.Walls
}

// currentRule is the last that the supervisor was sent.
type currentRule struct{ atomic.Pointer[located] }

// sendRules follows an order that has walls, until the supervisor's pipe is closed.
func (h *helper) sendRules(rule func() walls.Rule, stopped <-chan struct{}) {
	for h.encoder.Encode(rule()) == nil {
		select {
		case <-stopped:
			return
		case <-time.After(ruleEvery):
		}
	}
}

// receive waits for the next rule. It fails once the parent has closed its pipe, or died.
func (c *currentRule) receive(o order, p parent) error {
	var rule walls.Rule
	if err := p.decoder.Decode(&rule); err != nil {
		return err
	}
	c.Store(&located{rule: rule, walls: rule.In(o.Dir, o.Sandbox.Walls.Scratch)})
	return nil
}
