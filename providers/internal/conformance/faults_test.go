package conformance_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
)

func TestAnswerThatEndsEarlyIsTransientAndHasNoCalls(t *testing.T) {
	each(t, func(t *testing.T, s *service) {
		frames := s.events(busyTurn)
		for n := range len(frames) - s.trailing {
			body := sse(frames[:n]...)
			assert.Equal(t, providers.Unavailable, s.failure(sends(http.StatusOK, body)).Fault, "after event %d", n)
			body += "data: " + frames[n][:len(frames[n])/2]
			assert.Equal(t, providers.Unavailable, s.failure(sends(http.StatusOK, body)).Fault, "inside event %d", n)
			assert.Equal(t, providers.Unavailable, s.failure(sends(http.StatusOK, body, "Content-Length", "99999")).Fault, "broken in event %d", n)
		}
		assert.Equal(t, providers.Unavailable, s.failure(sends(http.StatusOK, s.whole(busyTurn)[:90])).Fault)
		assert.Equal(t, providers.Unavailable, s.failure(sends(http.StatusOK, "{}")).Fault)
		assert.Equal(t, providers.Unavailable, s.failure(streams(append([]string{`{"broken`}, frames...)...)).Fault)
	})
}

func TestCutStreamIsRetried(t *testing.T) {
	for _, v := range vendors {
		t.Run(v.name, func(t *testing.T) {
			s := serve(t, v, true)
			s.provider = providers.Chain(s.provider, providers.Retry(10*time.Millisecond))
			frames := s.events(busyTurn)
			assertBusy(t, s.answer(streams(frames[:len(frames)-s.trailing-1]...), s.says(busyTurn)))
			assert.Contains(t, s.deltas, providers.Delta{Restart: true})
		})
	}
}

func TestErrorAfterSuccessStatus(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		frames := s.events(busyTurn)
		want := &providers.Error{Fault: providers.Unavailable, Message: "Overloaded"}
		assert.Equal(t, want, s.failure(streams(append(frames[:len(frames)-s.trailing-1], s.overloaded)...)))
		assert.Equal(t, want, s.failure(sends(http.StatusOK, s.overloaded)))
		assert.Contains(t, s.failure(sends(http.StatusOK, "event: error\ndata: Overloaded\n\n")).Message, "Overloaded")
	})
}

func TestFaults(t *testing.T) {
	page := `<html><head><style>p{}</style><title>Bad Gateway</title></head><body><p>nginx</p></body></html>`
	cases := []struct {
		status int
		body   string
		fault  providers.Fault
		says   string
	}{
		{401, `{"error":{"message":"Incorrect API key provided: ` + key + `"}}`, providers.Unauthorized, "providers.<name>.api_key"},
		{401, `{"error":{"message":"Incorrect API key provided: sk-the-conf*****-key."}}`, providers.Unauthorized, "provided: [redacted]."},
		{400, `{"error":{"code":400,"message":"Bad.","details":[{"reason":"API_KEY_INVALID"}]}}`, providers.Unauthorized, "api_key"},
		{429, `{"error":{"message":"No more.","code":"insufficient_quota"}}`, providers.QuotaExhausted, "add credit"},
		{402, `{"error":{"message":"Insufficient Balance"}}`, providers.QuotaExhausted, "Insufficient Balance"},
		{400, `{"error":{"message":"Your credit balance is too low."}}`, providers.QuotaExhausted, "add credit"},
		{429, `{"error":{"message":"Allocated quota exceeded, please increase your quota limit.","code":"insufficient_quota"}}`, providers.Unavailable, "Allocated"},
		{400, `{"error":{"message":"You have reached your specified API usage limits."}}`, providers.QuotaExhausted, "usage limits"},
		{429, `{"error":{"message":"Capped.","details":{"error_code":"enforced_spend_limit_reached"}}}`, providers.QuotaExhausted, "Capped."},
		{429, `{"error":{"message":"Spent.","details":[{"violations":[{"quotaId":"RequestsPerDay"}]}]}}`, providers.QuotaExhausted, "Spent."},
		{400, `{"error":{"message":"Invalid schema at pricePerDay."}}`, providers.Rejected, "pricePerDay"},
		{404, `{"type":"error","error":{"type":"not_found_error","message":"model: x"}}`, providers.UnknownModel, "agent's model"},
		{404, `{"error":"model 'x' not found"}`, providers.UnknownModel, "model 'x' not found"},
		{404, `404 page not found`, providers.Rejected, "base_url"},
		{400, `{"object":"error","message":"This model's maximum context length is 8 tokens."}`, providers.Overflow, "8 tokens"},
		{400, `[{"error":{"message":"No such field."}}]`, providers.Rejected, "No such field."},
		{400, `{"error":{"message":"Unsupported parameter: 'top_p'."}}`, providers.Rejected, "check the model's options"},
		{422, `{"detail":"No such field."}`, providers.Rejected, "No such field."},
		{500, `{"error":{"message":"tools param requires --jinja flag"}}`, providers.Rejected, "--jinja"},
		{500, `{"error":{"message":"Header was Bearer ` + key + `"}}`, providers.Unavailable, "Bearer [redacted]"},
		{200, `{"error":{"message":"Bad key ` + key + `","code":401}}`, providers.Unauthorized, "Bad key [redacted]"},
		{200, `{"error":{"message":"Slow down.","type":"invalid_request_error","code":"rate_limit_exceeded"}}`, providers.Unavailable, "Slow down."},
		{200, `{"error":{"message":"Not allowed.","code":"bio_policy"}}`, providers.Rejected, "Not allowed."},
		{200, `{"error":{"message":"Too big.","code":"image_too_large"}}`, providers.Rejected, "Too big."},
		{500, `{"error":{"message":"image input is not supported - you may need to provide the mmproj"}}`, providers.Rejected, "mmproj"},
		{408, ``, providers.Unavailable, "HTTP 408: Request Timeout"},
		{529, `{"type":"error","error":{"type":"overloaded_error","message":"Overloaded"}}`, providers.Unavailable, "Overloaded"},
		{502, page, providers.Unavailable, "HTTP 502: Bad Gateway nginx"},
		{200, page, providers.Unavailable, "web page: Bad Gateway nginx"},
	}
	eachMode(t, func(t *testing.T, s *service) {
		for _, c := range cases {
			failure := s.failure(sends(c.status, c.body, "X-Should-Retry", "true"))
			assert.Equal(t, c.fault, failure.Fault, c.body)
			assert.Contains(t, failure.Message, c.says)
			assert.NotContains(t, failure.Message, key)
		}
	})
}

func TestShortKeyIsRedactedOnlyAsAWord(t *testing.T) {
	s := serve(t, chat, false)
	s.provider = s.new(providers.Endpoint{BaseURL: s.url, APIKey: "x"})
	assert.Equal(t, "unexpected key [redacted].", s.failure(sends(400, `{"error":"unexpected key x."}`)).Message)
}

func TestRetryAfter(t *testing.T) {
	each(t, func(t *testing.T, s *service) {
		assert.Equal(t, &providers.Error{Fault: providers.Unavailable, Status: 429, Message: "Slow down.", RetryAfter: 7 * time.Second},
			s.failure(sends(429, `{"error":{"message":"Slow down."}}`, "Retry-After", "7")))
		assert.Equal(t, 250*time.Millisecond, s.failure(sends(429, "", "Retry-After-Ms", "250", "Retry-After", "1")).RetryAfter)
		assert.Equal(t, 48*time.Second, s.failure(sends(429, `{"error":{"details":[{"retryDelay":"48s"}]}}`)).RetryAfter)
		date := time.Now().Add(time.Hour).UTC().Format(http.TimeFormat)
		assert.InDelta(t, time.Hour, s.failure(sends(503, "", "Retry-After", date)).RetryAfter, float64(time.Minute))
	})
}

func TestUnreachableServer(t *testing.T) {
	hangsUp := func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }
	each(t, func(t *testing.T, s *service) {
		failure := s.failure(hangsUp)
		assert.Equal(t, providers.Unavailable, failure.Fault)
		assert.Contains(t, failure.Message, "cannot reach "+s.url)
		assert.Contains(t, failure.Message, "base_url")
	})
}

// hangs sends the start of an answer, and reports when the client has gone.
func hangs(start string, began, gone chan<- struct{}) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if start != "" {
			_, _ = io.WriteString(w, start)
			_ = http.NewResponseController(w).Flush()
		}
		close(began)
		<-r.Context().Done()
		close(gone)
	}
}

func TestCancellationReachesTheServer(t *testing.T) {
	each(t, func(t *testing.T, s *service) {
		for _, start := range []string{"", sse(s.events(busyTurn)[0])} {
			began, gone := make(chan struct{}), make(chan struct{})
			s.reply(hangs(start, began, gone))
			ctx, cancel := context.WithCancel(t.Context())
			req := providers.Request{Model: s.model, Messages: []events.Message{user("Hi")}}
			if start == "" {
				go func() { <-began; cancel() }()
			} else {
				req.OnDelta = func(providers.Delta) { cancel() }
			}
			_, err := s.provider.Generate(ctx, req)
			assert.Equal(t, context.Canceled, err)
			<-gone
			cancel()
		}
	})
}

func TestStalledStreamTimesOut(t *testing.T) {
	each(t, func(t *testing.T, s *service) {
		t.Parallel()
		s.provider = providers.Chain(s.provider, providers.Timeout(0, 500*time.Millisecond))
		gone := make(chan struct{})
		failure := s.failure(hangs(sse(s.events(busyTurn)[0]), make(chan struct{}), gone))
		assert.Equal(t, providers.Unavailable, failure.Fault)
		assert.Contains(t, failure.Message, "stalled")
		<-gone
	})
}

func TestFinishedStreamNeedNotClose(t *testing.T) {
	for _, v := range []vendor{chat, responses, claude} {
		s := serve(t, v, true)
		assertBusy(t, s.answer(hangs(sse(s.events(busyTurn)...), make(chan struct{}), make(chan struct{}))))
	}
}

func TestRedirects(t *testing.T) {
	elsewhere := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		t.Error("the request followed a redirect to another server")
	}))
	defer elsewhere.Close()
	eachMode(t, func(t *testing.T, s *service) {
		failure := s.failure(sends(http.StatusTemporaryRedirect, "", "Location", elsewhere.URL))
		assert.Equal(t, providers.Rejected, failure.Fault)
		assert.Contains(t, failure.Message, elsewhere.URL)

		assertBusy(t, s.answer(sends(http.StatusTemporaryRedirect, "", "Location", "/moved"), s.says(busyTurn)))
	})
}

func TestEnvironmentIsIgnored(t *testing.T) {
	for _, name := range []string{
		"OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN",
		"ANTHROPIC_PROFILE", "GOOGLE_API_KEY", "GOOGLE_CLOUD_PROJECT", "GOOGLE_GENAI_API_VERSION",
	} {
		t.Setenv(name, "ambient")
	}
	t.Setenv("OPENAI_CUSTOM_HEADERS", "X-Custom: ambient")
	t.Setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Custom: ambient")
	t.Setenv("GOOGLE_GENAI_USE_VERTEXAI", "true")
	each(t, func(t *testing.T, s *service) {
		for _, name := range []string{"OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"} {
			t.Setenv(name, s.url+"/ambient")
		}
		s.provider = s.new(providers.Endpoint{BaseURL: s.url + "/prefix/"})
		s.sent(providers.Request{})
		req := s.last()
		assert.Regexp(t, "^/prefix"+s.path, req.URL.Path)
		assert.NotContains(t, fmt.Sprint(req.URL, req.Header), "ambient")
		assert.Empty(t, req.Header.Get("Authorization")+req.Header.Get("X-Goog-Api-Key")+req.Header.Get("X-Api-Key"))
	})
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// offline returns a client that reaches a handler and nothing else.
func offline(handler http.Handler) *http.Client {
	return &http.Client{Transport: roundTripper(func(r *http.Request) (*http.Response, error) {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, r)
		return w.Result(), nil
	})}
}

func TestDefaultEndpoints(t *testing.T) {
	urls := map[string]string{
		"openai-chat": "https://api.openai.com/v1/chat/completions",
		"openai":      "https://api.openai.com/v1/responses",
		"deepseek":    "https://api.deepseek.com/chat/completions",
		"qwen":        "https://dashscope.aliyuncs.com/compatible-mode/v1/chat/completions",
		"anthropic":   "https://api.anthropic.com/v1/messages",
		"gemini":      "https://generativelanguage.googleapis.com/v1beta/models/" + google.model + ":streamGenerateContent?alt=sse",
	}
	each(t, func(t *testing.T, s *service) {
		s.provider = s.new(providers.Endpoint{HTTPClient: offline(s)})
		s.sent(providers.Request{})
		require.Equal(t, urls[s.name], s.last().URL.String())
	})
}

func TestKeepAlivesReachOnDelta(t *testing.T) {
	each(t, func(t *testing.T, s *service) {
		answer := sse(s.events(busyTurn)...)
		s.answer(sends(http.StatusOK, answer))
		without := len(s.deltas)
		s.answer(sends(http.StatusOK, "\n: one\n\n: two\n\n"+answer))
		assert.Len(t, s.deltas, without+3)
	})
}

// The genai SDK panics on some of these.
func TestFieldsOfTheWrongTypeAreMalformed(t *testing.T) {
	for _, stream := range []bool{true, false} {
		s := serve(t, google, stream)
		for _, event := range []string{
			`{"candidates":1}`, `{"candidates":[1]}`, `{"candidates":[{"content":{"parts":[{"inlineData":{"data":"%"}}]}}]}`,
		} {
			failure := s.failure(streams(event))
			assert.Equal(t, providers.Unavailable, failure.Fault, event)
			assert.Contains(t, failure.Message, "malformed")
		}
		unread := `{"candidates":[null,{"citationMetadata":1,"content":{"parts":[null,{"text":"Hi"}]},"finishReason":"STOP"}]}`
		assert.Equal(t, "Hi", s.answer(streams(unread)).Text)
	}
}

// The genai SDK prints a body's error to the standard log.
func TestBrokenStreamLogsNothing(t *testing.T) {
	var logged strings.Builder
	before := log.Writer()
	log.SetOutput(&logged)
	t.Cleanup(func() { log.SetOutput(before) })
	each(t, func(t *testing.T, s *service) {
		failure := s.failure(sends(http.StatusOK, sse(s.events(busyTurn)[0]), "Content-Length", "99999"))
		assert.Contains(t, failure.Message, "broke off")
	})
	assert.Empty(t, logged.String())
}

func TestJSONThatIsNoAnswerIsTransient(t *testing.T) {
	eachMode(t, func(t *testing.T, s *service) {
		for _, body := range []string{`[1]`, `["a"]`, `[null]`, `[[]]`, `{"type":[],"item":1,"response":"a","delta":{}}`} {
			assert.Equal(t, providers.Unavailable, s.failure(sends(http.StatusOK, body)).Fault, body)
		}
	})
}

func TestAnEventTooLargeForOpenAIsSDKIsNotRetried(t *testing.T) {
	huge := `{"type":"response.output_text.delta","delta":"` + strings.Repeat("x", 32<<20) + `"}`
	failure := serve(t, responses, true).failure(streams(huge))
	assert.Equal(t, providers.Rejected, failure.Fault)
	assert.Contains(t, failure.Message, "max_output_tokens")
}
