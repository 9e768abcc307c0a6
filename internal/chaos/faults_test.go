//go:build linux

package chaos

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"syscall"
	"time"

	"github.com/keel-agents/keel/internal/bus"
)

// faultLasts outlasts the ack wait, so that others take over from whatever is struck.
const faultLasts = bus.AckWait + 1500*time.Millisecond

// fault is one thing going wrong. Its strike returns once that is mended.
type fault struct {
	kind, target string
	strike       func()
	// silences says that it stops a worker dead, and onServers that it disturbs NATS.
	silences, onServers bool
}

func kill(p *process, down time.Duration) func() {
	return func() {
		p.stop(syscall.SIGKILL)
		time.Sleep(down)
		p.start()
	}
}

func freeze(p *process) func() {
	return func() {
		p.signal(syscall.SIGSTOP)
		time.Sleep(faultLasts)
		p.signal(syscall.SIGCONT)
	}
}

func restart(p *process) fault {
	return fault{kind: "SIGTERM", target: p.name, strike: func() {
		if p.stop(syscall.SIGTERM); !p.cmd.ProcessState.Success() {
			p.trial.find(died, "%s ended with %s on SIGTERM", p.name, p.cmd.ProcessState)
		}
		p.start()
	}}
}

// cut closes a node's connections, and refuses new ones.
func (n node) cut() {
	for _, link := range n.links {
		link.Stop()
	}
	time.Sleep(faultLasts)
	for _, link := range n.links {
		if err := link.Start(); err != nil {
			n.trial.find(brokenRig, "mend a link of %s: %v", n.name, err)
		}
	}
}

// poison puts one of toxiproxy's toxics on a node's connections, in the given directions.
func (n node) poison(toxic, attributes string, directions ...string) func() {
	return func() {
		for _, link := range n.links {
			for _, direction := range directions {
				spec := fmt.Sprintf(`{"type":%q,"stream":%q,"attributes":%s}`, toxic, direction, attributes)
				if _, err := link.Toxics.AddToxicJson(strings.NewReader(spec)); err != nil {
					n.trial.find(brokenRig, "poison a link of %s: %v", n.name, err)
				}
			}
		}
		time.Sleep(faultLasts)
		for _, link := range n.links {
			link.Toxics.ResetToxics(context.Background())
		}
	}
}

func (n node) slow() func() {
	return n.poison("latency", `{"latency":150,"jitter":100}`, "upstream", "downstream")
}

func (w *world) providerErrors() fault {
	return fault{kind: "provider errors", target: "the model", strike: func() {
		w.failing.Store(true)
		time.Sleep(faultLasts)
		w.failing.Store(false)
	}}
}

// changeLeaders has the leader of every stream and every consumer step down.
func (u *users) changeLeaders() {
	ctx, cancel := context.WithTimeout(u.ctx, faultLasts)
	defer cancel()
	// A step-down that fails, because a leader has yet to be chosen, is one fewer.
	for name := range u.js.StreamNames(ctx).Name() {
		if stream, err := u.js.Stream(ctx, name); err == nil {
			for consumer := range stream.ConsumerNames(ctx).Name() {
				_ = u.js.Conn().PublishRequest("$JS.API.CONSUMER.LEADER.STEPDOWN."+name+"."+consumer, "_INBOX.unheard", nil)
			}
		}
		_ = u.js.Conn().PublishRequest("$JS.API.STREAM.LEADER.STEPDOWN."+name, "_INBOX.unheard", nil)
	}
	<-ctx.Done()
}

// deck deals each of its cards once, in a random order, before it deals any again.
func deck(rng *rand.Rand, cards int) func() int {
	var left []int
	return func() int {
		if len(left) == 0 {
			left = rng.Perm(cards)
		}
		card := left[0]
		left = left[1:]
		return card
	}
}

// rounds returns the faults to strike together next. Two rounds in three disturb
// a server and a worker; the third stops two workers, and shows takeover alone.
func (c *cluster) rounds(rng *rand.Rand, u *users) func() []fault {
	onServer := func(n node) []fault {
		return []fault{
			{kind: "kill -9 a server", strike: kill(n.process, faultLasts/2)},
			{kind: "freeze a server", strike: freeze(n.process)},
			{kind: "cut a server off", strike: n.cut},
			{kind: "slow a server's routes", strike: n.slow()},
			{kind: "change all leaders", strike: u.changeLeaders},
		}
	}
	onWorker := func(n node) []fault {
		return []fault{
			{kind: "kill -9 a worker", target: n.name, strike: kill(n.process, faultLasts-time.Second), silences: true},
			{kind: "freeze a worker", target: n.name, strike: freeze(n.process), silences: true},
			{kind: "cut a worker off", target: n.name, strike: n.cut},
			{kind: "slow a worker's link", target: n.name, strike: n.slow()},
			// Its writes are stored, and it never hears so.
			{kind: "deafen a worker", target: n.name, strike: n.poison("timeout", `{"timeout":0}`, "downstream")},
			c.world.providerErrors(),
		}
	}
	serverCard, workerCard, round := deck(rng, len(onServer(c.servers[0]))), deck(rng, len(onWorker(c.workers[0]))), 0
	return func() []fault {
		c.awaitHealth()
		order, server := rng.Perm(clusterSize), pick(rng, c.servers...)
		first, second := onWorker(c.workers[order[0]]), onWorker(c.workers[order[1]])
		if round++; round%3 == 1 {
			return []fault{first[0], second[1]}
		}
		f := onServer(server)[serverCard()]
		f.target, f.onServers = server.name, true
		return []fault{f, first[workerCard()]}
	}
}
