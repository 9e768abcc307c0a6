// Package config reads keel.yaml and .env.
package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/internal/yamljson"
	"github.com/keel-agents/keel/providers"
	"github.com/keel-agents/keel/tools/httptool"
)

// DefaultPath is the config that the runtime reads if it is there.
const DefaultPath = "keel.yaml"

// version is the newest version of keel.yaml that this build reads.
const version = 1

// File is keel.yaml. The zero value is no config at all.
type File struct {
	Version int `yaml:"version"`
	// Retention is how long ended runs are kept. Without it, they all are.
	Retention time.Duration              `yaml:"retention"`
	Providers map[string]Provider        `yaml:"providers"`
	Models    map[string]providers.Model `yaml:"models"`
	Agents    map[string]agents.Agent    `yaml:"agents"`
	Tools     map[string]Tool            `yaml:"tools"`
	MCP       map[string]MCPServer       `yaml:"mcp"`
	Skills    Skills                     `yaml:"skills"`
	Webhooks  map[string]Webhook         `yaml:"webhooks"`

	path  string
	lines map[string]int
}

// Provider is an entry under providers.
type Provider struct {
	Type string `yaml:"type"`
	// BaseURL is as the vendor's SDK takes it. By default it is the vendor's own.
	BaseURL string `yaml:"base_url"`
	APIKey  string `yaml:"api_key"`
	// MergeSystem joins the parts of the system prompt into one message.
	MergeSystem bool          `yaml:"merge_system"`
	Timeout     time.Duration `yaml:"timeout"`
	// StallTimeout bounds silence in a stream. It is 5 minutes by default.
	StallTimeout time.Duration `yaml:"stall_timeout"`
	// RetryFor is how long one step keeps trying. It is 5 minutes by default.
	RetryFor *time.Duration `yaml:"retry_for"`
	// RequestsPerMinute holds over all processes.
	RequestsPerMinute int `yaml:"requests_per_minute"`
}

// Skills is the entry skills.
type Skills struct {
	Paths        []string `yaml:"paths"`
	MaxLoadBytes int      `yaml:"max_load_bytes"`
}

// Webhook is an entry under webhooks.
type Webhook struct {
	Subject string `yaml:"subject"`
	Scheme  string `yaml:"scheme"`
	Secret  string `yaml:"secret"`
}

// Tool is an entry under tools. It has a subject or an HTTP endpoint.
type Tool struct {
	Subject     string           `yaml:"subject"`
	HTTP        *httptool.Config `yaml:"http"`
	Description string           `yaml:"description"`
	Parameters  json.RawMessage  `yaml:"parameters"`
	// Bind gives arguments that the model neither sees nor sets, as CEL over state and session.
	Bind map[string]string `yaml:"bind"`
	// Idempotent lets a call that was cut short be made again.
	Idempotent bool          `yaml:"idempotent"`
	Timeout    time.Duration `yaml:"timeout"`
}

// Load reads a config, and reports every mistake in it with its line.
func Load(path string, env Env) (*File, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return (&decoder{env: env}).load(path, data)
}

// Inspect is [Load] for a config that will not be run, and that need not be saved
// yet. The variables that hold its secrets and addresses may be unset.
func Inspect(path string, data []byte, env Env) (*File, error) {
	return (&decoder{env: env, inspecting: true}).load(path, data)
}

func (d *decoder) load(path string, data []byte) (*File, error) {
	source, err := decodeText(path, data)
	if err != nil {
		return nil, err
	}
	root, err := parse(source)
	if err != nil {
		return nil, syntaxError(path, source, err)
	}
	f := &File{path: path, lines: map[string]int{}}
	if root == nil {
		return f, nil
	}
	d.file = f
	steps := migrations()
	if err := d.migrate(root, steps[:]); err != nil {
		return nil, err
	}
	d.decode(root, reflect.ValueOf(f).Elem(), "")
	return f, errors.Join(d.errs...)
}

// At gives an error the file and line of a key, such as "agents.support.model",
// or of the nearest key above it that the file has.
func (f *File) At(key string, err error) error {
	for path := key; err != nil; path = path[:max(strings.LastIndex(path, "."), 0)] {
		if line, ok := f.lines[path]; ok {
			return fmt.Errorf("%s:%d: %s: %w", f.path, line, key, err)
		}
		if path == "" {
			return fmt.Errorf("%s: %w", key, err)
		}
	}
	return nil
}

func readText(path string) (string, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	return decodeText(path, data)
}

func decodeText(path string, data []byte) (string, error) {
	source, err := text.Decode(data)
	if err != nil {
		return "", fmt.Errorf("%s %w; save it as UTF-8", path, err)
	}
	return text.LF(source), nil
}

// parse returns the one document in source, or nil if it has none.
func parse(source string) (*yaml.Node, error) {
	var root *yaml.Node
	for dec := yaml.NewDecoder(strings.NewReader(source)); ; {
		var doc yaml.Node
		switch err := dec.Decode(&doc); {
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, err
		case yamljson.IsNull(doc.Content[0]):
		case root != nil:
			return nil, fmt.Errorf("line %d: a second document begins here; remove the --- before it", doc.Content[0].Line)
		default:
			root = doc.Content[0]
			if line, err := yamljson.Check(root); err != nil {
				return nil, fmt.Errorf("line %d: %w", line, err)
			}
		}
	}
}

// syntaxError puts the YAML library's errors in the form of the others.
func syntaxError(path, source string, err error) error {
	message := strings.TrimPrefix(err.Error(), "yaml: ")
	if !strings.HasPrefix(message, "line ") {
		message = "line 1: " + message
	}
	switch before, _, pasted := strings.Cut(source, "\u00A0"); {
	case pasted:
		message += fmt.Sprintf("; line %d has a no-break space, as text from a web page does, and YAML needs a plain one", 1+strings.Count(before, "\n"))
	case strings.HasPrefix(source, "```"):
		message += "; remove the ``` lines around the YAML"
	case strings.Contains(message, "cannot start any token"), strings.Contains(message, "tab character"):
		message += "; indent with spaces, and quote a value that begins with @ or `"
	case strings.Contains(message, "mapping values are not allowed"):
		message += `; check the indentation, and quote a value that holds ": "`
	case strings.Contains(message, "did not find expected ','"):
		message += "; inside { } or [ ], quote a value that holds ${…}"
	}
	return fmt.Errorf("%s:%s", path, strings.TrimPrefix(message, "line "))
}
