package examples_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// build links a program once for all the subtests of its test.
func build(t *testing.T, module, pkg string) string {
	t.Helper()
	binary := filepath.Join(t.TempDir(), "example.exe")
	cmd := exec.CommandContext(t.Context(), "go", "build", "-ldflags=-s -w", "-o", binary, pkg)
	cmd.Dir = module
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	return binary
}

// try runs a program in an empty folder with no keys, and checks that it leaves nothing behind.
func try(t *testing.T, env []string, program string, args ...string) (string, error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	dir := t.TempDir()
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.WaitDelay = dir, 10*time.Second
	cmd.Env = append([]string{"PATH=" + os.Getenv("PATH"), "TMPDIR=" + dir}, env...)
	out, err := cmd.CombinedOutput()
	t.Logf("%s", out)
	left, _ := os.ReadDir(dir) // It was just made.
	assert.Empty(t, left)
	return string(out), err
}

func run(t *testing.T, env []string, program string, args ...string) string {
	t.Helper()
	out, err := try(t, env, program, args...)
	require.NoError(t, err)
	return out
}

// inOrder checks that the output has each part after the one before, however it is spaced.
func inOrder(t *testing.T, out string, parts ...string) {
	t.Helper()
	rest := regexp.MustCompile(` +`).ReplaceAllString(out, " ")
	for _, part := range parts {
		var found bool
		_, rest, found = strings.Cut(rest, part)
		require.True(t, found, "%q is missing, or out of order", part)
	}
}

type chatRequest struct {
	Model    string
	Messages []struct {
		Role    string
		Content json.RawMessage
	}
}

// modelServer speaks Chat Completions on loopback, and returns the settings that choose it. For each
// prompt it calls one tool, and then gives an answer in which %s is that tool's output, as a JSON string.
func modelServer(t *testing.T, instruction, tool, arguments, answer string) []string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var req chatRequest
		if !assert.NoError(t, json.NewDecoder(r.Body).Decode(&req)) {
			return
		}
		assert.Equal(t, "some-model", req.Model)
		assert.Contains(t, fmt.Sprintf("%s", req.Messages), instruction)
		delta := fmt.Sprintf(`{"tool_calls": [{"index": 0, "id": "c", "type": "function", "function": {"name": %q, "arguments": %q}}]}`, tool, arguments)
		finish := "tool_calls"
		if last := req.Messages[len(req.Messages)-1]; last.Role == "tool" {
			text, _ := json.Marshal(fmt.Sprintf(answer, last.Content)) // A string always encodes.
			delta, finish = `{"content": `+string(text)+`}`, "stop"
		}
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprintf(w, "data: {\"choices\": [{\"index\": 0, \"delta\": %s, \"finish_reason\": %q}]}\n\ndata: [DONE]\n\n", delta, finish)
	}))
	t.Cleanup(server.Close)
	return []string{"MODEL=local/some-model", "MODEL_URL=" + server.URL + "/v1"}
}
