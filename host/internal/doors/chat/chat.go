// Package chat is the door for OpenAI's Chat Completions API, in which a model is an agent.
//
// Begin with [Door]. A completion is a run up to its end, or up to where it waits for the client.
// The protocol has no approvals, so a completion stays open while another way is used to give one.
package chat

import (
	"cmp"
	"encoding/json"
	"net/http"
	"time"

	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/doors/openai"
	"github.com/keel-agents/keel/host/internal/httpapi"
)

// Door returns the door. consoleURL is the base of the links to approvals, or "" for none.
func Door(consoleURL string) httpapi.Door {
	return httpapi.Door{WriteError: openai.WriteError, Routes: []httpapi.DoorRoute{
		{Pattern: "GET /v1/models", Needs: auth.Read, Handle: listModels},
		{Pattern: "GET /v1/models/{agent}", Needs: auth.Read, Handle: getModel},
		{Pattern: "POST /v1/chat/completions", Needs: auth.Converse, Handle: func(w http.ResponseWriter, r *http.Request) error {
			return complete(w, r, consoleURL)
		}},
	}}
}

type model struct {
	ID      string `json:"id"`
	Object  string `json:"object"`
	Created int64  `json:"created"`
	OwnedBy string `json:"owned_by"`
}

func modelOf(agent string) model { return model{ID: agent, Object: "model", OwnedBy: "keel"} }

func listModels(w http.ResponseWriter, r *http.Request) error {
	agents, err := httpapi.ClientOf(r.Context()).Agents(r.Context())
	if err != nil {
		return err
	}
	list := struct {
		Object string  `json:"object"`
		Data   []model `json:"data"`
	}{"list", []model{}}
	for _, agent := range agents {
		list.Data = append(list.Data, modelOf(agent.Name))
	}
	return httpapi.WriteJSON(w, http.StatusOK, list)
}

func getModel(w http.ResponseWriter, r *http.Request) error {
	agent := r.PathValue("agent")
	if err := doors.CheckAgent(r.Context(), httpapi.ClientOf(r.Context()), auth.Read, agent); err != nil {
		return err
	}
	return httpapi.WriteJSON(w, http.StatusOK, modelOf(agent))
}

// body is what Keel reads of a request. Sampling is the agent's to set, so temperature and the like are ignored.
type body struct {
	Model    string `json:"model"`
	Messages []struct {
		Role       string         `json:"role"`
		Content    openai.Content `json:"content"`
		ToolCalls  []toolCall     `json:"tool_calls"`
		ToolCallID string         `json:"tool_call_id"`
	} `json:"messages"`
	Tools []struct {
		Type     string          `json:"type"`
		Function openai.Function `json:"function"`
	} `json:"tools"`
	ToolChoice     json.RawMessage `json:"tool_choice"`
	ResponseFormat struct {
		Type       string `json:"type"`
		JSONSchema struct {
			Schema json.RawMessage `json:"schema"`
		} `json:"json_schema"`
	} `json:"response_format"`
	Metadata      map[string]string `json:"metadata"`
	N             int               `json:"n"`
	Stream        bool              `json:"stream"`
	StreamOptions struct {
		IncludeUsage bool `json:"include_usage"`
	} `json:"stream_options"`
}

func (b body) fill(req *openai.Request) error {
	if b.N > 1 {
		return doors.Invalid("n can only be 1, since each answer is a run with its own effects")
	}
	req.Agent, req.Labels, req.AnswersInText = b.Model, b.Metadata, true
	errs := []error{req.SetFormat(b.ResponseFormat.Type, b.ResponseFormat.JSONSchema.Schema)}
	for _, tool := range b.Tools {
		errs = append(errs, req.AddTool(tool.Type, tool.Function, b.ToolChoice))
	}
	for _, m := range b.Messages {
		if m.Role == "tool" {
			errs = append(errs, req.AddResult(m.ToolCallID, m.Content))
			continue
		}
		errs = append(errs, req.AddMessage(m.Role, m.Content))
		for _, call := range m.ToolCalls {
			errs = append(errs, req.AddCall(call.ID, call.Function.Name, call.Function.Arguments))
		}
	}
	return cmp.Or(errs...)
}

func complete(w http.ResponseWriter, r *http.Request, consoleURL string) error {
	var b body
	req, err := openai.Read(w, r, &b)
	if err == nil {
		err = b.fill(req)
	}
	if err != nil {
		return err
	}
	ctx, client := r.Context(), httpapi.ClientOf(r.Context())
	run, from, err := req.Begin(ctx, client)
	if err != nil {
		return err
	}
	doors.Announce(w, run)
	c := &completion{request: req, id: "chatcmpl-" + openai.AnswerID(run, from), run: run, created: time.Now().Unix(), consoleURL: consoleURL}
	if b.Stream {
		c.stream(w, r, req.Follow(ctx, client, run, from), b.StreamOptions.IncludeUsage)
	} else {
		err = c.whole(w, doors.Follow(ctx, client, run, from))
	}
	if c.isAbandoned() {
		doors.CancelAfterHangUp(ctx, client, run)
	}
	return err
}
