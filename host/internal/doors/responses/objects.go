package responses

import (
	"maps"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/doors/openai"
	"github.com/keel-agents/keel/internal/naming"
)

// response has every field that the specification requires, since some clients check them all.
type response struct {
	ID                 string            `json:"id"`
	Object             string            `json:"object"`
	CreatedAt          int64             `json:"created_at"`
	CompletedAt        *int64            `json:"completed_at"`
	Status             string            `json:"status"`
	IncompleteDetails  *incomplete       `json:"incomplete_details"`
	Error              *openai.Error     `json:"error"`
	Model              string            `json:"model"`
	Output             []*item           `json:"output"`
	Usage              *usage            `json:"usage"`
	Conversation       *conversation     `json:"conversation,omitempty"`
	PreviousResponseID *string           `json:"previous_response_id"`
	Instructions       *string           `json:"instructions"`
	Tools              []tool            `json:"tools"`
	Text               textConfig        `json:"text"`
	Metadata           map[string]string `json:"metadata"`
	Background         bool              `json:"background"`

	// These are the same in every response. They tell nothing of the agent's own settings.
	ToolChoice        string    `json:"tool_choice"`
	Truncation        string    `json:"truncation"`
	ServiceTier       string    `json:"service_tier"`
	ParallelToolCalls bool      `json:"parallel_tool_calls"`
	Store             bool      `json:"store"`
	Temperature       float64   `json:"temperature"`
	TopP              float64   `json:"top_p"`
	PresencePenalty   float64   `json:"presence_penalty"`
	FrequencyPenalty  float64   `json:"frequency_penalty"`
	TopLogprobs       int       `json:"top_logprobs"`
	Reasoning         *struct{} `json:"reasoning"`
	MaxOutputTokens   *int      `json:"max_output_tokens"`
	MaxToolCalls      *int      `json:"max_tool_calls"`
	SafetyIdentifier  *string   `json:"safety_identifier"`
	PromptCacheKey    *string   `json:"prompt_cache_key"`
}

func newResponse(id string, run doors.Snapshot) *response {
	r := &response{
		ID: id, Object: "response", CreatedAt: run.Began.Unix(), Status: inProgress, Model: run.Agent,
		Output: []*item{}, Tools: []tool{}, Metadata: map[string]string{}, Background: true,
		ToolChoice: "auto", Truncation: "disabled", ServiceTier: "default", ParallelToolCalls: true, Store: true, Temperature: 1, TopP: 1,
	}
	r.showOptions(run.Options)
	if run.Session != "" && !naming.IsUnnamed(run.Session) {
		r.Conversation = &conversation{ID: run.Session}
	}
	return r
}

// showOptions fills in the settings of the request that began the run.
func (r *response) showOptions(o events.PromptOptions) {
	maps.Copy(r.Metadata, o.Labels)
	if o.Instructions != "" {
		r.Instructions = &o.Instructions
	}
	if o.Follows != "" {
		r.PreviousResponseID = new(idPrefix + o.Follows)
	}
	for _, t := range o.ClientTools {
		r.Tools = append(r.Tools, tool{Type: "function", Function: openai.Function{Name: t.Name, Description: t.Description, Parameters: t.Parameters}})
	}
	r.Text.Format.Type = "text"
	if o.OutputSchema != nil {
		r.Text.Format.Type, r.Text.Format.Name, r.Text.Format.Schema = "json_schema", "answer", o.OutputSchema
	}
}

// The statuses that responses and items share.
const (
	inProgress = "in_progress"
	completed  = "completed"
)

type incomplete struct {
	Reason string `json:"reason"`
}

type usage struct {
	Input        int `json:"input_tokens"`
	Output       int `json:"output_tokens"`
	Total        int `json:"total_tokens"`
	InputDetails struct {
		Cached int `json:"cached_tokens"`
	} `json:"input_tokens_details"`
	OutputDetails struct {
		Reasoning int `json:"reasoning_tokens"`
	} `json:"output_tokens_details"`
}

func usageOf(u events.Usage) *usage {
	shown := &usage{Input: u.Input, Output: u.Output, Total: u.Input + u.Output}
	shown.InputDetails.Cached = u.Cached
	return shown
}

// approvalPrefix makes the id of an mcp_approval_request from that of its wait.
const approvalPrefix = "mcpr_"

// item is one of a response's output, of any type.
type item struct {
	Type   string `json:"type"`
	ID     string `json:"id"`
	Status string `json:"status,omitempty"`

	// A message has Role and Content, and reasoning has Summary.
	Role    string `json:"role,omitempty"`
	Content []part `json:"content,omitzero"`
	Summary []part `json:"summary,omitzero"`

	CallID      string  `json:"call_id,omitempty"`
	Name        string  `json:"name,omitempty"`
	Arguments   *string `json:"arguments,omitempty"`
	ServerLabel string  `json:"server_label,omitempty"`
	Output      string  `json:"output,omitempty"`
	Error       string  `json:"error,omitempty"`

	// attempt is the one that a message or reasoning is from.
	attempt int
}

type part struct {
	Type        string     `json:"type"`
	Text        string     `json:"text"`
	Annotations []struct{} `json:"annotations,omitzero"`
	Logprobs    []struct{} `json:"logprobs,omitzero"`
}

// event is one of a stream, of any type.
type event struct {
	Type     string    `json:"type"`
	Sequence int64     `json:"sequence_number"`
	Response *response `json:"response,omitempty"`

	OutputIndex  *int       `json:"output_index,omitempty"`
	Item         *item      `json:"item,omitempty"`
	ItemID       string     `json:"item_id,omitempty"`
	ContentIndex *int       `json:"content_index,omitempty"`
	SummaryIndex *int       `json:"summary_index,omitempty"`
	Part         *part      `json:"part,omitempty"`
	Delta        string     `json:"delta,omitempty"`
	Text         string     `json:"text,omitempty"`
	Logprobs     []struct{} `json:"logprobs,omitzero"`
	Name         string     `json:"name,omitempty"`
	Arguments    string     `json:"arguments,omitempty"`

	// An error is in Code and Message for OpenAI's types, and in Error for the specification. The SDKs throw on that.
	Code    string        `json:"code,omitempty"`
	Message string        `json:"message,omitempty"`
	Error   *openai.Error `json:"error,omitempty"`
}
