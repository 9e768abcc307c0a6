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
	"github.com/keel-agents/keel/internal/yamledit"
	"github.com/keel-agents/keel/internal/yamljson"
)

// Setting is a key of an agent, and its value or nil for none.
type Setting struct {
	Path  []string
	Value *yaml.Node
}

// ParseSetting reads KEY=VALUE, as in budget.dollars=2. A key that holds text takes
// the value as it is, a list may be one,two, and any other value is YAML.
func ParseSetting(written string) (s Setting, err error) {
	key, value, ok := strings.Cut(written, "=")
	if s.Path = strings.Split(key, "."); !ok || slices.Contains(s.Path, "") {
		return s, fmt.Errorf("expected KEY=VALUE, such as max_steps=20, and not %q", text.Line(written, 40))
	}
	if !utf8.ValidString(written) {
		return s, fmt.Errorf("%s is not UTF-8 text", text.Line(key, 40))
	}
	holds, err := typeAt(reflect.TypeFor[agents.Agent](), s.Path)
	if err != nil || value == "" {
		return s, err
	}
	switch isList := holds.Kind() == reflect.Slice && holds != reflect.TypeFor[json.RawMessage](); {
	case holds.Kind() == reflect.String:
		s.Value = yamledit.Text(value)
	case isList && !strings.HasPrefix(value, "["):
		s.Value = &yaml.Node{Kind: yaml.SequenceNode, Style: yaml.FlowStyle}
		for item := range strings.SplitSeq(value, ",") {
			s.Value.Content = append(s.Value.Content, yamledit.Text(strings.TrimSpace(item)))
		}
	default:
		if s.Value, err = parse(value); err != nil {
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
			agent := WrittenAgent{Name: e.key.Value, JSON: json.RawMessage("{}")}
			if value := yamljson.Resolve(e.value); !yamljson.IsNull(value) && d.expect(value, yaml.MappingNode, "agents."+agent.Name) {
				if agent.JSON, err = yamljson.Encode(value, nil); err != nil {
					d.fail(value, "agents."+agent.Name, err)
				}
			}
			all = append(all, agent)
		}
	}
	return all, errors.Join(d.errs...)
}

// Source returns a config's text as it was saved, line ends included.
func Source(path string) (string, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	return sourceOf(path, data)
}

func sourceOf(path string, data []byte) (string, error) {
	source, err := text.Decode(data)
	if err != nil {
		return "", fmt.Errorf("%s %w; save it as UTF-8", path, err)
	}
	return source, nil
}

// Rewrite replaces a config's text in one step, and keeps its encoding, mode, owner
// and the links to it. A file that is missing is empty. Rewrites take turns, so each
// edit is given what the last one saved.
func Rewrite(ctx context.Context, path string, edit func(source string) (string, error)) error {
	target, err := filepath.EvalSymlinks(path)
	if _, linkErr := os.Readlink(path); errors.Is(err, fs.ErrNotExist) && linkErr != nil {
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
	source, err := sourceOf(path, saved)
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
	if now, _ := os.ReadFile(target); !bytes.Equal(now, saved) { // An editor takes no lock.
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
	} else if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	info, statErr := file.Stat()
	var data bytes.Buffer
	_, err = data.ReadFrom(file)
	return data.Bytes(), info, errors.Join(statErr, err)
}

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
