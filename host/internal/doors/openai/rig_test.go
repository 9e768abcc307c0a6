package openai_test

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	sdk "github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host/internal/doors/doortest"
	"github.com/keel-agents/keel/internal/keeltest"
)

// Both doors are tested from this package, since the SDK is slow to link.
func TestMain(m *testing.M) { os.Exit(keeltest.Main(m)) }

// rig is the doors' rig, with the real SDK as the user ann.
type rig struct {
	*doortest.Rig
	t   *testing.T
	ctx context.Context
	key string
	sdk sdk.Client
}

func newRig(t *testing.T, options ...doortest.Options) *rig {
	t.Parallel()
	r := &rig{Rig: doortest.New(t, options...), t: t, ctx: keeltest.Context(t)}
	r.key = r.Key(events.CallerUser, "ann")
	r.sdk = r.as(r.key)
	return r
}

func (r *rig) as(key string) sdk.Client {
	return sdk.NewClient(option.WithBaseURL(r.URL+"/v1"), option.WithAPIKey(key), option.WithHTTPClient(&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}))
}

// do makes a request as ann, with no SDK.
func (r *rig) do(status int, request, body string, header ...string) gjson.Result {
	r.t.Helper()
	resp := r.Send(r.key, request, body, header...)
	answer, err := io.ReadAll(resp.Body)
	require.NoError(r.t, err)
	require.Equal(r.t, status, resp.StatusCode, "%s", answer)
	assert.NotContains(r.t, string(answer), "HIDDEN")
	return gjson.ParseBytes(answer)
}

// refused checks that the SDK read an error's status and message.
func (r *rig) refused(err error, status int, says string) {
	r.t.Helper()
	var refusal *sdk.Error
	require.ErrorAs(r.t, err, &refusal)
	assert.Equal(r.t, status, refusal.StatusCode)
	assert.Contains(r.t, refusal.Message, says)
	assert.NotContains(r.t, refusal.Message, "HIDDEN")
}

// shown returns the texts of the messages in the model's latest request.
func (r *rig) shown() (texts []string) {
	for _, m := range r.lastRequest().Messages {
		if len(m.ToolCalls) > 0 {
			m.Text = m.ToolCalls[0].Name + "()"
		}
		texts = append(texts, m.Text)
	}
	return texts
}

func (r *rig) lastRequest() keeltest.Request {
	all := r.Model.Requests()
	return all[len(all)-1]
}

// turns returns the inputs of one of ann's sessions.
func (r *rig) turns(session string) (inputs []string) {
	s, err := r.Client.For(events.Caller{Tenant: "acme", User: "ann"}).Session(r.ctx, "default", session)
	require.NoError(r.t, err)
	for _, turn := range s.Turns {
		inputs = append(inputs, turn.Input)
	}
	return inputs
}

func (r *rig) approve(run string) {
	keeltest.Await[events.ApprovalRequested](r.t, r.Client.Follow(r.ctx, run))
	require.NoError(r.t, r.Client.Approve(r.ctx, run, keel.Verdict{}))
}

// loseFirstAnswer has the first answer lost on its way, once the server has made it whole.
func loseFirstAnswer() option.RequestOption {
	lost := false
	return option.WithMiddleware(func(req *http.Request, next option.MiddlewareNext) (*http.Response, error) {
		resp, err := next(req)
		if lost || err != nil {
			return resp, err
		}
		lost = true
		_, _ = io.Copy(io.Discard, resp.Body)
		_ = resp.Body.Close()
		return &http.Response{StatusCode: http.StatusBadGateway, Header: http.Header{"Retry-After-Ms": {"1"}}, Body: io.NopCloser(strings.NewReader("{}"))}, nil
	})
}

// png is an image of one pixel.
const png = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="

func TestTheNpmSDK(t *testing.T) {
	keeltest.NeedsNode(t)
	r := newRig(t)
	cmd := keeltest.Node(t, "testdata/client.mjs", r.URL+"/v1", r.key)
	stderr := &strings.Builder{}
	cmd.Stderr = stderr
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	lines := bufio.NewScanner(stdout)
	var said []string
	for lines.Scan() {
		said = append(said, lines.Text())
		if lines.Text() == "release" {
			r.Release()
		}
	}
	require.NoError(t, cmd.Wait(), "%s", stderr)
	assert.Equal(t, []string{"chat", "responses", "release", "resumed"}, said)
	assert.EqualValues(t, 2, r.Effects.Load(), "one lookup that was repeated, and one close")
}
