package host

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/skills"
)

// drainTimeout is how long Close waits for the requests that it has already received.
const drainTimeout = 10 * time.Second

// serveNATS answers requests on NATS. It comes after all the work has started,
// because answering $SRV.PING.keel says that the host is ready.
func (h *Host) serveNATS(ctx context.Context) (err error) {
	if h.opts.has(RoleAgents) {
		h.subs, err = serveSkills(h.bus, h.skills)
		if err != nil {
			return err
		}
	}
	if h.mcp != nil {
		subs, err := h.mcp.serve(ctx, h.bus, h.worker)
		h.subs = append(h.subs, subs...)
		if err != nil {
			return err
		}
	}
	h.micro, err = startMicro(h.bus, h.worker, h.opts, h.metadata())
	if err != nil {
		return err
	}
	return h.bus.Flush(ctx)
}

func (h *Host) drainRequests() {
	if len(h.subs) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
	defer cancel()
	h.bus.Requests.Drain(ctx, h.subs...)
}

// microService is the host as NATS discovers it, and its direct model calls. It speaks
// micro's protocol through the bus, since micro.AddService answers on any reply subject.
type microService struct {
	identity  micro.ServiceIdentity
	started   time.Time
	endpoints []micro.EndpointInfo

	bus    *bus.Bus
	worker *agents.Worker
	subs   []*nats.Subscription
	ctx    context.Context
	cancel context.CancelFunc

	mu    sync.Mutex
	calls micro.EndpointStats
}

func startMicro(b *bus.Bus, worker *agents.Worker, opts Options, about map[string]string) (*microService, error) {
	s := &microService{
		identity: micro.ServiceIdentity{Name: "keel", ID: rand.Text(), Version: keel.Version, Metadata: about},
		started:  time.Now().UTC(), endpoints: []micro.EndpointInfo{}, bus: b, worker: worker,
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	if err := s.subscribe(opts.has(RoleAgents)); err != nil {
		s.stop()
		return nil, fmt.Errorf("start the keel service: %w", err)
	}
	return s, nil
}

func (s *microService) subscribe(callsModels bool) error {
	if callsModels {
		endpoint := micro.EndpointInfo{Name: "default", Subject: bus.ModelCallSubject, QueueGroup: micro.DefaultQueueGroup}
		s.endpoints = append(s.endpoints, endpoint)
		sub, err := s.bus.Requests.Serve(endpoint.Subject, endpoint.QueueGroup, s.onModelCall)
		if err != nil {
			return err
		}
		s.subs = append(s.subs, sub)
	}
	// Ping comes last, because its answer says that the host is ready.
	for _, verb := range []micro.Verb{micro.InfoVerb, micro.StatsVerb, micro.PingVerb} {
		for _, scope := range []string{"", "." + s.identity.Name, "." + s.identity.Name + "." + s.identity.ID} {
			sub, err := s.bus.Requests.Serve(micro.APIPrefix+"."+verb.String()+scope, "", func(string, []byte) ([]byte, error) { return s.describe(verb) })
			if err != nil {
				return err
			}
			s.subs = append(s.subs, sub)
		}
	}
	return nil
}

func (s *microService) describe(verb micro.Verb) ([]byte, error) {
	switch verb {
	case micro.InfoVerb:
		return json.Marshal(micro.Info{
			ServiceIdentity: s.identity, Type: micro.InfoResponseType, Description: "A durable agent runtime", Endpoints: s.endpoints,
		})
	case micro.StatsVerb:
		stats := micro.Stats{ServiceIdentity: s.identity, Type: micro.StatsResponseType, Started: s.started, Endpoints: []*micro.EndpointStats{}}
		s.mu.Lock()
		calls := s.calls
		s.mu.Unlock()
		for _, endpoint := range s.endpoints { // There is at most one.
			calls.Name, calls.Subject, calls.QueueGroup = endpoint.Name, endpoint.Subject, endpoint.QueueGroup
			stats.Endpoints = append(stats.Endpoints, &calls)
		}
		return json.Marshal(stats)
	default:
		return json.Marshal(micro.Ping{ServiceIdentity: s.identity, Type: micro.PingResponseType})
	}
}

func (s *microService) onModelCall(_ string, body []byte) ([]byte, error) {
	began := time.Now()
	answer, err := s.callModel(body)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls.NumRequests++
	s.calls.ProcessingTime += time.Since(began)
	s.calls.AverageProcessingTime = s.calls.ProcessingTime / time.Duration(s.calls.NumRequests)
	if err != nil {
		s.calls.NumErrors++
		s.calls.LastError = err.Error()
	}
	return answer, err
}

func (s *microService) callModel(body []byte) ([]byte, error) {
	const example = `{"text": "…"}, and may add "model" and "system"`
	call, err := bus.ReadFields[keel.ModelCall](body, example)
	if err != nil {
		return nil, err
	}
	if call.Text == "" {
		return nil, fmt.Errorf(`%w: "text" is missing; the body is like %s`, bus.ErrBadControl, example)
	}
	response, err := s.worker.Generate(s.ctx, call.Model, call.System, call.Text)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", bus.ErrModelCall, err)
	}
	return json.Marshal(response)
}

// stop fails the model calls that are under way, and waits for their answers.
func (s *microService) stop() {
	s.cancel()
	s.bus.Requests.Drain(context.Background(), s.subs...)
}

// metadata is what kctl doctor, or any NATS tool, learns of the host.
func (h *Host) metadata() map[string]string {
	var roles []string
	for _, role := range []Role{RoleAgents, RoleTools, RoleTriggers} {
		if h.opts.has(role) {
			roles = append(roles, string(role))
		}
	}
	about := map[string]string{bus.MetadataRoles: strings.Join(roles, ","), bus.MetadataMaxStore: strconv.FormatInt(h.opts.MaxStore, 10)}
	switch {
	case h.server == nil:
	case h.opts.Sync == 0:
		about[bus.MetadataSync] = "always"
	default:
		about[bus.MetadataSync] = h.opts.Sync.String()
	}
	return about
}

// These keep a reply within the 1 MiB that NATS takes by default, even once it is escaped.
const (
	skillsPageBytes    = 512 << 10
	skillBodyBytes     = 128 << 10
	maxSkillProblems   = 100
	skillProblemLength = 1000
)

// serveSkills takes the requests of kctl skills.
func serveSkills(b *bus.Bus, registry *skills.Registry) ([]*nats.Subscription, error) {
	lists, err := b.Requests.Serve(bus.ListSkillsSubject, "", func(_ string, body []byte) ([]byte, error) { return listSkills(registry, body) })
	if err != nil {
		return nil, err
	}
	shows, err := b.Requests.Serve(bus.ShowSkillSubject, "", func(_ string, id []byte) ([]byte, error) { return showSkill(registry, string(id)) })
	if err != nil {
		return nil, errors.Join(err, lists.Unsubscribe())
	}
	return []*nats.Subscription{lists, shows}, nil
}

func listSkills(registry *skills.Registry, body []byte) ([]byte, error) {
	request, err := bus.ReadFields[skills.ListRequest](body, `{"tag": "billing", "offset": 0}`)
	if err != nil {
		return nil, err
	}
	if request.Offset < 0 {
		return nil, fmt.Errorf("%w: the offset counts from 0", bus.ErrBadControl)
	}
	if err := request.Check(); err != nil {
		return nil, fmt.Errorf("%w: %w", bus.ErrBadControl, err)
	}
	if request.Offset == 0 {
		registry.Refresh()
	}
	if request.Problems {
		return listSkillProblems(registry.Snapshot())
	}
	found := registry.Snapshot().Find(request.Query)
	page, size := skills.ListResponse{Skills: []skills.Skill{}}, 0
	for _, skill := range found[min(request.Offset, len(found)):] {
		skill.Body = ""
		encoded, err := json.Marshal(skill)
		if err != nil {
			return nil, err
		}
		size += len(encoded)
		if size > skillsPageBytes && len(page.Skills) > 0 {
			page.More = true
			break
		}
		page.Skills = append(page.Skills, skill)
	}
	return json.Marshal(page)
}

func listSkillProblems(index *skills.Index) ([]byte, error) {
	problems, page := index.Check(), skills.ListResponse{Skills: []skills.Skill{}}
	for _, p := range problems[:min(len(problems), maxSkillProblems)] {
		page.Problems = append(page.Problems, skills.ListedProblem{ID: text.Line(p.ID, 256), Message: text.Line(p.Error(), skillProblemLength)})
	}
	return json.Marshal(page)
}

func showSkill(registry *skills.Registry, id string) ([]byte, error) {
	registry.Refresh()
	index := registry.Snapshot()
	skill, err := index.Read(id)
	if err != nil {
		for _, problem := range index.Problems() {
			if problem.ID == id {
				return nil, fmt.Errorf("the skill %q cannot be used: %w", id, problem)
			}
		}
		return nil, err
	}
	skill.Body = text.Cut(skill.Body, skillBodyBytes)
	return json.Marshal(skill)
}
