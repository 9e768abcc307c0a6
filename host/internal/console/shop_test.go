package console_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools"
)

// The tests run the agents of a made-up shop, on a scripted model.

const shopConfig = `
models:
  large: {provider: demo, price: {input: 3, output: 15}}
  small: {provider: demo, price: {input: 0.8, output: 4}}
agents:
  support:
    model: large
    system: You answer order questions for an outdoor shop. Look things up before you promise anything.
    permissions:
      tools: {allow: [lookup_order, track_parcel, refund, send_email, ask_user]}
      skills: {allow: ["*"]}
      subagents: {allow: [policy]}
    approve: [{tool: refund, when: args.amount > 50, timeout: 24h}]
  policy:
    description: Answers questions about the returns policy.
    model: small
    memory: {max_messages: 4, keep_messages: 1}
    permissions: {tools: {allow: [search_docs, send_email, refund]}}
    approve: [refund]
`

var shopSkills = map[string]string{
	"payment-triage": `{description: "Decides whether to retry a failed payment, or to write to the customer.", tags: [payments, finance],
  tools: [lookup_order, send_email], trigger: {type: event, event: shop.payments.failed, agent: support, filter: data.amount > 100}}`,
	"morning-digest": `{description: Sums up yesterday's late parcels and open refunds for the team., tags: [reports],
  trigger: {type: schedule, cron: "0 7 29 2 *", agent: support}}`,
	"house-style": `{description: "How we write to customers: short, warm and exact.", tags: [writing]}`,
}

const (
	askRefund = "Order 4821 arrived with a torn tent. Can I get my money back?"
	askParcel = "Where is my parcel? It was due on Tuesday."
	askEmail  = "Send me the invoice for order 5107, please."
	askDraft  = "Write to the customer."
	askSizes  = "Do the Ridgeline boots run small?"
	askFlaky  = "Change the delivery address of order 5230."
	askPolicy = "Is a tent that arrived torn refundable without a return?"
	// askSlowly is answered in two halves, the second when the test lets it.
	askSlowly = "Tell me about the Ridgeline boots."
	// askMany starts more sub-agents than a browser has connections.
	askMany = "Ask eight experts."
	// askHelper has a sub-agent follow askEmail, and another askHidden.
	askHelper = "Have someone send the invoice, and the money."
	askHidden = "Refund the order with the odd number."
	// askTwoRefunds makes a small refund, and a large one as soon as that is done.
	askTwoRefunds = "Refund the socks, then the rest."
	// askBothRefunds makes those two at once.
	askBothRefunds = "Refund the socks along with the rest."
	// askUnclear leads to two questions.
	askUnclear = "It is broken."
	// askRisky has a call whose outcome is unknown, then one that needs approval, and then fails as askFlaky does.
	askRisky = "Mail me, and refund the tent."
	// askDoomed fails in its first step.
	askDoomed = "Is anybody there?"
	// askMarkdown is answered in two halves, as askSlowly is.
	askMarkdown = "Compare the boots."
	// askUnmetered is answered with no usage.
	askUnmetered = "Is advice free?"

	// summary answers whatever has no script.
	summary = "The customer's tent arrived torn, which is refunded in full with no return."
	markup  = `<img id=injected src=x onerror=alert(1)>`
)

const markdown = "## Boots\n\n- **Light**, from R&amp;D\n- See [the shop](https://shop.invalid/)\n\n| Model | Price |\n|---|--:|\n| Ridgeline | 189 |\n\n" +
	"```\nif a < b && *c*\n```\n\n" + markup + "\n\n![a boot](https://shop.invalid/boot.png) [script](javascript:void(0)) [inside](#/runs)\n\n" +
	"They are light, and they last."

func answer(reasoning, text string, namesAndArguments ...string) events.LLMResponse {
	r := events.LLMResponse{Reasoning: reasoning, Text: text, Finish: events.FinishStop}
	for pair := range slices.Chunk(namesAndArguments, 2) {
		r.ToolCalls, r.Finish = append(r.ToolCalls, events.NewToolCall("", pair[0], pair[1])), events.FinishToolCalls
	}
	return r
}

// scripts has each prompt's steps. {{result}} is the latest tool's output.
var scripts = map[string][]events.LLMResponse{
	askRefund: {
		answer("I need the order and its delivery date before I can say what the policy allows.", "I'm sorry about the tent. Let me look at the order.",
			"lookup_order", `{"id":"4821"}`, "track_parcel", `{"id":"4821"}`),
		answer("", "", "agent__policy", `{"task":"`+askPolicy+`"}`),
		answer("It was delivered three days ago, well within 30 days, so the whole price is due.", "",
			"refund", `{"id":"4821","amount":189,"note":"Tent torn on arrival.\nNo return needed."}`),
		answer("", "I've refunded $189.00 to your card, and it should arrive within five days. You don't need to send the tent back."),
	},
	askUnclear: {
		answer("", "", "ask_user", `{"question":"Which one? `+markup+`","options":["The tent","The boots"]}`),
		answer("", "", "ask_user", `{"question":"What is wrong with it?"}`),
		answer("", "Noted: {{result}}"),
	},
	askPolicy:      {answer("", "", "search_docs", `{"id":"damaged on arrival"}`), answer("", "Yes. Goods damaged on arrival are refunded in full within 30 days, with no return.")},
	askParcel:      {answer("", "", "track_parcel", `{"id":"4977"}`), answer("", "The carrier says: {{result}}")},
	askEmail:       {answer("", "", "send_email", `{"id":"5107"}`), answer("", "I can't tell whether the invoice went out. Please check your inbox, and tell me if it isn't there.")},
	askSizes:       {answer("", "By about half a size. If you wear thick socks, go one size up.")},
	askFlaky:       {answer("", "", "lookup_order", `{"id":"5230"}`), answer("", "The address is changed.")},
	askDraft:       {answer("", "", "lookup_order", `{"id":"1"}`), answer("", "Sent.")},
	askSlowly:      {answer("", "They are light, and they last.")},
	askMany:        {answer("", "", slices.Repeat([]string{"agent__policy", `{"task":"` + askSlowly + `"}`}, 8)...), answer("", "All agree.")},
	askHelper:      {answer("", "", "agent__policy", `{"task":"`+askEmail+`"}`), answer("", "", "agent__policy", `{"task":"`+askHidden+`"}`), answer("", "Done.")},
	askHidden:      {answer("", "", "refund", `{"id":"12\u202e43\u200b\u001b","amount":99,"account":9007199254740993}`), answer("", "{{result}}")},
	askTwoRefunds:  {answer("", "", "refund", `{"id":"1","amount":60}`), answer("", "", "refund", `{"id":"2","amount":9000}`), answer("", "Both are paid.")},
	askBothRefunds: {answer("", "", "refund", `{"id":"1","amount":60}`, "refund", `{"id":"2","amount":9000}`), answer("", "Both are paid.")},
	askRisky:       {answer("", "", "send_email", `{"id":"1"}`), answer("", "", "refund", `{"id":"1","amount":189}`), answer("", "Sorry.")},
	askMarkdown:    {answer("", markdown)},
	markup:         {answer(markup, markup, "track_parcel", `{"id":"`+markup+`"}`), answer("", "{{result}}")},
}

// generate follows the script of the latest prompt.
func (r *rig) generate(ctx context.Context, req providers.Request) (events.LLMResponse, error) {
	prompt, taken, size := "", 0, 0
	for _, m := range req.Messages {
		size += len(m.Text)
		if m.Role == events.RoleUser && !m.Internal {
			prompt, taken = m.Text, 0
		} else if m.Role == events.RoleAssistant {
			taken++
		}
	}
	response := answer("", summary)
	if steps := scripts[prompt]; taken < len(steps) {
		response = steps[taken]
	}
	flaky := prompt == askFlaky && taken == 1 || prompt == askRisky && taken == 2
	if flaky && !r.fixed.Load() || prompt == askDoomed {
		return events.LLMResponse{}, errors.New("the account is out of credit")
	}
	response.Text = strings.ReplaceAll(response.Text, "{{result}}", req.Messages[len(req.Messages)-1].Text)
	response.ToolCalls = slices.Clone(response.ToolCalls)
	response.Usage = events.Usage{Input: 1400 + size, Output: 40 + len(response.Reasoning+response.Text)}
	r.dawdle(6 * response.Usage.Output)
	if prompt == askUnmetered {
		response.Usage = events.Usage{}
	}
	if prompt == askDraft && taken == 0 {
		for _, piece := range []string{`{"id":"<b>Dear\n`, `Ann`} {
			req.OnDelta(providers.Delta{ToolCall: &events.ToolCallChunk{Name: "lookup_order", Arguments: piece}})
		}
		select {
		case <-r.goOn:
		case <-ctx.Done():
		}
	}
	if first, second, ok := strings.Cut(response.Text, " and "); ok && (prompt == askSlowly || prompt == askMarkdown) && req.OnDelta != nil {
		req.OnDelta(providers.Delta{Text: first})
		select {
		case <-r.goOn:
		case <-ctx.Done():
			return events.LLMResponse{}, ctx.Err()
		}
		req.OnDelta(providers.Delta{Text: " and " + second})
	}
	return response, nil
}

// dawdle gives the bars of a screenshot some length.
func (r *rig) dawdle(ms int) {
	if screenshots != "" {
		time.Sleep(time.Duration(ms) * time.Millisecond)
	}
}

func (r *rig) tools() []tools.Tool {
	type arguments struct {
		ID      string  `json:"id"`
		Amount  float64 `json:"amount,omitempty"`
		Account int64   `json:"account,omitempty"`
		Note    string  `json:"note,omitempty"`
	}
	canned := func(name, description string, ms int, output string, opts ...tools.Option) tools.Tool {
		return tools.Func(name, description, func(_ context.Context, _ tools.Call, in arguments) (string, error) {
			r.dawdle(ms)
			return strings.ReplaceAll(output, "{{id}}", in.ID), nil
		}, opts...)
	}
	hang := func(ctx context.Context, _ tools.Call, _ arguments) (string, error) {
		<-ctx.Done()
		return "", ctx.Err()
	}
	return []tools.Tool{
		canned("lookup_order", "Finds an order.", 240, `{"id":"{{id}}","items":["Alpine 2 tent"],"total":189,"paid":true}`, tools.Idempotent()),
		canned("track_parcel", "Asks the carrier where an order is.", 620, "Order {{id}} was delivered three days ago.", tools.Idempotent()),
		canned("search_docs", "Searches the handbook.", 180, "4.2 Goods damaged on arrival are refunded in full within 30 days.", tools.Idempotent()),
		canned("refund", "Pays money back.", 480, "Refunded."),
		tools.Func("send_email", "Writes to the customer.", hang, tools.Timeout(500*time.Millisecond)),
	}
}
