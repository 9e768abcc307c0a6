//go:build linux

package chaos

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
)

// The key tells the ledger which worker is calling.
const config = `
seal_after: $SEAL_AFTER
providers:
  main: {type: openai-chat, base_url: "$MODEL", api_key: "${WORKER}", retry_for: 1h}
notify: {ops: {url: "$SHOP/notify", secret: ` + endpointSecret + `, on: [run.ended, approval.requested]}}
quotas: [{per: user, period: month, runs: 1000000}]
agents:
  default:
    model: main/m
    permissions:
      tools: {allow: [look, pay, refund, sleep, wait_for_event, ask_user, locate, build]}
      skills: {allow: ["*"]}
      subagents: {allow: [helper]}
    approve: [refund]
    wait_on: [shop.shipped.>]
    memory: {max_messages: 6, keep_messages: 2}
  limited:
    model: main/m
    max_running: 8
    permissions:
      tools: {allow: [look, pay, refund, sleep, wait_for_event, ask_user, locate, build]}
      subagents: {allow: [helper]}
    approve: [refund]
    wait_on: [shop.shipped.>]
  helper:
    model: main/m
    permissions: {tools: {allow: [look, pay]}}
tools:
  look: {http: {method: POST, url: "$SHOP/look", headers: {Authorization: "Bearer ${WORKER}"}}, timeout: 1h, idempotent: true}
  pay: {http: {method: POST, url: "$SHOP/pay", headers: {Authorization: "Bearer ${WORKER}"}}, timeout: 1h}
  locate: {client: true}
  build: {async: true, http: {method: POST, url: "$SHOP/build", headers: {Authorization: "Bearer ${WORKER}"}}}
  refund: {http: {method: POST, url: "$SHOP/refund", headers: {Authorization: "Bearer ${WORKER}"}}, timeout: 1h}
`

const skill = `---
name: orders
description: Handles an order.
trigger: {type: event, event: shop.ordered, session: "{{ data.session }}", per_cause: 8}
---
Do what the order says.
`

// action is something that the model asks for.
type action string

const (
	look     action = "look"
	pay      action = "pay"
	refund   action = "refund" // It needs approval.
	nap      action = "nap"
	doze     action = "doze" // A sleep that is long enough for its run to be trimmed.
	hang     action = "hang" // A sleep that only a cancel ends.
	delegate action = "delegate"
	await    action = "await"
)

// job is one prompt, and all that is to happen in its run.
type job struct {
	name string
	// steps are the calls of each step. A last step, with none, gives the answer.
	steps [][]action
	deny  bool
	// refused makes the model refuse the first step for as long as that has any history.
	refused bool
	// resends names the earlier jobs that its prompt repeats as a history, as a chat client would.
	resends []string
	// late says that people wait for the trimming of its log before they approve. If it is its
	// session's second job, they also wait for the trimming of the session before they send it.
	late bool
	// cancelAt and shipAt are the events at which a person cancels the run, and at
	// which its parcel is shipped. A cancel at promptStored need not wait for the run.
	cancelAt, shipAt events.Type
}

const promptStored events.Type = "prompt.stored"

// jobName finds a job in a prompt or an answer.
var jobName = regexp.MustCompile(`job-\d+(-sub)?`)

func (j *job) sub() *job { return &job{name: j.name + "-sub", steps: [][]action{{pay}}} }

// call returns the tool and the arguments of an action.
func (j *job) call(a action) (tool, arguments string) {
	switch a {
	case inquire:
		return "ask_user", `{"question":"Which job is this?"}`
	case nap:
		return "sleep", `{"ms":200}`
	case doze:
		return "sleep", fmt.Sprintf(`{"ms":%d}`, (trimmedWithin + time.Second).Milliseconds())
	case hang:
		return "sleep", `{"ms":86400000}`
	case delegate:
		return "agent__helper", fmt.Sprintf(`{"task":%q}`, j.sub().name)
	case await:
		return "wait_for_event", fmt.Sprintf(`{"subject":"shop.shipped.%s"}`, j.name)
	default:
		return string(a), "{}"
	}
}

// entrance is a way for a prompt to come in.
type entrance int

const (
	byClient  entrance = iota
	byPublish          // With the session in the body, so that a worker must move it.
	byTrigger
)

// session is jobs that are sent one after another, with no wait for their runs, unless they are late.
type session struct {
	// name may be empty if there is one job.
	name, agent string
	entrance    entrance
	// burst is for one that comes by a trigger.
	burst burst
	// caller is whose it is. One that comes by a trigger has none.
	caller events.Caller
	// repeats says that the first prompt is sent again and again, from the last run's end until it has been trimmed.
	repeats bool
	jobs    []*job
}

func (s session) ref(j *job) events.Ref { return s.caller.Owner().RefOf(s.agent, s.name, j.name) }

type plan []session

// jobs returns each job that is sent, by name.
func (p plan) jobs() map[string]*job {
	jobs := map[string]*job{}
	for _, s := range p {
		for _, j := range s.jobs {
			jobs[j.name] = j
		}
	}
	return jobs
}

func pick[T any](rng *rand.Rand, from ...T) T { return from[rng.IntN(len(from))] }

// randomPlan has so many prompts, about half of them in busy sessions.
func randomPlan(rng *rand.Rand, prompts int) plan {
	var p plan
	for n := 0; n < prompts; {
		s := session{name: fmt.Sprint("session-", len(p)), agent: events.DefaultAgent, entrance: pick(rng, byClient, byClient, byPublish, byTrigger)}
		if s.entrance != byTrigger && rng.IntN(8) == 0 {
			s.agent = "limited"
		}
		for range min(pick(rng, 1, 1, 1, 1, 1, 1, 2, 6), prompts-n) {
			n++
			s.jobs = append(s.jobs, randomJob(rng, fmt.Sprint("job-", n), s.entrance))
		}
		s.repeats = s.entrance != byTrigger && rng.IntN(8) == 0
		if s.entrance != byTrigger && len(s.jobs) == 1 && rng.IntN(3) == 0 {
			s.name = ""
		}
		if s.entrance != byTrigger && len(p)%3 == 0 {
			s.caller = events.Caller{Tenant: "acme", User: fmt.Sprint("user-", len(p)%2)}
		}
		if s.entrance == byTrigger {
			s.burst = []burst{0, full, lone, full}[len(p)%4]
		}
		p = append(p, s)
	}
	return p
}

func randomJob(rng *rand.Rand, name string, by entrance) *job {
	j := &job{name: name, deny: rng.IntN(4) == 0, shipAt: pick(rng, events.TypeStepStart, events.TypeLLMResponse, events.TypeToolCall)}
	j.refused = strings.HasSuffix(name, "7")
	j.late = rng.IntN(4) == 0
	j.steps = pick(rng, [][][]action{
		{}, {{look}}, {{pay}}, {{look, pay, pay}}, {{look}, {pay}}, {{refund}}, {{refund, pay}},
		{{nap}}, {{nap, pay}}, {{doze}}, {{delegate}}, {{await}}, {{await, look}}, {{inquire, locate}}, {{build, look}},
	}...)
	if by == byTrigger && slices.Contains(slices.Concat(j.steps...), locate) {
		j.steps = [][]action{{inquire}} // Such a run has no sender to run a client tool.
	}
	if rng.IntN(12) == 0 {
		j.steps = [][]action{{pick(rng, pay, delegate), hang}}
		j.cancelAt = pick(rng, promptStored, events.TypeStepStart, events.TypeToolCall)
		if j.cancelAt == promptStored && by != byClient {
			j.cancelAt = events.TypeRunStarted // Only the client is told the run's id.
		}
	}
	return j
}
