package console_test

import (
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/host/internal/console"
)

func get(path, etag string) *httptest.ResponseRecorder {
	w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, path, nil)
	r.Header.Set("If-None-Match", etag)
	console.Handler().ServeHTTP(w, r)
	return w
}

func TestEveryFileIsServedWithItsTypeAndThePolicy(t *testing.T) {
	require.NoError(t, fs.WalkDir(os.DirFS("static"), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		w := get("/"+path, "")
		assert.Equal(t, http.StatusOK, w.Code, path)
		assert.NotEmpty(t, w.Header().Get("Content-Type"), path)
		assert.Contains(t, w.Header().Get("Content-Security-Policy"), "default-src 'none'", path)
		assert.NotRegexp(t, "innerHTML|outerHTML|insertAdjacentHTML", w.Body.String(), path)
		assert.Equal(t, http.StatusNotModified, get("/"+path, w.Header().Get("ETag")).Code, path)
		return nil
	}))
	assert.Contains(t, get("/", "").Body.String(), "<title>Keel</title>")
	for _, path := range []string{"/absent", "/lib/", "/../console.go"} {
		assert.Equal(t, http.StatusNotFound, get(path, "").Code, path)
	}
}
