package notify

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	standard "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/expr"
	"github.com/keel-agents/keel/internal/naming"
	"github.com/keel-agents/keel/internal/text"
)

// maxName bounds an endpoint's name, which is in keys.
const maxName = 64

// Config is an entry under notify.
type Config struct {
	// URL is where the events are posted.
	URL string `yaml:"url"`
	// Secret signs them as Standard Webhooks does. It is base64, usually after whsec_. Without it, they are not signed.
	Secret *string `yaml:"secret"`
	// On is the types of event to post, such as run.ended or tool.*. Without it, only the triggers that name the endpoint send to it.
	On []string `yaml:"on"`
	// Filter is a CEL condition over event and data, which those events must also pass.
	Filter string `yaml:"filter"`
	// Body is posted as JSON in place of the CloudEvent. Its strings are templates over event, data and link.
	Body json.RawMessage `yaml:"body"`
}

// Endpoint is a [Config] that has been checked. It is safe for concurrent use.
type Endpoint struct {
	url    *url.URL
	signer *standard.Webhook
	on     []string
	filter *expr.Expr
	body   *expr.Document
}

// Compile checks the entry of a name. With an error, key is the one at fault, or "" for the name.
// No error quotes the URL or the secret.
func (c Config) Compile(name string) (_ *Endpoint, key string, err error) {
	if name == "" || len(name) > maxName || naming.Escape(name) != name {
		return nil, "", fmt.Errorf("an endpoint's name is up to %d letters, digits, _ or -", maxName)
	}
	e := &Endpoint{on: c.On}
	e.url, err = url.Parse(strings.TrimSpace(c.URL))
	if err != nil || e.url.Scheme != "http" && e.url.Scheme != "https" || e.url.Hostname() == "" {
		return nil, "url", errors.New("expected a URL that begins with https:// or http://")
	}
	if strings.Contains(c.URL, "{{") {
		return nil, "url", errors.New("a URL is not a template, so that no run can choose where it is posted; add an endpoint for each URL")
	}
	if c.Secret != nil {
		e.signer, err = newSigner(strings.TrimSpace(*c.Secret))
		if err != nil {
			return nil, "secret", err
		}
	}
	if err := checkTypes(c.On); err != nil {
		return nil, "on", err
	}
	if c.Filter != "" {
		if len(c.On) == 0 {
			return nil, "filter", errors.New("a filter narrows the events that on names, and there are none; add on: [run.ended]")
		}
		e.filter, err = expr.CompileCondition(c.Filter, "event", "data")
		if err != nil {
			return nil, "filter", err
		}
	}
	if len(c.Body) > 0 {
		e.body, err = expr.ParseDocument(c.Body, "event", "data", "link")
		if err != nil {
			return nil, "body", err
		}
	}
	return e, "", nil
}

func newSigner(secret string) (*standard.Webhook, error) {
	if secret == "" { // A variable that is set to nothing must not turn signing off.
		return nil, errors.New("the secret is empty; set its variable, or remove the key to post unsigned requests")
	}
	signer, err := standard.NewWebhook(secret)
	if err != nil || secret == "whsec_" {
		return nil, errors.New("the secret must be base64, usually after whsec_; openssl rand -base64 32 makes one")
	}
	return signer, nil
}

func checkTypes(patterns []string) error {
	var logged []string
	for _, kind := range events.Types() {
		if kind != events.TypeLLMChunk {
			logged = append(logged, string(kind))
		}
	}
	for _, pattern := range patterns {
		if pattern == string(events.TypeLLMChunk) {
			return errors.New("llm.chunk is not logged, so it cannot be posted; llm.response has the whole answer")
		}
		if !slices.ContainsFunc(logged, func(kind string) bool { return text.MatchesAny([]string{pattern}, kind) }) {
			return fmt.Errorf("there is no type of event %q; %s", text.Line(pattern, 40), text.Hint(pattern, logged))
		}
	}
	return nil
}

// takes reports whether on names a type of event.
func (e *Endpoint) takes(kind events.Type) bool { return text.MatchesAny(e.on, string(kind)) }

// matches reports whether on names an event, and it passes the filter.
func (e *Endpoint) matches(event events.Event) (bool, error) {
	if !e.takes(event.Type()) || e.filter == nil {
		return e.takes(event.Type()), nil
	}
	vars, err := variables(event)
	if err != nil {
		return false, err
	}
	return e.filter.Bool(vars)
}

// render returns what is posted for an event, and its media type. link leads to the event's run.
func (e *Endpoint) render(event events.Event, link string) (body []byte, mediaType string, _ error) {
	if e.body == nil {
		body, err := event.MarshalJSON()
		return body, "application/cloudevents+json", err
	}
	vars, err := variables(event)
	if err != nil {
		return nil, "", err
	}
	if e.url.Hostname() == "hooks.slack.com" {
		vars["event"], vars["data"] = escapeForSlack(vars["event"]), escapeForSlack(vars["data"])
	}
	vars["link"] = expr.String(link)
	body, err = e.body.Render(vars)
	return body, "application/json", err
}

// variables gives an event's attributes and data, as a trigger's expressions have them.
func variables(event events.Event) (expr.Vars, error) {
	raw, err := events.Encode(event.Data)
	if err != nil {
		return nil, err
	}
	event.Data = events.Raw{Kind: raw.Kind}
	attributes, err := event.MarshalJSON()
	return expr.Vars{"event": attributes, "data": raw.JSON}, err
}

// slackEscapes works on JSON, which may spell each character in two ways. It passes over an
// escaped backslash, so that what follows one is not taken for an escape.
var slackEscapes = strings.NewReplacer(`\\`, `\\`,
	"&", "&amp;", `\u0026`, "&amp;", "<", "&lt;", `\u003c`, "&lt;", `\u003C`, "&lt;", ">", "&gt;", `\u003e`, "&gt;", `\u003E`, "&gt;")

// escapeForSlack keeps a model's <!channel> from paging everyone, and its <url|label> from hiding a link.
func escapeForSlack(value json.RawMessage) json.RawMessage {
	return json.RawMessage(slackEscapes.Replace(string(value)))
}
