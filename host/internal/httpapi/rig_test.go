package httpapi_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/internal/keeltest"
)

func TestMain(m *testing.M) {
	keeltest.ForgetKeys()
	os.Exit(m.Run())
}

// The secrets are those of the schemes' test vectors.
const (
	gitHubSecret   = "It's a Secret to Everybody"
	standardSecret = "whsec_a2VlbC1leGFtcGxlLXNlY3JldC0yNC1i"

	config = `
providers:
  main: {type: openai-chat, base_url: "$MODEL", retry_for: 0s}
agents:
  default:
    model: main/m
    permissions: {tools: {allow: [cwd, wait_for_event]}, skills: {allow: ["*"]}}
    approve: [cwd]
    wait_on: [shop.shipments.>]
webhooks:
  github: {subject: hooks.github, scheme: github, secret: "` + gitHubSecret + `"}
  billing: {subject: hooks.billing, scheme: standard, secret: ` + standardSecret + `}
`
)

// rig is a host with an embedded server, a skill that its webhooks trigger, and a client of its HTTP port.
type rig struct {
	t     testing.TB
	ctx   context.Context
	dir   string
	opts  host.Options
	host  *host.Host
	url   string
	model *keeltest.Model
	spec  *spec
	http  *http.Client
}

func newRig(t testing.TB, opts host.Options, handle func(keeltest.Request, *keeltest.Reply)) *rig {
	return newRigWith(t, config, opts, handle)
}

func newRigWith(t testing.TB, config string, opts host.Options, handle func(keeltest.Request, *keeltest.Reply)) *rig {
	if test, ok := t.(*testing.T); ok {
		test.Parallel()
	}
	r := &rig{t: t, ctx: keeltest.Context(t), dir: t.TempDir(), opts: opts, model: keeltest.NewModel(t, handle), spec: readSpec(t)}
	r.http = &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	r.write("skills/hooks/SKILL.md", "---\ndescription: Reads hooks.\ntrigger:\n  type: event\n  event: hooks.>\n"+
		"  filter: '!(\"X-GitHub-Event\" in headers) || headers[\"X-GitHub-Event\"] != \"ping\"'\n---\nRead it.")
	r.opts.Config, r.opts.Data = r.write("keel.yaml", config), filepath.Join(r.dir, ".keel")
	r.opts.Open = true // But for a token that the test gives.
	r.opts.HTTP = fmt.Sprint("127.0.0.1:", keeltest.FreePort(t))
	r.opts.Logger = slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelError}))
	r.start()
	return r
}

func (r *rig) write(name, content string) string {
	path := filepath.Join(r.dir, name)
	require.NoError(r.t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(r.t, os.WriteFile(path, []byte(strings.ReplaceAll(content, "$MODEL", r.model.URL)), 0o600))
	return path
}

func (r *rig) start() {
	h, err := host.Start(r.ctx, r.opts)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { require.NoError(r.t, h.Close()) })
	r.host, r.url = h, h.HTTPURL()
}

func (r *rig) restart() {
	require.NoError(r.t, r.host.Close())
	r.start()
}

// send makes a request such as "GET /v1/runs", with headers as names and values.
func (r *rig) send(request, body string, header ...string) *http.Response {
	r.t.Helper()
	method, path, _ := strings.Cut(request, " ")
	req, err := http.NewRequestWithContext(r.ctx, method, r.url+path, strings.NewReader(body))
	require.NoError(r.t, err)
	for pair := range slices.Chunk(header, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	req.Host = req.Header.Get("Host")
	resp, err := r.http.Do(req)
	require.NoError(r.t, err)
	return resp
}

// try returns an answer that agrees with openapi.yaml.
func (r *rig) try(request, body string, header ...string) (status int, answer gjson.Result) {
	r.t.Helper()
	resp := r.send(request, body, header...)
	defer resp.Body.Close()
	got, err := io.ReadAll(resp.Body)
	require.NoError(r.t, err)
	r.spec.check(resp)(got)
	return resp.StatusCode, gjson.ParseBytes(got)
}

func (r *rig) do(status int, request, body string, header ...string) gjson.Result {
	r.t.Helper()
	got, answer := r.try(request, body, header...)
	require.Equal(r.t, status, got, "%s: %s", request, answer.Raw)
	return answer
}

// refused checks an error's status, and that it names its cause or its fix.
func (r *rig) refused(status int, says, request, body string, header ...string) {
	r.t.Helper()
	require.Contains(r.t, r.do(status, request, body, header...).Get("detail").String(), says, request)
}

func (r *rig) prompt(body string) string {
	r.t.Helper()
	return r.do(202, "POST /v1/agents/default/runs", body).Get("run").String()
}

// finish waits for a run's end.
func (r *rig) finish(run string) keeltest.Log {
	r.t.Helper()
	return keeltest.Collect(r.t, r.host.Client().Follow(r.ctx, run))
}

// awaitRuns waits for a number of completed runs, and returns all that there are.
func (r *rig) awaitRuns(n int) (all []keel.Run) {
	r.t.Helper()
	keeltest.Eventually(r.t, fmt.Sprint(n, " runs"), func() bool {
		all = nil
		for run, err := range r.host.Client().Runs(r.ctx, keel.Filter{}) {
			require.NoError(r.t, err)
			all = append(all, run)
		}
		return len(all) >= n && !slices.ContainsFunc(all, func(run keel.Run) bool { return run.Status != events.StatusCompleted })
	})
	return all
}

// reader reads server-sent events.
type reader struct {
	io.Closer
	t     testing.TB
	lines *bufio.Reader
	check func([]byte)
}

type message struct {
	id    string
	event events.Event
}

func (r *rig) stream(path string, header ...string) *reader {
	r.t.Helper()
	resp := r.send("GET "+path, "", header...)
	r.t.Cleanup(func() { _ = resp.Body.Close() })
	require.Equal(r.t, http.StatusOK, resp.StatusCode, path)
	return &reader{Closer: resp.Body, t: r.t, lines: bufio.NewReader(resp.Body), check: r.spec.check(resp)}
}

// until returns the messages up to the first of a type, or to the stream's end.
func (s *reader) until(last events.Type) []message {
	var all []message
	for m := (message{}); ; {
		line, err := s.lines.ReadString('\n')
		if err != nil {
			require.ErrorIs(s.t, err, io.EOF)
			return all
		}
		switch field, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ": "); {
		case field == "id":
			m.id = value
		case field == "data":
			s.check([]byte(value))
			require.NoError(s.t, m.event.UnmarshalJSON([]byte(value)))
		case line == "\n" && m.event.Data != nil:
			all = append(all, m)
			if m.event.Type() == last {
				return all
			}
			m = message{}
		default:
			require.Empty(s.t, field, "a browser's onmessage would miss this")
		}
	}
}

func (s *reader) rest() []message { return s.until("") }

// obey is a model that calls cwd, waits or fails if it is told to, and otherwise repeats the prompt word by word.
func obey(req keeltest.Request, reply *keeltest.Reply) {
	switch prompt := req.Prompt(); {
	case req.Results() != nil:
		reply.Say(req.Results()...)
	case prompt == "call":
		reply.Call("cwd", "{}")
	case prompt == "build":
		reply.Call("build", "{}")
	case prompt == "ask":
		reply.Call("ask_user", `{"question": "Now?"}`)
	case prompt == "wait":
		reply.Call("wait_for_event", `{"subject": "shop.shipments.7"}`)
	case prompt == "fail":
		reply.Fail(http.StatusBadRequest, "no")
	default:
		reply.Say(strings.SplitAfter(prompt, " ")...)
	}
}
