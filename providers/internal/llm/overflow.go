package llm

import (
	"encoding/json"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/keel-agents/keel/providers"
)

// Every server words an overflow in its own way. So it is known by any of: the status; a code;
// a word for what was sent beside a word for excess; or two figures, of which the larger is
// in tokens or about the request's size. All of these patterns are for text in lower case.
var (
	overflowCode = regexp.MustCompile(`context_length_exceeded|exceed_context_size|context_?window_?exceeded|request_too_large|` +
		`tokens_limit_reached|max_prompt_tokens|range of input length|` +
		`max_tokens must be at least 1, got (-|0)`) // vLLM, when the prompt leaves no room for an answer
	window = regexp.MustCompile(`context.(length|size|window|limit)|n_ctx|num_ctx|model.len|seq(uence)?.len|kv.cache|上下文`)
	sent   = regexp.MustCompile(`\b(context|tokens?|prompt|inputs?|request|messages?|conversation|payload|body|entity|content|text)\b|_tokens|输入`)
	excess = regexp.MustCompile(`too.(long|large|big|many.(\w+ ){0,2}(tokens|bytes))|exceed|overflow|(greater|larger|longer|more) than|` +
		`(not|n't|cannot) fit|must (be|have) (<|less|fewer|at most)|maximum context|(over|beyond|above) the|is full|reduce the|超|过长`)
	// otherLimit matches limits that a shorter conversation does not help with.
	otherLimit = regexp.MustCompile(`deadline|timed? ?out|\brate\b|rate_?limit|throttl|queue|concurren|quota|budget|retries|please wait|per (min|sec|hour|day)|` +
		`image|pixel|\bpdf|schema|\btools\b|\bfunctions\b|[._]id\b|\.name\b|temperature|top_[pk]`)
	// outputLimit matches a complaint about the limit on the answer, and alsoInput one that counts the request too.
	outputLimit = regexp.MustCompile(`max_?(new_|completion_|output_?)?tokens|(output|completion) tokens`)
	alsoInput   = regexp.MustCompile(`context|prompt|input|messages`)
)

// isOverflow reports whether an error says that the request is too large. evidence is its
// message and codes, and size is the request's in bytes, or 0 if that is not known.
func isOverflow(status int, evidence string, size int64) bool {
	limit, count := figuresIn(evidence)
	switch {
	case status == http.StatusRequestEntityTooLarge, overflowCode.MatchString(evidence):
		return true
	case status == http.StatusTooManyRequests, strings.Contains(evidence, "rate_limit"):
		// Waiting does not help a request that is larger than a whole minute's allowance.
		return strings.Contains(evidence, "request too large") || strings.Contains(evidence, "requested") && limit > 0 && count > limit
	case status == http.StatusUnauthorized, status == http.StatusNotFound:
		return false
	case window.MatchString(evidence) && excess.MatchString(evidence):
		return true
	case otherLimit.MatchString(evidence), isAboutOutputLimit(evidence):
		return false
	case sent.MatchString(evidence) && excess.MatchString(evidence):
		// A proxy's outage can exceed many things.
		return status <= http.StatusInternalServerError && status != http.StatusForbidden || strings.Contains(evidence, "too l")
	}
	// A token is from about 1 to 10 bytes of a request.
	aboutItsSize := int64(count) >= size/10 && int64(count) <= size+size/10
	return (status == http.StatusBadRequest || status == http.StatusUnprocessableEntity) && limit > 0 && count > limit &&
		(aboutItsSize || strings.Contains(evidence, "token"))
}

func isAboutOutputLimit(evidence string) bool {
	return outputLimit.MatchString(evidence) && !alsoInput.MatchString(evidence)
}

// leastFigure is above statuses and counts of messages, and below any real limit.
const leastFigure = 512

var (
	thousands = regexp.MustCompile(`(\d),(\d{3})\b`)
	// figure matches a number that is no part of an id, a date or a fraction.
	figure = regexp.MustCompile(`(?:^|[\s(\[<>=:"'\p{Han}])(\d{3,9})(?:$|[\s)\],;"'\p{Han}]|\.(?:\s|$))`)
	// namedLimit and namedCount match a figure by the words around it.
	namedLimit = regexp.MustCompile(`(?:n_ctx|num_ctx|context.(?:length|size|window|limit)|model.len(?:gth)?|limit|allowed|maximum|max(?:imum)? (?:size|length)|` +
		`at most|<=|\[1,)(?: (?:is|of|only|tokens))*[\s:=(]*(\d{3,9})\b|(\d{3,9}) (?:tokens )?maximum`)
	namedCount = regexp.MustCompile(`(?:requested|resulted in|contains|given|n_keep|n_prompt_tokens|token count|request has)(?: about)?[\s:=(]*(\d{3,9})\b`)
	// difference matches a figure that is neither the limit nor the count.
	difference = regexp.MustCompile(`\b(by|used) \d+`)
)

// figuresIn returns the limit that an error names, and its count of the request. Each is 0 if it is not clear.
func figuresIn(evidence string) (limit, count int) {
	for range 2 { // The groups of a million overlap.
		evidence = thousands.ReplaceAllString(evidence, "$1$2")
	}
	evidence = difference.ReplaceAllString(evidence, "")
	first := func(figures []int) int { return append(figures, 0)[0] }
	limit, count = first(matchFigures(namedLimit, evidence)), first(matchFigures(namedCount, evidence))
	// Spaces are doubled, since neighbouring figures would share one.
	all := matchFigures(figure, strings.ReplaceAll(evidence, " ", "  "))
	slices.Sort(all)
	all = slices.Compact(all)
	if len(all) == 2 && !outputLimit.MatchString(evidence) && limit != all[1] && count != all[0] {
		return all[0], all[1]
	}
	return limit, count
}

func matchFigures(pattern *regexp.Regexp, evidence string) []int {
	var figures []int
	for _, match := range pattern.FindAllStringSubmatch(evidence, -1) {
		if n, _ := strconv.Atoi(strings.Join(match[1:], "")); n >= leastFigure {
			figures = append(figures, n)
		}
	}
	return figures
}

// noteLimit gives an overflow the figures that its words or llama.cpp's fields have.
func noteLimit(failure *providers.Error, r report) {
	message := strings.ToLower(failure.Message)
	limit, count := figuresIn(message)
	inTokens := strings.Contains(message, "token") || window.MatchString(message)
	switch {
	case r.Window != nil:
		_ = json.Unmarshal(r.Window, &failure.MaxTokens)
		_ = json.Unmarshal(r.PromptTokens, &failure.Tokens)
	case !inTokens && strings.Contains(message, "bytes"):
		failure.MaxBytes = limit
	case inTokens, strings.Contains(message, "input length"):
		failure.MaxTokens, failure.Tokens = limit, count
	}
}

// checkQuota makes an overflow of Gemini's rate limit on input, if the request alone seems
// to be over it. Its error names the limit, and has the same words whether waiting helps or not.
func checkQuota(failure *providers.Error, req providers.Request) {
	_, quota, found := strings.Cut(failure.Message, "input_token_count")
	limits := matchFigures(namedLimit, quota)
	if !found || len(limits) == 0 || failure.Fault != providers.Unavailable {
		return
	}
	const bytesPerToken = 4
	size := 0
	for _, m := range req.Messages {
		size += m.Size()
	}
	if size/bytesPerToken > limits[0] {
		failure.Fault, failure.MaxTokens, failure.RetryAfter = providers.Overflow, limits[0], 0
	}
}
