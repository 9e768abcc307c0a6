package config

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"

	"github.com/keel-agents/keel/agents"
	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/internal/yamljson"
)

// Setting is a change to one key of an agent. A nil Value removes the key.
type Setting struct {
	Path  []string
	Value *yaml.Node
}

// ParseSetting reads KEY=VALUE, as in budget.dollars=2. A key that holds text takes
// the value as it is, a list may be one,two, and any other value is YAML.
func ParseSetting(written string) (s Setting, err error) {
	key, value, ok := strings.Cut(written, "=")
	s.Path = strings.Split(key, ".")
	if !ok || slices.Contains(s.Path, "") {
		return s, fmt.Errorf("expected KEY=VALUE, such as max_steps=20, and not %q", text.Line(written, 40))
	}
	if !utf8.ValidString(written) {
		return s, fmt.Errorf("%s is not UTF-8 text", text.Line(key, 40))
	}
	holds, err := typeAt(reflect.TypeFor[agents.Agent](), s.Path)
	if err != nil || value == "" {
		return s, err
	}
	isList := holds.Kind() == reflect.Slice && holds != reflect.TypeFor[json.RawMessage]()
	switch {
	case holds.Kind() == reflect.String:
		s.Value = stringNode(value)
	case isList && !strings.HasPrefix(value, "["):
		s.Value = &yaml.Node{Kind: yaml.SequenceNode, Style: yaml.FlowStyle}
		for item := range strings.SplitSeq(value, ",") {
			s.Value.Content = append(s.Value.Content, stringNode(strings.TrimSpace(item)))
		}
	default:
		s.Value, err = parse(value)
		if err != nil {
			return s, fmt.Errorf("the value of %s is not YAML: %s", key, strings.TrimPrefix(err.Error(), "yaml: "))
		}
	}
	return s, nil
}

// typeAt returns the type of the field that a path of keys leads to, or into.
func typeAt(t reflect.Type, path []string) (reflect.Type, error) {
	if len(path) == 0 || t.Kind() != reflect.Struct {
		return t, nil
	}
	var keys []string
	for field := range t.Fields() {
		switch key, _, _ := strings.Cut(field.Tag.Get("yaml"), ","); key {
		case "", "-":
		case path[0]:
			return typeAt(field.Type, path[1:])
		default:
			keys = append(keys, key)
		}
	}
	return nil, fmt.Errorf("unknown key %q; %s", path[0], text.Hint(path[0], keys))
}

// WrittenAgent is an agent as a config has it: no variable is expanded, and nothing is checked.
type WrittenAgent struct {
	Name string
	// JSON is an object of its keys, those from anchors included.
	JSON json.RawMessage
}

// WrittenAgents returns the agents in a config's source, in their order there.
func WrittenAgents(path, source string) ([]WrittenAgent, error) {
	root, err := parse(source)
	if err != nil {
		return nil, syntaxError(path, source, err)
	}
	d := &decoder{file: &File{path: path}}
	var all []WrittenAgent
	for _, section := range d.entries(root, "") {
		if section.key.Value != "agents" || yamljson.IsNull(section.value) {
			continue
		}
		for _, e := range d.entries(yamljson.Resolve(section.value), "agents") {
			agent := WrittenAgent{Name: e.key.Value}
			value := yamljson.Resolve(e.value)
			agent.JSON, err = writtenKeys(value)
			if err != nil {
				d.fail(value, "agents."+agent.Name, err)
			}
			all = append(all, agent)
		}
	}
	return all, errors.Join(d.errs...)
}

func writtenKeys(agent *yaml.Node) (json.RawMessage, error) {
	switch {
	case yamljson.IsNull(agent):
		return json.RawMessage("{}"), nil
	case agent.Kind != yaml.MappingNode:
		return nil, errNotMapping
	}
	return yamljson.Encode(agent, nil)
}

// AgentExcerpt returns an agent's entry as it is written in a config's source, comments included.
func AgentExcerpt(source, name string) (string, error) {
	return excerpt(source, []string{"agents", name})
}

// AddAgent returns a config's source with an agent that has no keys. It replaces one of the same name.
func AddAgent(source, name string) (string, error) {
	return setKey(source, []string{"agents", name}, &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!null"})
}

// RemoveAgent returns a config's source without an agent. It fails if there is no such
// agent, or if its entry holds an anchor that is used elsewhere.
func RemoveAgent(source, name string) (string, error) {
	return deleteKey(source, []string{"agents", name})
}

// SetAgent returns a config's source with settings applied to an agent, and every other byte as
// it was. Removing a key that is absent is no error. It fails for a key inside what comes from
// an anchor. It does not check the values: [LoadDraft] does.
func SetAgent(source, name string, settings []Setting) (string, error) {
	for _, setting := range settings {
		path := slices.Concat([]string{"agents", name}, setting.Path)
		var edited string
		var err error
		if setting.Value != nil {
			edited, err = setKey(source, path, setting.Value)
		} else {
			edited, err = deleteKey(source, path)
		}
		if errors.Is(err, errNoKey) {
			continue
		}
		if err != nil {
			return "", err
		}
		source = edited
	}
	return source, nil
}

// ReadText returns a file's text with its line ends as they were saved. It fails for
// a file that is neither UTF-8 nor UTF-16.
func ReadText(path string) (string, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	return decodeSaved(path, data)
}

// Rewrite replaces a config's text in one step, and keeps its encoding, mode, owner
// and the links to it. A file that is missing is empty. Rewrites take turns, so each
// edit is given what the last one saved.
func Rewrite(ctx context.Context, path string, edit func(source string) (string, error)) error {
	target, err := filepath.EvalSymlinks(path)
	_, notLink := os.Readlink(path)
	if errors.Is(err, fs.ErrNotExist) && notLink != nil { // A new file. A dangling link is an error.
		target, err = path, nil
	}
	if err != nil {
		return err
	}
	lock := lockFor(target)
	if _, err := lock.TryLockContext(ctx, 10*time.Millisecond); err != nil {
		return fmt.Errorf("lock %s: %w", path, err)
	}
	defer lock.Close()

	saved, info, err := readToWrite(target)
	if err != nil {
		return err
	}
	source, err := decodeSaved(path, saved)
	if err == nil {
		source, err = edit(source)
	}
	if err != nil {
		return err
	}
	edited, err := text.EncodingOf(saved).NewEncoder().Bytes([]byte(source))
	if err != nil {
		return err
	}

	draft := filepath.Join(filepath.Dir(target), ".keel-"+rand.Text()+".tmp")
	defer os.Remove(draft)
	if err := writeLike(draft, info, edited); err != nil {
		return fmt.Errorf("save %s: %w", path, err)
	}
	now, _ := os.ReadFile(target) // One that is missing is empty.
	if !bytes.Equal(now, saved) { // An editor takes no lock, and its save must not be lost.
		return fmt.Errorf("another program saved %s meanwhile; try again", path)
	}
	return os.Rename(draft, target)
}

// readToWrite refuses a file that is read-only, which a rename would not. The info
// is nil if there is no file.
func readToWrite(path string) ([]byte, fs.FileInfo, error) {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil, nil
	}
	if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	info, statErr := file.Stat()
	var data bytes.Buffer
	_, err = data.ReadFrom(file)
	return data.Bytes(), info, errors.Join(statErr, err)
}

// writeLike creates a file with the mode and owner of another, which may be nil.
func writeLike(path string, like fs.FileInfo, data []byte) error {
	mode := fs.FileMode(0o666)
	if like != nil {
		mode = like.Mode().Perm()
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	if like != nil {
		keepOwner(file, like)
		err = errors.Join(err, file.Chmod(mode)) // The umask may have narrowed it.
	}
	return errors.Join(err, file.Sync(), file.Close())
}
