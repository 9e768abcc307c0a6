//go:build linux

package chaos

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"syscall"
	"time"

	"github.com/keel-agents/keel/bus"
)

const (
	// faultLasts outlasts the ack wait, so that others take over from a worker.
	faultLasts = bus.AckWait + 1500*time.Millisecond
	// outageLasts outlasts the 4 to 9 s after which NATS elects other leaders.
	outageLasts = 10 * time.Second
)

// fault is one thing going wrong. Its strike returns once that is mended.
type fault struct {
	kind, target string
	strike       func()
	// after is how long it comes after the fault before it in its round.
	after time.Duration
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

func freeze(p *process, lasts time.Duration) func() {
	return func() {
		p.signal(syscall.SIGSTOP)
		time.Sleep(lasts)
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
func (n node) cut(lasts time.Duration) func() {
	return func() {
		for _, link := range n.links {
			link.Stop()
		}
		time.Sleep(lasts)
		for _, link := range n.links {
			if err := link.Start(); err != nil {
				n.trial.find(brokenRig, "mend a link of %s: %v", n.name, err)
			}
		}
	}
}

// poison puts one of toxiproxy's toxics on a node's connections, in the given directions.
func (n node) poison(toxic, attributes string, directions ...string) func() {
	return func() {
		for _, link := range n.links {
			for _, direction := range directions {
				spec := fmt.Sprintf(`{"name":%q,"type":%q,"stream":%q,"attributes":%s}`, n.name+direction, toxic, direction, attributes)
				if _, err := link.Toxics.AddToxicJson(strings.NewReader(spec)); err != nil {
					n.trial.find(brokenRig, "poison a link of %s: %v", n.name, err)
				}
			}
		}
		time.Sleep(faultLasts)
		for _, link := range n.links {
			for _, direction := range directions {
				_ = link.Toxics.RemoveToxic(context.Background(), n.name+direction) // It fails only if adding it did.
			}
		}
	}
}

func (n node) slow() func() {
	return n.poison("latency", `{"latency":150,"jitter":100}`, "upstream", "downstream")
}

func (w *world) providerErrors() fault {
	return fault{kind: "provider errors", target: "the model", strike: func() {
		w.failing.Add(1)
		time.Sleep(faultLasts)
		w.failing.Add(-1)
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

// rounds returns the faults to strike together next. By turns, it stops two workers,
// which shows takeover alone, and takes a server out while three lesser faults strike.
func (c *cluster) rounds(rng *rand.Rand, u *users) func() []fault {
	outages := func(n node) []fault {
		return []fault{
			{kind: "kill -9 a server", target: n.name, strike: kill(n.process, outageLasts-time.Second), onServers: true},
			{kind: "freeze a server", target: n.name, strike: freeze(n.process, outageLasts), onServers: true},
			{kind: "cut a server off", target: n.name, strike: n.cut(outageLasts), onServers: true},
		}
	}
	lesser := func(n, server node) []fault {
		return []fault{
			{kind: "kill -9 a worker", target: n.name, strike: kill(n.process, faultLasts-time.Second), silences: true},
			{kind: "freeze a worker", target: n.name, strike: freeze(n.process, faultLasts), silences: true},
			{kind: "cut a worker off", target: n.name, strike: n.cut(faultLasts)},
			{kind: "slow a worker's link", target: n.name, strike: n.slow()},
			// Its writes are stored, and it never hears so.
			{kind: "deafen a worker", target: n.name, strike: n.poison("timeout", `{"timeout":0}`, "downstream")},
			{kind: "slow a server's routes", target: server.name, strike: server.slow()},
			{kind: "change all leaders", target: "the cluster", strike: u.changeLeaders},
			c.world.providerErrors(),
		}
	}
	outage, trouble := deck(rng, len(outages(c.servers[0]))), deck(rng, len(lesser(c.workers[0], c.servers[0])))
	workersOnly := false
	return func() []fault {
		c.awaitHealth()
		order := rng.Perm(clusterSize)
		at := func(i int) []fault { return lesser(c.workers[order[i]], c.servers[order[i]]) }
		if workersOnly = !workersOnly; workersOnly {
			return []fault{at(0)[0], at(1)[1]}
		}
		round := []fault{outages(pick(rng, c.servers...))[outage()]}
		for i := range clusterSize {
			f := at(i)[trouble()]
			f.after = (outageLasts - faultLasts) / clusterSize
			round = append(round, f)
		}
		return round
	}
}
