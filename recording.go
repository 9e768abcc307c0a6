package keel

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/text"
)

// ErrNoStep means that a run has not taken a step, or sent no request in it.
var ErrNoStep = agents.ErrNoStep

// Recording is a run's events, standing alone: its run.started holds the session's
// earlier view, and its first step.start the pinned agent.
type Recording []events.Event

// Record returns what is stored of a run so far, which is nothing if it is queued.
func (c *Client) Record(ctx context.Context, run string) (Recording, error) {
	var r Recording
	for e, err := range c.Replay(ctx, run) {
		switch d := e.Data.(type) {
		case events.RunStarted:
			d.View, err = c.store().View(ctx, e.Ref, d)
			e.Data = d
		case events.StepStart:
			if e.Step == 1 {
				d.Agent = &events.AgentSpec{}
				*d.Agent, err = c.store().Spec(ctx, d.Spec)
				e.Data = d
			}
		}
		if err != nil {
			return nil, err
		}
		r = append(r, e)
	}
	return r, nil
}

// ReadRecording reads what [Recording.WriteTo] or kctl replay --json wrote.
func ReadRecording(from io.Reader) (Recording, error) {
	data, err := io.ReadAll(from)
	if err != nil {
		return nil, err
	}
	decoded, err := text.Decode(data)
	if err != nil {
		return nil, fmt.Errorf("it %w", err)
	}
	// kctl escapes control characters, but a request's hash is of a call's arguments as
	// the model spelled them. Only the hash can tell whose escapes they are.
	if unescaped := text.UnescapeControls(decoded); unescaped != decoded {
		r, err := parseRecording(unescaped)
		if err == nil && r.Verify() == nil {
			return r, nil
		}
	}
	return parseRecording(decoded)
}

func parseRecording(lines string) (Recording, error) {
	var r Recording
	for dec := json.NewDecoder(strings.NewReader(lines)); ; {
		var line json.RawMessage
		var e events.Event
		err := dec.Decode(&line)
		if errors.Is(err, io.EOF) && r != nil {
			return r, nil
		}
		if err == nil {
			line, _ = text.JSON(line) // It may have been laid out for reading.
			err = e.UnmarshalJSON(line)
		}
		if err != nil {
			return nil, fmt.Errorf("it is not a run as kctl replay --json saves one: event %d: %w", len(r)+1, err)
		}
		r = append(r, e)
	}
}

// WriteTo writes one CloudEvent a line.
func (r Recording) WriteTo(w io.Writer) (int64, error) {
	var lines bytes.Buffer
	for _, e := range r {
		line, err := e.MarshalJSON()
		if err != nil {
			return 0, err
		}
		lines.Write(append(line, '\n'))
	}
	return lines.WriteTo(w)
}

// Verify folds the run again, and returns the first event that is not what the
// loop decides there, or whose request is not the one that the log gives.
func (r Recording) Verify() error { return agents.Verify(r) }

// Request is what a model was sent, before middleware and its provider's wire format.
type Request struct {
	// Model is "provider/id".
	Model           string           `json:"model"`
	Temperature     *float64         `json:"temperature,omitempty"`
	MaxOutputTokens int              `json:"max_output_tokens,omitempty"`
	Options         json.RawMessage  `json:"options,omitempty"`
	System          []string         `json:"system"`
	Tools           []RequestTool    `json:"tools"`
	OutputSchema    json.RawMessage  `json:"output_schema,omitempty"`
	Messages        []events.Message `json:"messages"`
}

// RequestTool is a tool as a model sees it.
type RequestTool struct {
	Name        string          `json:"name"`
	Description string          `json:"description"`
	Parameters  json.RawMessage `json:"parameters"`
}

// Request returns the last request of a step, or [ErrNoStep].
func (r Recording) Request(step int) (Request, error) {
	model, sent, err := agents.Request(r, step)
	if err != nil {
		return Request{}, err
	}
	req := Request{
		Model: model.Name(), Temperature: model.Temperature, MaxOutputTokens: model.MaxOutputTokens, Options: model.Options,
		System: append([]string{}, sent.System...), Tools: []RequestTool{}, OutputSchema: sent.OutputSchema, Messages: sent.Messages,
	}
	for _, tool := range sent.Tools {
		req.Tools = append(req.Tools, RequestTool{Name: tool.Name, Description: tool.Description, Parameters: tool.Parameters})
	}
	return req, nil
}
