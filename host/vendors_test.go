package host_test

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
	"github.com/keel-agents/keel/host"
	"github.com/keel-agents/keel/providers"
)

// The config alone has providers for some types that only check settings.
func TestEveryProviderTypeReachesItsServer(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "the server was reached", http.StatusBadRequest)
	}))
	defer server.Close()
	types := []string{"anthropic", "openai", "gemini", "deepseek", "qwen", "openai-chat"}
	config := "providers:\n"
	for _, kind := range types {
		config += "  " + kind + ": {base_url: " + server.URL + "}\n"
	}
	r := newRig(t, echo)
	h := r.startWith(config, host.Options{})
	callAll := func() {
		for _, kind := range types {
			_, err := h.Client().Generate(r.ctx, keel.ModelCall{Model: kind + "/any", Text: "Hi"})
			assert.ErrorContains(t, err, "the server was reached", kind)
		}
	}
	callAll()

	// A change builds the providers anew.
	require.NoError(t, h.Models().Add(providers.Model{Name: "other", Provider: "gemini"}))
	callAll()
}
