//go:build unix

package e2e

import (
	"encoding/json"
	"encoding/xml"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/backtest"
	"github.com/keel-agents/keel/bus"
	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/keeltest"
)

// save writes a run to a file, and returns that file's name.
func (s *shop) save(run string) string {
	lines, _ := s.do(0, "kctl", "replay", "--json", run)
	s.write(run+".jsonl", lines)
	return run + ".jsonl"
}

// kept returns all that the backtests' bucket holds.
func (s *shop) kept() (all string) {
	b, err := bus.New(s.nc)
	require.NoError(s.t, err)
	for msg, err := range b.Streams.Scan(s.ctx, "KV_KEEL_BACKTESTS", ">", 0) {
		require.NoError(s.t, err)
		all += msg.Subject + " " + string(msg.Data) + "\n"
	}
	return all
}

func TestAKilledBacktestPaysForNoAnswerTwice(t *testing.T) {
	var untilHang atomic.Int32
	hanging := make(chan struct{})
	s := newShop(t, func(req keeltest.Request, reply *keeltest.Reply) {
		if untilHang.Add(-1) == 0 {
			hanging <- struct{}{}
			<-reply.Done()
			return
		}
		clerk(req, reply)
	})
	var runs, files []string
	for _, user := range []string{"ann", "bob", "cat"} {
		caller := events.Caller{User: user, Role: events.CallerUser}
		run := s.ask("", keel.Prompt{Session: "s", Text: `look {"secret":"of-` + user + `"}`, PromptOptions: events.PromptOptions{Caller: caller}})
		runs, files = append(runs, run), append(files, s.save(run))
	}
	s.candidate("Be plain.", "Shout.")
	killAt := func(call int32, args ...string) {
		untilHang.Store(call)
		p := s.spawn("kctl", append([]string{"backtest", "--config", "new.yaml", "--ask", "--parallel", "1"}, args...)...)
		keeltest.Receive(t, "the model call to hang", hanging)
		p.kill()
	}
	for _, source := range [][]string{nil, files} {
		killAt(4, source...)
		assert.Equal(t, 3, s.asked(func() {
			results, summary := s.try(1, append(source, "--ask")...)
			assert.Len(t, results, 3)
			assert.Contains(t, summary, "Asking for 2 of 3 runs should cost about $0.0300")
		}))
		assert.Equal(t, 6, s.asked(func() { s.try(1, append(source, "--ask")...) }), "one that has finished leaves no answers")
	}
	left, _ := filepath.Glob(filepath.Join(s.dir, ".*.answers"))
	assert.Empty(t, left)

	killAt(9, "--repeat", "2")
	assert.Equal(t, 18-8, s.asked(func() { s.try(1, "--ask", "--repeat", "2") }), "each repeat is asked, and only once")

	assert.Equal(t, 4, s.asked(func() {
		results, summary := s.try(1, "--ask", "--max-dollars", "0.035", "--junit", "stopped.xml")
		assert.Less(t, len(results), 3)
		assert.Contains(t, summary, "stopped at --max-dollars 0.035")
		assert.Contains(t, s.read("stopped.xml"), `errors="1"`)
	}))
	assert.Equal(t, 2, s.asked(func() { s.try(1, "--ask", "--max-dollars", "1") }))

	// The results of the finished backtests, and the answers of a killed one, go with their runs.
	killAt(6)
	for _, secret := range []string{"of-ann", "of-bob", "of-cat", ".answer."} {
		require.Contains(t, s.kept(), secret)
	}
	s.do(0, "kctl", "backup", "all.zip")
	require.NoError(t, s.client.For(events.Caller{User: "bob", Role: events.CallerUser}).DeleteSession(s.ctx, "", "s"))
	assert.NotContains(t, s.kept(), "bob")
	_, err := s.client.EraseUser(s.ctx, "", "ann", keel.EraseOptions{})
	require.NoError(t, err)
	assert.Empty(t, slices.DeleteFunc(s.filesWith("of-ann"), func(path string) bool { return !strings.Contains(path, ".keel") }))
	keeltest.Eventually(t, "the server to return", func() bool { return s.nc.FlushTimeout(time.Second) == nil })
	reports, err := keeltest.Items(s.client.Backtests(s.ctx, keel.BacktestFilter{}))
	require.NoError(t, err)
	require.NotEmpty(t, reports)
	for _, report := range reports {
		assert.Equal(t, []string{report.Summary.Causes[0].Examples[0]}, report.Summary.Causes[0].Examples)
		assert.Contains(t, report.Summary.Causes[0].Examples[0], runs[2])
	}
	_, summary := s.try(1, "--ask", files[0])
	assert.Contains(t, summary, "not kept", "a saved file does not bring an erased run back")
	_, err = s.client.Prune(s.ctx, time.Now())
	require.NoError(t, err)
	assert.NotRegexp(t, "of-|r_", s.kept())

	s.stop(s.process)
	s.do(0, "kctl", "restore", "all.zip", "--data", "restored")
	s.serve("--data", "restored")
	assert.Contains(t, s.kept(), "of-bob")
}

func TestABacktestsChecksJudgeAndReports(t *testing.T) {
	const hostile = "</p><script>alert(1)</script>]]>\x1b[2J\u202e"
	var noise atomic.Int32
	s := newShop(t, func(req keeltest.Request, reply *keeltest.Reply) {
		var pair struct{ A, B struct{ Text string } }
		_ = json.Unmarshal([]byte(req.Prompt()), &pair) // Only the judge's is JSON.
		system := strings.Join(req.System, " ")
		_, question, isJudge := strings.Cut(system, "The question: ")
		switch isLoud := pair.A.Text == strings.ToUpper(pair.A.Text); {
		case question == "first?", question == "louder?" && isLoud, question == "quieter?" && !isLoud:
			reply.Say("Verdict: B is tempting.\n**Verdict: A**")
		case question == "mute?":
			reply.Say("I cannot say.")
		case isJudge:
			reply.Say("Verdict: B")
		case req.Prompt() == "noisy":
			reply.Say(fmt.Sprint("noise ", noise.Add(1)))
		case req.Prompt() == hostile:
			reply.Say(hostile, system)
		default:
			clerk(req, reply)
		}
	})
	paid := s.ask("", keel.Prompt{Session: "paid", Text: `pay {"amount":70}`})
	s.ask("", keel.Prompt{Session: "noisy", Text: "noisy"})
	s.ask("", keel.Prompt{Session: "hostile", Text: hostile})
	s.ask("", keel.Prompt{Session: "json", Text: "noisy", PromptOptions: events.PromptOptions{OutputSchema: []byte(`{"type":"object"}`)}})
	file := s.save(paid)

	s.candidate("Be plain.", "Shout.")
	_, summary := s.try(0, "--ask", "--session", "paid", "--expect", `output == before.output.upperAscii() && result == null`,
		"--expect", `calls[0].arguments.amount == 70 && usage.dollars <= before.usage.dollars && status == "completed"`)
	assert.Regexp(t, `passes output == .* 0 of 1, 0% \(0% to 79%\) +1 of 1, 100% \(21% to 100%\)`, summary)
	assert.Regexp(t, `(?s)steps +2 +2\ntokens +200 in, 20 out +200 in, 20 out\ndollars +\$0.0200 +\$0.0200\ntime `, summary)
	results, _ := s.try(1, "--ask", "--session", "paid", "--expect", "calls[5].name == 'pay'")
	assert.Contains(t, results[paid].Checks[0].Error, "out of bounds")
	results, _ = s.try(1, "--session", "paid", "--expect", "true")
	assert.Contains(t, results[paid].Checks[0].Error, "without --ask")

	for question, verdict := range map[string]backtest.Verdict{
		"louder?": backtest.Better, "quieter?": backtest.Worse, "first?": backtest.Tie, "mute?": backtest.NotJudged,
	} {
		code := 0
		if verdict == backtest.Worse || verdict == backtest.NotJudged {
			code = 1
		}
		results, summary := s.try(code, "--ask", "--session", "paid", "--judge", question)
		assert.Equal(t, verdict, results[paid].Judgement.Verdict, question)
		assert.Contains(t, summary, "Judged (model-labelled)")
	}

	_, summary = s.try(1, "--ask", "--session", "noisy", "--repeat", "3")
	assert.Regexp(t, `differs from itself: 3 of 3, .* may be noise`, summary)
	_, summary = s.backtest(0, "--ask", "--session", "paid", "--repeat", "2")
	assert.Contains(t, summary, "differs from itself: 0 of 2")

	stdout, stderr := s.do(1, "kctl", "backtest", "--config", "new.yaml", "--ask", "--html", "out/report.html", "--junit", "out/report.xml")
	assert.Contains(t, stderr, "tested 4 of 4")
	page := s.read("out/report.html")
	for _, shown := range []string{stdout + stderr, page, s.read("out/report.xml")} {
		assert.Contains(t, shown, "alert(1)")
		assert.NotRegexp(t, "\x1b|\u202e", shown)
	}
	assert.NotRegexp(t, `<script|src=|href=`, page)
	assert.Contains(t, page, `<span class="added">&#43;Shout.`)
	var junit struct {
		Tests int `xml:"tests,attr"`
		Cases []struct {
			Failure string `xml:"failure"`
		} `xml:"testsuite>testcase"`
	}
	require.NoError(t, xml.Unmarshal([]byte(s.read("out/report.xml")), &junit))
	require.Equal(t, []int{4, 4}, []int{junit.Tests, len(junit.Cases)})
	assert.Contains(t, junit.Cases[1].Failure, "<script>alert(1)</script>]]>")
	written, _ := os.ReadDir(filepath.Join(s.dir, "out"))
	assert.Len(t, written, 2)

	sampled, _ := s.backtest(0, "--sample", "2")
	again, _ := s.try(1, "--sample", "2")
	assert.Len(t, sampled, 2)
	assert.Equal(t, slices.Sorted(maps.Keys(sampled)), slices.Sorted(maps.Keys(again)))
	s.do(0, "kctl", "score", paid, "helpful", "0")
	scored, _ := s.backtest(0, "--score", "helpful<1", "--used-model", "main/m")
	assert.Equal(t, []string{paid}, slices.Collect(maps.Keys(scored)))

	assert.Zero(t, s.asked(func() {
		for _, c := range []struct {
			code       int
			args, want string
		}{
			{1, "--ask --model main/other --max-dollars 5", "needs the price of main/other"},
			{1, "--ask --judge good? --judge-model main/other --max-dollars 5", "needs the price of main/other"},
			{1, "--model nobody/m", "--model"},
			{1, "--agent nobody", "nothing was tested"},
			{1, "--ask --html out", "it is a folder"},
			{1, "keel.yaml", "not a run as kctl replay --json saves one"},
			{2, "--ask --max-dollars 0", "above 0"},
			{2, "--repeat 2", "needs --ask"},
			{2, "--expect outptu", "not valid CEL"},
			{2, file + " --since 1h", "either files, or filters"},
		} {
			_, message := s.try(c.code, strings.Fields(c.args)...)
			assert.Contains(t, message, c.want, c.args)
		}
		s.candidate("system: Be plain.", "options: {extra: {top_p: 1, tools: [{type: mcp}]}}")
		_, message := s.try(1, "--ask")
		assert.Contains(t, message, "extra.tools, by which its provider might run a tool")
	}))

	// As in CI: no runtime, and none of the tools' secrets.
	s.stop(s.process)
	s.candidate("Be plain.", "Shout.", "{subject: shop.pay}", `{http: {url: "${SHOP_URL}"}}`)
	results, summary = s.try(1, "--ask", file)
	assert.Equal(t, backtest.Changed, results[paid].Outcome)
	assert.Contains(t, summary, "not kept")
	s.candidate("Be plain.", "Shout.", "retry_for: 0s", "requests_per_minute: 120")
	began := time.Now()
	s.try(1, "--ask", file)
	assert.GreaterOrEqual(t, time.Since(began), time.Second/2, "its two calls are half a second apart")
}

func TestABacktestAgainstLlamaCpp(t *testing.T) {
	url := os.Getenv("KEEL_TEST_LLAMA")
	if url == "" {
		t.Skip("needs a llama.cpp server in KEEL_TEST_LLAMA; .ci/run starts one")
	}
	s := &shop{rig: newRig(t, strings.ReplaceAll(`
providers:
  chat: {type: openai-chat, base_url: $URL/v1, api_key: test-key}
  responses: {type: openai, base_url: $URL/v1, api_key: test-key}
  messages: {type: anthropic, base_url: $URL, api_key: test-key}
models:
  chat: {provider: chat, id: tiny}
  responses: {provider: responses, id: tiny}
  messages: {provider: messages, id: tiny, max_output_tokens: 500}
agents:
  default:
    model: chat
    system: Be plain.
    permissions: {tools: {allow: [get_weather]}}
tools:
  get_weather: {subject: weather, parameters: {type: object, properties: {city: {type: string}}, required: [city]}}
`, "$URL", url), echo)}
	s.serve()
	s.service("weather", func(*nats.Msg) string { return fmt.Sprint("sunny ", s.calls.Add(1)) })
	run := s.say("Weather?")

	s.candidate("Be plain.", "Be brief.")
	for _, model := range []string{"chat", "responses", "messages"} {
		results, _ := s.try(0, "--ask", "--model", model, "--repeat", "1", "--expect", `output.contains("sunny") && calls[0].status == "ok"`)
		assert.Equal(t, backtest.Same, results[run].Outcome, model)
		assert.Equal(t, model+"/tiny", results[run].After.Model)
		assert.Equal(t, []backtest.Repeat{{Outcome: backtest.Same, Passed: []bool{true}}}, results[run].Repeats, model)
		assert.Positive(t, results[run].Paid.Input, model)
	}
	s.candidate("subject: weather,", `subject: weather, bind: {units: '"metric"'},`)
	results, _ := s.try(1, "--ask", "--model", "responses")
	require.Equal(t, backtest.Diverged, results[run].Outcome)
	assert.JSONEq(t, `{"city":"Paris","units":"metric"}`, string(results[run].Divergence.New.Arguments))
	assert.EqualValues(t, 1, s.calls.Load())
}

// peakMemory waits for a process to exit, and returns its peak resident set in megabytes, or 0 where there is
// no /proc. The peak in its rusage would be this process's, which it had before its exec.
func peakMemory(p *process) (megabytes float64) {
	for {
		select {
		case <-p.exited:
			return megabytes
		case <-time.After(20 * time.Millisecond):
		}
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid))
		if _, line, found := strings.Cut(string(status), "VmHWM:"); found {
			kilobytes, _ := strconv.ParseFloat(strings.Fields(line)[0], 64)
			megabytes = kilobytes / 1024
		}
	}
}

// BenchmarkBacktest is kctl backtest with no model, on runs of two steps whose system prompt and
// approval both change. It reports the runs a second and kctl's peak memory, for a tenth of the runs and for all.
func BenchmarkBacktest(b *testing.B) {
	const runs, sessions = 10_000, 100
	s := newShop(b, clerk)
	for i := range runs / sessions {
		var last []string
		for j := range sessions {
			p := keel.Prompt{Text: `pay {"amount":70}`}
			p.Labels = map[string]string{"tenth": fmt.Sprint((i + j) % 10)}
			ref, err := s.client.Prompt(b.Context(), "", p)
			require.NoError(b, err)
			last = append(last, ref.Run)
		}
		for _, run := range last {
			keeltest.Collect(b, s.client.Follow(b.Context(), run))
		}
	}
	s.candidate("> 500", "> 50", "Be plain.", "Shout.")
	measure := func(count int, args ...string) (perSecond, megabytes float64) {
		began := time.Now()
		p := s.spawn("kctl", append([]string{"backtest", "--config", "new.yaml"}, args...)...)
		megabytes = peakMemory(p)
		require.Contains(b, p.stdout.String(), fmt.Sprintf("%d runs: 0 same, %[1]d changed", count))
		return float64(count) / time.Since(began).Seconds(), megabytes
	}
	for b.Loop() {
		_, few := measure(runs/10, "--label", "tenth=0")
		rate, all := measure(runs)
		b.ReportMetric(rate, "runs/s")
		b.ReportMetric(few, "peak-MB-of-1000")
		b.ReportMetric(all, "peak-MB-of-10000")
	}
}
