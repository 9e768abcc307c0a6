package httpapi_test

import (
	"bytes"
	"cmp"
	"encoding/json"
	"maps"
	"mime"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/gjson"
	"go.yaml.in/yaml/v3"
)

// spec is openapi.yaml. Every answer that any test gets is held against it.
type spec struct {
	t   testing.TB
	doc gjson.Result
	// operations holds each one's JSON pointer, by method and path.
	operations map[string]string

	mu       sync.Mutex
	compiler *jsonschema.Compiler
	// seen holds the operations' statuses that came, as "GET /v1/runs 200".
	seen map[string]bool
}

func readSpec(t testing.TB) *spec {
	source, err := os.ReadFile("openapi.yaml")
	require.NoError(t, err)
	var doc any
	require.NoError(t, yaml.Unmarshal(source, &doc))
	forbidUnlisted(doc)
	encoded, err := json.Marshal(doc)
	require.NoError(t, err)
	s := &spec{t: t, doc: gjson.ParseBytes(encoded), operations: map[string]string{}, compiler: jsonschema.NewCompiler(), seen: map[string]bool{}}
	s.compiler.AssertFormat()
	require.NoError(t, s.compiler.AddResource("openapi.json", s.decode(encoded)))
	for path, item := range s.doc.Get("paths").Map() {
		for method := range item.Map() {
			if method != "parameters" {
				s.operations[strings.ToUpper(method)+" "+path] = "#/paths/" + escape(path) + "/" + method
			}
		}
	}
	return s
}

// forbidUnlisted makes a field that the file does not list an error, as it is not for a client.
func forbidUnlisted(node any) {
	if object, ok := node.(map[string]any); ok {
		if object["properties"] != nil && object["additionalProperties"] == nil {
			object["additionalProperties"] = false
		}
		for _, child := range object {
			forbidUnlisted(child)
		}
	}
}

func escape(key string) string { return strings.ReplaceAll(key, "/", "~1") }

// at follows a pointer, and the reference that it may lead to.
func (s *spec) at(pointer string) (gjson.Result, string) {
	node := s.doc
	for _, key := range strings.Split(pointer, "/")[1:] {
		node = node.Get(gjson.Escape(strings.ReplaceAll(key, "~1", "/")))
	}
	if ref := node.Map()["$ref"]; ref.Exists() {
		return s.at(ref.String())
	}
	return node, pointer
}

func (s *spec) decode(body []byte) any {
	value, err := jsonschema.UnmarshalJSON(bytes.NewReader(body))
	require.NoError(s.t, err, "%s", body)
	return value
}

func (s *spec) operationOf(req *http.Request) string {
	fits := func(want, got string) bool { return want == got || strings.HasPrefix(want, "{") && got != "" }
	for _, name := range slices.Sorted(maps.Keys(s.operations)) {
		if slices.EqualFunc(strings.Split(name, "/"), strings.Split(req.Method+" "+req.URL.EscapedPath(), "/"), fits) {
			return name
		}
	}
	return ""
}

// check holds an answer's status and type against the file, and returns a check of its body or its messages.
func (s *spec) check(resp *http.Response) func(body []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	name, status := s.operationOf(resp.Request), strconv.Itoa(resp.StatusCode)
	s.seen[name+" "+status] = true
	response, pointer := s.at(s.operations[name] + "/responses/" + status)
	if name == "" || !response.Exists() {
		require.True(s.t, name == "" || slices.Contains([]string{"400", "401", "403", "413", "415", "503", "507"}, status), "%s does not list %s", name, status)
		response, pointer = s.at("#/components/responses/Problem")
	}
	media, _, _ := mime.ParseMediaType(resp.Header.Get("Content-Type"))
	content := response.Get("content").Map()
	if len(content) == 0 {
		return func(body []byte) { require.Empty(s.t, body) }
	}
	require.Contains(s.t, content, media, "%s %s", cmp.Or(name, resp.Request.URL.Path), status)
	schema, err := s.compiler.Compile("openapi.json" + pointer + "/content/" + escape(media) + "/schema")
	require.NoError(s.t, err)
	return func(body []byte) {
		if strings.HasSuffix(media, "json") || media == "text/event-stream" {
			require.NoError(s.t, schema.Validate(s.decode(body)), "%s %s: %s", name, status, body)
		}
	}
}

// unseen returns the statuses that the file lists, and that have not come.
func (s *spec) unseen() []string {
	var missing []string
	for name, pointer := range s.operations {
		responses, _ := s.at(pointer + "/responses")
		for status := range responses.Map() {
			if status != "default" && !s.seen[name+" "+status] {
				missing = append(missing, name+" "+status)
			}
		}
	}
	return missing
}

// query returns the names of an operation's query parameters.
func (s *spec) query(name string) []string {
	var names []string
	operation := s.operations[name]
	for _, owner := range []string{operation, operation[:strings.LastIndex(operation, "/")]} {
		list, _ := s.at(owner + "/parameters")
		for i := range list.Array() {
			if p, _ := s.at(owner + "/parameters/" + strconv.Itoa(i)); p.Get("in").String() == "query" {
				names = append(names, p.Get("name").String())
			}
		}
	}
	return names
}
