package mcp

import (
	"bytes"
	"cmp"
	"encoding/json"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/host/internal/auth"
	"github.com/keel-agents/keel/host/internal/doors"
	"github.com/keel-agents/keel/host/internal/httpapi"
	"github.com/keel-agents/keel/internal/text"
)

// The tools beside those of the agents.
const (
	resultTool = "keel_result"
	answerTool = "keel_answer"
	cancelTool = "keel_cancel"
)

// agentArguments are those of an agent's tool.
type agentArguments struct {
	Task    string `json:"task"`
	Session string `json:"session"`
	ID      string `json:"id"`
	Files   []struct {
		Name string `json:"name"`
		URL  string `json:"url"`
	} `json:"files"`
	OutputSchema json.RawMessage `json:"output_schema"`
}

const agentSchema = `{"type": "object", "required": ["task"], "additionalProperties": false, "properties": {
	"task": {"type": "string", "description": "What the agent is to do, with all that it needs to know."},
	"session": {"type": "string", "description": "Names a conversation. Calls with the same name share their history."},
	"id": {"type": "string", "description": "Makes the call safe to repeat: a session runs each id once, and a repeat gets the first answer."},
	"files": {"type": "array", "description": "Files or images for the agent.", "items": {"type": "object", "required": ["url"], "properties": {
		"name": {"type": "string"}, "url": {"type": "string", "description": "The content, as a data: URL."}}}},
	"output_schema": {"type": "object", "description": "A JSON Schema that the answer must fit."}}}`

type resultArguments struct {
	Run  string `json:"run"`
	Wait *bool  `json:"wait"`
}

type answerArguments struct {
	ID     string `json:"id"`
	Answer string `json:"answer"`
	Error  string `json:"error"`
}

type cancelArguments struct {
	Run string `json:"run"`
}

// runTool is a tool about a run, for the callers that have a permission.
type runTool struct {
	needs auth.Permission
	tool  *sdk.Tool
}

var runTools = []runTool{
	{auth.Read, &sdk.Tool{
		Name: resultTool, Description: "Waits for a run that has not ended, and returns its answer or how it stands.",
		Annotations: &sdk.ToolAnnotations{ReadOnlyHint: true},
		InputSchema: json.RawMessage(`{"type": "object", "required": ["run"], "additionalProperties": false, "properties": {
			"run": {"type": "string"}, "wait": {"type": "boolean", "description": "Set it to false to return at once."}}}`),
	}},
	{auth.Answer, &sdk.Tool{
		Name: answerTool, Description: "Answers a question that a run has asked, or gives it the result of a tool, and waits for the run. It cannot approve a call.",
		Annotations: &sdk.ToolAnnotations{IdempotentHint: true},
		InputSchema: json.RawMessage(`{"type": "object", "required": ["id"], "additionalProperties": false, "properties": {
			"id": {"type": "string", "description": "The id that came with the question."}, "answer": {"type": "string"},
			"error": {"type": "string", "description": "Why there is no answer."}}}`),
	}},
	{auth.Converse, &sdk.Tool{
		Name: cancelTool, Description: "Cancels a run.",
		Annotations: &sdk.ToolAnnotations{IdempotentHint: true},
		InputSchema: json.RawMessage(`{"type": "object", "required": ["run"], "additionalProperties": false, "properties": {"run": {"type": "string"}}}`),
	}},
}

func (req *request) listTools() (*sdk.ListToolsResult, error) {
	list := &sdk.ListToolsResult{Cacheable: sdk.Cacheable{CacheScope: "private"}}
	agents, err := req.client.Agents(req.r.Context())
	if err != nil {
		return nil, err
	}
	for _, agent := range agents {
		hidden := agent.Name == resultTool || agent.Name == answerTool || agent.Name == cancelTool
		if req.client.May(auth.Converse) && !hidden {
			list.Tools = append(list.Tools, &sdk.Tool{Name: agent.Name, Description: doors.Description(agent), InputSchema: json.RawMessage(agentSchema)})
		}
	}
	for _, t := range runTools {
		if req.client.May(t.needs) {
			list.Tools = append(list.Tools, t.tool)
		}
	}
	return list, nil
}

// prompt returns the prompt of a call to an agent's tool.
func (c *call) prompt() (p keel.Prompt, err error) {
	args, err := arguments[agentArguments](c)
	if err != nil {
		return p, err
	}
	if args.Task == "" {
		return p, doors.Invalid(`the argument "task" is missing`)
	}
	key, err := httpapi.IdempotencyKey(c.r)
	if err != nil {
		return p, err
	}
	p.Text, p.Session, p.ID, p.Labels = args.Task, args.Session, cmp.Or(args.ID, key), c.labels
	p.OutputSchema = doors.UnlessNull(args.OutputSchema)
	p.TraceParent, _ = c.params.Meta["traceparent"].(string)
	for _, file := range args.Files {
		attachment, err := doors.Attachment(file.Name, file.URL)
		if err != nil {
			return p, err
		}
		p.Attachments = append(p.Attachments, attachment)
	}
	return p, nil
}

// arguments refuses unknown ones, so that a model which misspells "session" is told.
func arguments[T any](c *call) (args T, err error) {
	if len(c.params.Arguments) == 0 {
		return args, nil
	}
	decoder := json.NewDecoder(bytes.NewReader(c.params.Arguments))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&args); err != nil {
		return args, doors.Invalid("the arguments do not fit the tool's schema: %s", text.Line(err.Error(), 200))
	}
	return args, nil
}
