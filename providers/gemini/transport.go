package gemini

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"iter"
	"net/http"
	"slices"
	"strings"

	"google.golang.org/genai"

	"github.com/keel-agents/keel/providers/internal/llm"
)

// transport sends the SDK's requests through the service, and gives it each answer
// in a form that it reads safely and without loss. Left to itself, the SDK rounds
// large numbers in a call's arguments, drops fields that must go back, fails on a
// keep-alive, and panics on a field of an unexpected type.
type transport struct{ service *llm.Service }

func (t transport) RoundTrip(req *http.Request) (*http.Response, error) {
	res, err := t.service.Do(req)
	if err != nil {
		return nil, err
	}
	status := req.Context().Value(bodyStatusKey{}).(*bodyStatus)
	status.received = true
	chunks := readChunks(res.Body, status)
	if req.URL.Query().Get("alt") == "sse" {
		res.Body = llm.EventStream(encode(chunks), res.Body)
		return res, nil
	}
	defer res.Body.Close()
	res.Body = io.NopCloser(bytes.NewReader(llm.JSON(join(chunks))))
	return res, nil
}

// bodyStatus tells a call how the reading of its response went. The SDK sees a body
// that ends cleanly, since it would print any error to the process's standard log.
type bodyStatus struct {
	// received is set once there is a response with a status of 2xx.
	received bool
	// err is the error that ended the body.
	err error
}

type bodyStatusKey struct{}

func withBodyStatus(ctx context.Context) (context.Context, *bodyStatus) {
	status := &bodyStatus{}
	return context.WithValue(ctx, bodyStatusKey{}, status), status
}

// chunk is the fields of a [genai.GenerateContentResponse] that Keel reads. No
// others reach the SDK.
type chunk struct {
	Candidates     []candidate `json:"candidates,omitempty"`
	PromptFeedback struct {
		BlockReason string `json:"blockReason"`
	} `json:"promptFeedback,omitzero"`
	Usage struct {
		Prompt        int32 `json:"promptTokenCount"`
		ToolUsePrompt int32 `json:"toolUsePromptTokenCount"`
		Cached        int32 `json:"cachedContentTokenCount"`
		Candidates    int32 `json:"candidatesTokenCount"`
		Thoughts      int32 `json:"thoughtsTokenCount"`
	} `json:"usageMetadata,omitzero"`
}

type candidate struct {
	Index             int32   `json:"index"`
	Content           content `json:"content"`
	FinishReason      string  `json:"finishReason"`
	FinishMessage     string  `json:"finishMessage"`
	ContinuationToken []byte  `json:"continuationToken,omitempty"`
}

// readChunks yields the chunks of a body until it ends or fails.
func readChunks(body io.Reader, status *bodyStatus) iter.Seq[chunk] {
	return func(yield func(chunk) bool) {
		for event, err := range llm.Events(body) {
			status.err = err
			if event == nil || string(event) == llm.Done {
				return
			}
			var c chunk
			if err := json.Unmarshal(event, &c); err != nil {
				status.err = cmp.Or(status.err, error(llm.Malformed(err)))
				return
			}
			for i := range c.Candidates {
				c.Candidates[i].preserve()
			}
			if !yield(c) {
				return
			}
		}
	}
}

// rawKey is where a part's metadata holds the part's own JSON.
const rawKey = "keel.raw"

// preserve moves what the SDK would lose into fields that it passes through, where
// [rawPart] and [finishReason] find it.
func (c *candidate) preserve() {
	if c.FinishMessage != "" {
		c.FinishReason += ": " + c.FinishMessage
	}
	c.Content.Parts = slices.DeleteFunc(c.Content.Parts, func(part llm.Object) bool { return part == nil })
	for i, raw := range c.Content.Parts {
		part := llm.Object{"partMetadata": llm.JSON(map[string]string{rawKey: string(llm.JSON(raw))})}
		for _, field := range []string{"text", "thought", "inlineData"} {
			part[field] = raw[field]
		}
		if call, ok := llm.AsObject(raw["functionCall"]); ok {
			part["functionCall"] = llm.JSON(functionCall{ID: call.String("id"), Name: call.String("name")})
		}
		c.Content.Parts[i] = part
	}
}

// rawPart returns a part as the service wrote it.
func rawPart(part *genai.Part) llm.Object {
	encoded, _ := part.PartMetadata[rawKey].(string)
	raw, _ := llm.AsObject([]byte(encoded))
	return raw
}

// finishReason returns why a candidate ended, and the same with the service's explanation.
func finishReason(c *genai.Candidate) (reason genai.FinishReason, explained string) {
	code, _, _ := strings.Cut(string(c.FinishReason), ": ")
	return genai.FinishReason(code), string(c.FinishReason)
}

func encode(chunks iter.Seq[chunk]) iter.Seq2[[]byte, error] {
	return func(yield func([]byte, error) bool) {
		for c := range chunks {
			if !yield(llm.JSON(c), nil) {
				return
			}
		}
	}
}

// join makes one response of all chunks, since a compatible server may stream an
// answer that was asked for whole. The decoder reads its candidates in order.
func join(chunks iter.Seq[chunk]) chunk {
	var whole chunk
	for c := range chunks {
		whole.Candidates = append(whole.Candidates, c.Candidates...)
		whole.PromptFeedback = cmp.Or(c.PromptFeedback, whole.PromptFeedback)
		whole.Usage = cmp.Or(c.Usage, whole.Usage)
	}
	return whole
}
