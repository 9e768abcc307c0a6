// Package catalog is the table of well-known models: their limits, their prices and the
// settings that they refuse. The data is models.json, which the command in update refreshes.
//
// Begin with [Lookup].
//
// # Refreshing the table
//
// Save https://models.dev/api.json, and run these from the repository's root. The second fails if the table
// is two months old, or lists a retired model as current.
//
//	go run ./providers/internal/catalog/update api.json
//	KEEL_TEST_TODAY=$(date +%F) go test ./providers/internal/catalog
//
// # Sources
//
//   - Claude 5 models and Haiku 4.5: the model and pricing pages at platform.claude.com.
//   - GPT-6 models: the model pages at developers.openai.com, and LiteLLM's release notes for gpt-6-sol.
//   - DeepSeek: the pricing page at api-docs.deepseek.com.
//   - Shutdown dates: the vendors' Go SDKs, but second-hand for Sonnet 4.5 and Gemini 2.5.
//   - Gemini 3.8: second-hand, from LiteLLM's announcement of the model.
//   - Fable 5, Opus and Sonnet 4.5 to 4.8, GPT-4 and GPT-5 models, Gemini 3.5 to 3.7, Qwen, and most levels
//     of effort: second-hand, from the models.dev catalogue (anomalyco/models.dev on GitHub).
//   - The cache rates of Fable 5.2, Sonnet 5.5, Haiku 5.5, Haiku 4.5, and all GPT-6 models but gpt-6.2-sol:
//     second-hand, from the release notes of the cost trackers claude-usage, PromptFuel, turnflare and
//     codexometer, and the price lists of the resellers APIYI and LaoZhang.
//   - The cache rates of Opus and Sonnet 5.6 are not confirmed. They are taken from the 5.5 models, whose
//     other prices are the same.
package catalog

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/keel-agents/keel/events"
)

// Table is the content of models.json.
type Table struct {
	// Checked is the date, as 2006-01-02, on which the table was last compared with its sources.
	Checked string  `json:"checked"`
	Models  []Model `json:"models"`
	// Retired has the models that their vendor has shut down within the last year. Clouds
	// such as Azure and Bedrock keep their own dates, so a config may still reach one.
	Retired []Model `json:"retired"`
}

// Model is a row of the table. The zero value, that of an unknown model, refuses nothing.
type Model struct {
	ID string `json:"id"`
	// Window and Output are the limits on a request and on an answer, in tokens.
	Window int          `json:"window"`
	Output int          `json:"output"`
	Vision bool         `json:"vision"`
	Price  events.Price `json:"price"`
	// Efforts is the levels of reasoning that it takes. It is empty for a model that
	// takes none, and nil where they are not known.
	Efforts []string `json:"efforts,omitzero"`

	// The public catalogue lacks the rest, which are kept by editing models.json.

	// ReasonsByDefault marks an OpenAI model that reasons unless its effort is none.
	ReasonsByDefault bool `json:"reasons_by_default,omitzero"`
	// ThinkingOff is how a Claude model limits turning thinking off, if it does.
	ThinkingOff ThinkingOff `json:"thinking_off,omitzero"`
	// ShowsUpdates marks a Claude model that can return its notes between tool calls without its reasoning.
	ShowsUpdates bool `json:"shows_updates,omitzero"`
	// Refuses has, by an option's name, a value of it that the model refuses.
	Refuses map[string]string `json:"refuses,omitzero"`
	// Retires is the date that the vendor has announced for its shutdown, if any.
	Retires string `json:"retires,omitzero"`
}

// ThinkingOff is a limit on turning a model's thinking off.
type ThinkingOff string

// The limits on turning thinking off.
const (
	// Never is for a model that always thinks.
	Never ThinkingOff = "never"
	// BetweenTools is for one whose lowest setting is between_tools, at an effort of high or less.
	BetweenTools ThinkingOff = "between_tools"
	// UpToHigh is for one that can stop thinking only at an effort of high or less.
	UpToHigh ThinkingOff = "up_to_high"
)

//go:embed models.json
var source []byte

// Embedded returns the table that was compiled in. The caller must not change it.
var Embedded = sync.OnceValue(func() Table {
	var table Table
	if err := json.Unmarshal(source, &table); err != nil {
		panic(fmt.Sprintf("catalog: models.json: %v", err))
	}
	return table
})

// Encode returns a table as models.json holds it, with one model on each line.
func (t Table) Encode() ([]byte, error) {
	models, err := encodeRows(t.Models)
	if err != nil {
		return nil, err
	}
	retired, err := encodeRows(t.Retired)
	return fmt.Appendf(nil, "{\"checked\":%q,\"models\":[\n%s\n],\"retired\":[\n%s\n]}\n", t.Checked, models, retired), err
}

func encodeRows(models []Model) ([]byte, error) {
	var lines [][]byte
	for _, m := range models {
		line, err := json.Marshal(m)
		if err != nil {
			return nil, err
		}
		lines = append(lines, line)
	}
	return bytes.Join(lines, []byte(",\n")), nil
}

var (
	// snapshotDate ends the id of a model's dated version.
	snapshotDate = regexp.MustCompile(`-\d{4}-?\d{2}-?\d{2}$`)
	// ownFigures matches the dated versions that may differ from their model.
	ownFigures = regexp.MustCompile(`^(qwen|gpt-4o-2024-05-13)`)
	// seeing matches the families whose chat models all take images, under any gateway's prefix.
	seeing = regexp.MustCompile(`(?i)(^|[/.])(claude-(fable|mythos|opus|sonnet|haiku)-|gemini-\d|gpt-[5-9])`)
)

// Lookup returns the current model with an id, or of which the id is a dated version.
func Lookup(id string) (Model, bool) { return find(Embedded().Models, id) }

// LookupAny is like [Lookup], but finds a retired model too.
func LookupAny(id string) (Model, bool) {
	if m, ok := Lookup(id); ok {
		return m, true
	}
	return find(Embedded().Retired, id)
}

func find(models []Model, id string) (Model, bool) {
	if !ownFigures.MatchString(id) {
		id = snapshotDate.ReplaceAllString(id, "")
	}
	i := slices.IndexFunc(models, func(m Model) bool { return m.ID == id })
	if i < 0 {
		return Model{}, false
	}
	return models[i], true
}

// FamilySees reports whether an id is of a family whose models take images, so that a
// model which is newer than the table is not taken to be blind.
func FamilySees(id string) bool { return seeing.MatchString(id) }

// CheckEffort returns an error if the model refuses a level of reasoning, which the named
// option sets. An empty level is left to the service.
func (m Model) CheckEffort(option, level string) error {
	level = strings.ToLower(level)
	switch {
	case level == "" || m.Efforts == nil || slices.Contains(m.Efforts, level):
		return nil
	case len(m.Efforts) == 0:
		return fmt.Errorf("option %s: %s does not take it; remove it", option, m.ID)
	}
	return fmt.Errorf("option %s: %s does not take %s; choose from %s", option, m.ID, level, strings.Join(m.Efforts, ", "))
}

// CheckChatTools returns an error if OpenAI's Chat Completions refuses the model tools at a reasoning_effort.
func (m Model) CheckChatTools(effort string) error {
	// GPT-5.5 reasons by default, yet only an effort that is named is refused.
	reasons := m.reasonsAt(effort) && (effort != "" || m.ID != "gpt-5.5")
	switch {
	case !reasons:
		return nil
	case slices.Contains(m.Efforts, "none"):
		return fmt.Errorf("%s calls no tools over Chat Completions while reasoning; give its provider the type openai, or set the option reasoning_effort to none", m.ID)
	}
	return fmt.Errorf("%s calls no tools over Chat Completions; give its provider the type openai", m.ID)
}

// reasonsAt reports whether the model is OpenAI's, and reasons at an effort, which may be empty.
func (m Model) reasonsAt(effort string) bool {
	return strings.HasPrefix(m.ID, "gpt-") && effort != "none" && (effort != "" || m.ReasonsByDefault)
}

// CheckReasoning returns an error if an OpenAI model refuses a reasoning_effort, or a
// temperature at that effort.
func (m Model) CheckReasoning(effort string, temperature *float64) error {
	if err := m.CheckEffort("reasoning_effort", effort); err != nil {
		return err
	}
	switch {
	case temperature == nil || !m.reasonsAt(effort):
		return nil
	case slices.Contains(m.Efforts, "none"):
		return fmt.Errorf("temperature: %s refuses it while reasoning; remove it, or set the option reasoning_effort to none", m.ID)
	}
	return fmt.Errorf("temperature: %s always reasons, and refuses it; remove it", m.ID)
}
