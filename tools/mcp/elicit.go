package mcp

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/tools"
)

// Elicitation is a server's question to the user, and comes in two forms. Since 2026-07-28 the server
// answers a call with its questions, and is called again with the answers: see [progress]. Before
// that it sent a request of its own while the call stayed open: see [openCalls].

// form is an elicitation, as it is stored while a person answers it.
type form struct {
	Message string          `json:"message"`
	Schema  json.RawMessage `json:"schema"`
}

func formOf(params *sdk.ElicitParams) (form, error) {
	if params.URL != "" || params.Mode == "url" {
		return form{}, errors.New("it asks the user to open a URL, which Keel does not do")
	}
	schema, err := json.Marshal(params.RequestedSchema)
	return form{Message: params.Message, Schema: schema}, err
}

// field is what matters here of a form's property.
type field struct {
	Type  string
	Enum  []string
	OneOf []struct{ Const string }
}

func (f form) fields() []field {
	var schema struct{ Properties map[string]field }
	_ = json.Unmarshal(f.Schema, &schema) // A property of another shape only has no options.
	return slices.Collect(maps.Values(schema.Properties))
}

// consentSchema stands in for a form with no fields, which any answer would fit, and so even "no" would accept.
const consentSchema = `{"type":"object","properties":{"accept":{"type":"boolean"}},"required":["accept"]}`

// question offers the choices of a form that has just one field.
func (f form) question() events.Question {
	q, fields := events.Question{Text: f.Message, Schema: f.Schema}, f.fields()
	switch {
	case len(fields) == 0:
		q.Schema, q.Options = json.RawMessage(consentSchema), []string{"yes", "no"}
	case len(fields) > 1:
	case fields[0].Type == "boolean":
		q.Options = []string{"yes", "no"}
	default:
		q.Options = fields[0].Enum
		for _, choice := range fields[0].OneOf {
			q.Options = append(q.Options, choice.Const)
		}
	}
	return q
}

// result is an answer as the server gets it.
func (f form) result(answer events.AnswerGiven) *sdk.ElicitResult {
	var content map[string]any
	_ = json.Unmarshal([]byte(answer.Output), &content) // Unless the person declined, it is valid against the schema.
	isConsent := len(f.fields()) == 0
	switch {
	case answer.Error != "", isConsent && content["accept"] != true:
		return &sdk.ElicitResult{Action: "decline"}
	case isConsent:
		return &sdk.ElicitResult{Action: "accept", Content: map[string]any{}}
	default:
		return &sdk.ElicitResult{Action: "accept", Content: content}
	}
}

// progress is how far a call has got with a server that answered input_required. As JSON it is the
// call's [tools.Result.Resume], so any process can go on with it.
type progress struct {
	// State is the server's, to send back.
	State string `json:"state,omitempty"`
	// Open is the questions still to be answered, by the server's ids. They are asked in the order of those.
	Open    map[string]form              `json:"open,omitempty"`
	Answers map[string]*sdk.ElicitResult `json:"answers,omitempty"`
}

// progressAfter returns what a server's reply leaves to do. It fails if that is more than to ask the user.
func progressAfter(reply callReply) (p progress, err error) {
	p = progress{State: reply.RequestState, Open: map[string]form{}}
	for id, request := range reply.InputRequests {
		params, ok := request.(*sdk.ElicitParams)
		if !ok {
			return p, errors.New("it asks for sampling or roots, which Keel does not have")
		}
		p.Open[id], err = formOf(params)
		if err != nil {
			return p, err
		}
	}
	return p, nil
}

// progressOf returns where a call stands, with the answer that it brings. That of a new call is empty.
func progressOf(call tools.Call) (p progress, err error) {
	if call.Resume == "" {
		return p, nil
	}
	p.Answers = map[string]*sdk.ElicitResult{}
	if err := json.Unmarshal([]byte(call.Resume), &p); err != nil || len(p.Open) == 0 {
		return p, errors.New("the call's question was asked by another tool of this name")
	}
	id := p.next()
	p.Answers[id] = p.Open[id].result(call.Answer)
	delete(p.Open, id)
	return p, nil
}

func (p progress) next() string { return slices.Min(slices.Collect(maps.Keys(p.Open))) }

// ask returns the result that has the call wait for its next answer.
func (p progress) ask() (tools.Result, error) {
	resume, err := text.JSON(p)
	return tools.Result{Question: new(p.Open[p.next()].question()), Resume: string(resume)}, err
}

func (p progress) responses() sdk.InputResponseMap {
	if len(p.Answers) == 0 {
		return nil
	}
	responses := sdk.InputResponseMap{}
	for id, answer := range p.Answers {
		responses[id] = answer
	}
	return responses
}

// openCalls is the calls under way on a connection. An older server's question does not name its call,
// and must never go to another user, so it is asked only if these leave no doubt whose it is.
type openCalls struct {
	mu    sync.Mutex
	calls []*openCall
	// abandoned has the owners of the calls that were lately cancelled or timed out, and when. The
	// server may still be at work on those.
	abandoned map[events.Owner]time.Time
}

// abandonedFor is how long a server is taken to go on with a call that was given up.
const abandonedFor = time.Minute

type openCall struct {
	tools.Call
	// ended is closed when the call is over.
	ended <-chan struct{}
	// announced is the questions that have come in the call's own HTTP response, and have not been asked yet.
	announced []string
	asking    int
}

// add returns the function to tell of each question in the call's response, and the one that removes the call.
func (o *openCalls) add(ctx context.Context, call tools.Call) (announce func(message string), remove func()) {
	c := &openCall{Call: call, ended: ctx.Done()}
	o.locked(func() { o.calls = append(o.calls, c) })
	announce = func(message string) { o.locked(func() { c.announced = append(c.announced, message) }) }
	return announce, func() { o.remove(c, ctx.Err() != nil) }
}

func (o *openCalls) remove(c *openCall, abandoned bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.calls = slices.DeleteFunc(o.calls, func(other *openCall) bool { return other == c })
	if !abandoned {
		return
	}
	if o.abandoned == nil {
		o.abandoned = map[events.Owner]time.Time{}
	}
	maps.DeleteFunc(o.abandoned, func(_ events.Owner, at time.Time) bool { return time.Since(at) > abandonedFor })
	o.abandoned[c.Owner] = time.Now()
}

// abandonedByOther reports whether the server may still be at work on a call of any owner but one.
func (o *openCalls) abandonedByOther(owner events.Owner) bool {
	for other, at := range o.abandoned {
		if other != owner && time.Since(at) <= abandonedFor {
			return true
		}
	}
	return false
}

func (o *openCalls) locked(do func()) {
	o.mu.Lock()
	defer o.mu.Unlock()
	do()
}

// elicit answers a server's request with what the user says.
func (o *openCalls) elicit(ctx context.Context, request *sdk.ElicitRequest) (*sdk.ElicitResult, error) {
	f, err := formOf(request.Params)
	if err != nil {
		return nil, err
	}
	c, err := o.claim(f.Message)
	if err != nil {
		return nil, err
	}
	defer o.locked(func() { c.asking-- })
	if c.Ask == nil {
		return nil, tools.ErrNobodyToAsk
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		select {
		case <-c.ended:
			cancel()
		case <-ctx.Done():
		}
	}()
	answer, err := c.Ask(ctx, f.question())
	if err != nil {
		return nil, fmt.Errorf("the user did not answer: %w", err)
	}
	return f.result(answer), nil
}

// claim returns the call that a question is for. Any of one run's calls will do, since the same person answers.
func (o *openCalls) claim(message string) (*openCall, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	possible := o.where(func(c *openCall) bool { return slices.Contains(c.announced, message) })
	unannounced := len(possible) == 0
	if unannounced {
		possible = o.calls
	}
	if len(possible) == 0 {
		return nil, errors.New("there is no user to ask outside a tool call")
	}
	// A call that already waits for an answer is the least likely to be asking.
	chosen := slices.MinFunc(possible, func(a, b *openCall) int { return a.asking - b.asking })
	asLikely := func(c *openCall) bool {
		return c.Owner != chosen.Owner || c.Run != chosen.Run && c.asking == chosen.asking
	}
	if slices.ContainsFunc(possible, asLikely) || unannounced && o.abandonedByOther(chosen.Owner) {
		return nil, errors.New("several runs are calling this server, and its question does not say which it is for; try again")
	}
	if i := slices.Index(chosen.announced, message); i >= 0 {
		chosen.announced = slices.Delete(chosen.announced, i, i+1)
	}
	chosen.asking++
	return chosen, nil
}

func (o *openCalls) where(keep func(*openCall) bool) []*openCall {
	return slices.DeleteFunc(slices.Clone(o.calls), func(c *openCall) bool { return !keep(c) })
}

// elicitationIn returns the question of a JSON-RPC message, and whether that is a request to ask one.
func elicitationIn(message []byte) (question string, ok bool) {
	decoded, _ := jsonrpc.DecodeMessage(message) // The SDK reports one that is malformed.
	request, _ := decoded.(*jsonrpc.Request)
	if request == nil || request.Method != "elicitation/create" {
		return "", false
	}
	var params struct{ Message string }
	_ = json.Unmarshal(request.Params, &params)
	return params.Message, true
}
