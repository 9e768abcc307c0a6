package host_test

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"image"
	"image/png"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
	"github.com/keel-agents/keel/tools"
)

// bareAgent has only the tool look, and no context_window.
const bareAgent = `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
models:
  plain: {provider: main, id: other}
agents:
  default:
    model: plain
    permissions: {tools: {allow: [look]}}
`

// sizedServer refuses a request of more bytes than limit, unless that is 0.
type sizedServer struct {
	status         int
	words          string
	limit, refused atomic.Int64
}

func (s *sizedServer) handle(req keeltest.Request, reply *keeltest.Reply) {
	switch limit := s.limit.Load(); {
	case limit > 0 && int64(len(req.Body)) > limit:
		s.refused.Add(1)
		reply.Fail(s.status, s.words)
	case isSummary(req):
		reply.Say("SUMMARY")
	case req.Prompt() == "look" && req.Results() == nil:
		reply.Call("look", "{}")
	default:
		reply.Say("ok")
	}
}

// talk sends prompts of 3.7 kB to the session s, each of which must be answered.
func (r *rig) talk(prompts int) {
	r.t.Helper()
	for i := range prompts {
		answer := r.say("s", padded(i, 3700))
		require.Equal(r.t, "ok", answer.Output, answer.Error)
	}
}

func TestASessionShrinksToWhatItsServerTakes(t *testing.T) {
	for name, server := range map[string]*sizedServer{
		"LM Studio":      {status: 400, words: "The number of tokens to keep from the initial prompt is greater than the context length (n_keep: 5000 >= n_ctx: 4096)"},
		"OpenAI's 429":   {status: 429, words: "Request too large for m on tokens per min (TPM): Limit 3000, Requested 10500."},
		"a proxy":        {status: 413, words: "nope"},
		"unlisted words": {status: 400, words: "Die Anfrage passt nicht."},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, server.handle)
			r.start(2, bareAgent)
			r.talk(10)
			server.limit.Store(12_000)
			log := r.run(keel.Prompt{Session: "s", Text: "And now?"})
			assert.Equal(t, "ok", log.Ended().Output)
			assert.LessOrEqual(t, len(keeltest.All[events.LLMChunk](log)), 1, "a probe's answer is not shown")
			assert.Contains(t, r.lastSystem(), "SUMMARY")

			assert.Positive(t, server.refused.Swap(0))
			r.talk(8)
			assert.Zero(t, server.refused.Load(), "the size is remembered")
			assert.Len(t, r.session("s").Turns, 19)
		})
	}
}

func TestALearnedSizeIsForgottenWithItsModelOrWindow(t *testing.T) {
	for name, changed := range map[string]string{"model": "id: another", "window": "id: other, context_window: 64000"} {
		t.Run(name, func(t *testing.T) {
			server := &sizedServer{status: 413}
			server.limit.Store(12_000)
			r := newRig(t, server.handle)
			first := r.startWith(bareAgent, host.Options{})
			r.talk(5)
			require.NoError(t, first.Close())
			server.limit.Store(0)
			r.start(1, strings.Replace(bareAgent, "id: other", changed, 1))
			r.talk(5)
			assert.Greater(t, len(r.lastRequest().Body), 5*3700)
		})
	}
}

func TestWhatAloneIsTooLargeNamesItsFixAndWedgesNothing(t *testing.T) {
	huge := strings.Repeat("y", 15_000)
	for _, status := range []int{400, 413} {
		for name, c := range map[string]struct {
			prompt keel.Prompt
			fix    string
		}{
			"prompt":     {keel.Prompt{Text: huge}, "send less"},
			"attachment": {keel.Prompt{Text: "read", PromptOptions: events.PromptOptions{Attachments: []events.Attachment{{Name: "a.txt", Data: []byte(huge)}}}}, "send less"},
			"section":    {keel.Prompt{Text: "hi", PromptOptions: events.PromptOptions{Sections: map[string]*string{"rules": &huge}}}, "a shorter prompt"},
			"result":     {keel.Prompt{Text: "look"}, "lower max_tool_output"},
		} {
			t.Run(fmt.Sprint(name, status), func(t *testing.T) {
				server := &sizedServer{status: status, words: "nein"}
				server.limit.Store(12_000)
				r := newRig(t, server.handle)
				r.start(1, bareAgent, constantTool("look", huge))
				r.say("s", "FIRST")
				c.prompt.Session = "s"
				failed := r.run(c.prompt).Ended().Error
				require.NotNil(t, failed)
				assert.Regexp(t, "nein.*"+c.fix, failed.Message)
				assert.Empty(t, r.session("s").Summary, "a compaction that did not help is undone")
				assert.Equal(t, "ok", r.say("s", "And now?").Output)
			})
		}
	}
}

func TestARefusalForAnotherCauseKeepsTheHistory(t *testing.T) {
	var broken atomic.Bool
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if broken.Load() && len(req.Tools) > 0 {
			reply.Fail(http.StatusBadRequest, "Invalid schema for function 'look'")
		} else {
			reply.Say("ok")
		}
	})
	r.start(1, bareAgent, constantTool("look", ""))
	r.talk(3)
	broken.Store(true)
	failed := r.say("s", "And now?")
	assert.Regexp(t, "Invalid schema for function 'look'.*check the model's options, the agent's tools", failed.Error.Message)
	assert.Zero(t, failed.Usage)
	assert.Len(t, r.model.Requests(), 5)
	broken.Store(false)
	r.talk(1)
	assert.Len(t, r.lastRequest().Messages, 7)
}

func TestAHistoryThatGivesAPlain500WedgesNothing(t *testing.T) {
	for _, retryFor := range []string{"0s", "300ms"} {
		t.Run(retryFor, func(t *testing.T) {
			r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
				if len(req.Messages) > 3 {
					reply.Fail(http.StatusInternalServerError, "Internal Server Error")
				} else {
					reply.Say("ok")
				}
			})
			r.start(1, strings.Replace(bareAgent, "0s", retryFor, 1))
			r.talk(2)
			ended := r.run(keel.Prompt{Session: "s", Text: "And now?"}).Ended()
			if retryFor == "0s" {
				assert.Contains(t, ended.Error.Message, "raise the provider's retry_for")
				assert.Len(t, r.model.Requests(), 3, "it is tried once")
			} else {
				assert.Equal(t, "ok", ended.Output, ended.Error)
			}
		})
	}
}

func pngOf(t *testing.T, width, height int) events.Attachment {
	var encoded bytes.Buffer
	require.NoError(t, png.Encode(&encoded, image.NewGray(image.Rect(0, 0, width, height))))
	return events.Attachment{Name: "shot.png", MediaType: "image/png", Data: encoded.Bytes()}
}

func TestAnAttachmentThatIsRefusedLaterIsLeftOut(t *testing.T) {
	var refused atomic.Int32
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if len(req.Messages) > 1 && bytes.Contains(req.Body, []byte("base64")) {
			refused.Add(1)
			reply.Fail(http.StatusBadRequest, "nein")
		} else {
			reply.Say("ok")
		}
	})
	r.start(1, bareAgent)
	r.run(keel.Prompt{Session: "s", Text: "FIRST", PromptOptions: events.PromptOptions{Attachments: []events.Attachment{pngOf(t, 10, 10)}}})
	r.talk(3)
	assert.EqualValues(t, 2, refused.Load(), "once, and again to see that it repeats")
	assert.Regexp(t, `(?s)^FIRST.*shot.png`, r.lastRequest().Messages[0].Text)
}

func TestAServerThatTakesOneSystemMessageAndNoUserAfterATool(t *testing.T) {
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		assert.Len(t, req.System, 1)
		for i, m := range req.Messages[1:] {
			assert.False(t, m.Role == events.RoleUser && req.Messages[i].Role != events.RoleAssistant, "the roles alternate")
		}
		if req.Prompt() == "look" {
			reply.Call("look", "{}")
		} else {
			reply.Say("ok")
		}
	})
	r.writeSkill("style", "", "Be brief.")
	r.start(1, strings.Replace(bareAgent, "[look]}}", "[look]}, skills: {allow: [style]}}\n    system: Be kind.", 1), blocking("look", nil, make(chan string, 2)))
	run := r.prompt(keel.Prompt{Session: "s", Text: "look"})
	keeltest.Await[events.ToolCall](t, r.follow(run))
	require.NoError(t, r.client.Cancel(r.ctx, run, events.CancelRequested{}))
	assert.Equal(t, "ok", r.say("s", "And now?").Output)
	assert.Regexp(t, `(?s)Be kind.*style`, r.lastSystem())
}

var (
	imageData    = regexp.MustCompile(`"data":"([^"]+)"`)
	parameterKey = regexp.MustCompile(`^[\w.-]{1,64}$`)
)

// strictClaude has Claude's limits on images and on parameters' names. It answers the first
// request with a call of its tool, whose every parameter is "x".
func strictClaude(t *testing.T) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		var req struct {
			Messages []json.RawMessage
			Tools    []struct {
				Schema struct{ Properties map[string]any } `json:"input_schema"`
			}
		}
		assert.NoError(t, json.Unmarshal(body, &req))
		images, longest := imageData.FindAllSubmatch(body, -1), 8000
		if len(images) > 20 {
			longest = 2000
		}
		for _, match := range images {
			size, _, err := image.DecodeConfig(base64.NewDecoder(base64.StdEncoding, bytes.NewReader(match[1])))
			assert.NoError(t, err)
			assert.LessOrEqual(t, max(size.Width, size.Height), longest)
		}
		arguments := map[string]string{}
		for key := range req.Tools[0].Schema.Properties {
			assert.Regexp(t, parameterKey, key)
			arguments[key] = "x"
		}
		content, reason := fmt.Sprintf(`{"type":"text","text":"%d images"}`, len(images)), "end_turn"
		if len(req.Messages) == 1 {
			input, _ := json.Marshal(arguments)
			content, reason = fmt.Sprintf(`{"type":"tool_use","id":"a","name":"look","input":%s}`, input), "tool_use"
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"type":"message","role":"assistant","content":[%s],"stop_reason":%q,"usage":{"input_tokens":1,"output_tokens":1}}`, content, reason)
	}
}

// screenshots is a tool that has a parameter named $filter, and returns images.
type screenshots struct {
	t     *testing.T
	shots []events.Attachment
}

func (screenshots) Spec() events.ToolSpec {
	return events.ToolSpec{Name: "look", Parameters: json.RawMessage(`{"type":"object","properties":{"$filter":{"type":"string"}},"required":["$filter"]}`)}
}

func (c screenshots) Call(_ context.Context, call tools.Call) (tools.Result, error) {
	assert.JSONEq(c.t, `{"$filter":"x"}`, string(call.Arguments))
	return tools.Result{Output: "seen", Attachments: c.shots}, nil
}

func TestClaudeTakesAnyScreenshotsAndParameterNames(t *testing.T) {
	many := []events.Attachment{pngOf(t, 10, 2500)}
	for range 21 {
		many = append(many, pngOf(t, 10, 10))
	}
	for name, shots := range map[string][]events.Attachment{"tall": {pngOf(t, 100, 9000)}, "many": many} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, echo)
			server := httptest.NewServer(strictClaude(t))
			t.Cleanup(server.Close)
			r.start(1, `
providers: {claude: {type: anthropic, base_url: "`+server.URL+`", retry_for: 0s}}
agents: {default: {model: claude/claude-haiku-4-5, stream: false, permissions: {tools: {allow: [look]}}}}
`, screenshots{t, shots})
			for _, prompt := range []string{"look", "And now?"} {
				answer := r.say("s", prompt)
				assert.Equal(t, fmt.Sprint(len(shots), " images"), answer.Output, answer.Error)
			}
		})
	}
}

// withMemoryModel has a model of 2,000 tokens, and one of 1,000 for its summaries.
const withMemoryModel = `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
  limited: {type: openai-chat, base_url: "$MODEL", retry_for: 0s, requests_per_minute: 600}
models:
  small: {provider: main, id: m, context_window: 2000, price: {input: 1000, output: 1000}}
  cheap: {provider: limited, id: cheap, context_window: 1000, price: {input: 1, output: 1}}
agents:
  default: {model: small, memory: {model: cheap}, budget: {dollars: 10}, permissions: {tools: {allow: []}}}
`

func TestMemoryModelWritesTheSummaries(t *testing.T) {
	var down atomic.Bool
	r := newRig(t, func(req keeltest.Request, reply *keeltest.Reply) {
		assert.Equal(t, isSummary(req), req.Model == "cheap" || down.Load() && isSummary(req))
		if req.Model == "cheap" {
			assert.LessOrEqual(t, len(req.Body)/4, 1000, "it has its own window")
		}
		if req.Model == "cheap" && down.Load() {
			reply.Fail(http.StatusServiceUnavailable, "down")
		} else {
			reply.Say("by " + req.Model)
		}
	})
	r.start(1, withMemoryModel)
	log := r.talkUntilCompacted()
	compacted := keeltest.All[events.ContextCompacted](log)[0]
	assert.Equal(t, "by cheap", compacted.Summary)
	assert.Equal(t, "limited/cheap", compacted.Model)
	assert.Equal(t, "by m", log.Ended().Output)
	assert.InDelta(t, 0.11+0.00011, log.Ended().Usage.Dollars, 1e-9)

	down.Store(true)
	assert.Equal(t, "by m", keeltest.All[events.ContextCompacted](r.talkUntilCompacted())[0].Summary)
}

func TestMemoryModelIsCheckedAtStartUp(t *testing.T) {
	r := newRig(t, echo)
	for model, want := range map[string]string{"chaep": `memory.model.*did you mean "cheap"`, "main/free": "needs the price of main/free"} {
		_, err := host.Start(r.ctx, r.options(strings.Replace(withMemoryModel, "model: cheap", "model: "+model, 1), host.Options{}))
		require.Error(t, err)
		assert.Regexp(t, want, err.Error())
	}
}
