package expr

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestValidateNamesEveryFault(t *testing.T) {
	s, err := CompileSchema([]byte(`{"type":"object","required":["id"],"properties":{"n":{"type":"integer"}},"additionalProperties":false}`))
	require.NoError(t, err)
	assert.EqualError(t, s.Validate([]byte(`{"n":"x","z":1,"y":1}`)),
		"additional properties 'y', 'z' not allowed; at /n: got string, want integer; missing property 'id'")
	assert.ErrorContains(t, s.Validate([]byte(`{} trailing`)), "not JSON")
}

func TestCompileChecksTheSchemaAndReadsNoFile(t *testing.T) {
	_, err := CompileSchema([]byte(`{"type":"text"}`))
	assert.ErrorContains(t, err, "at /type")

	path := filepath.Join(t.TempDir(), "other.json")
	require.NoError(t, os.WriteFile(path, []byte("{}"), 0o600))
	_, err = CompileSchema([]byte(`{"$ref":"file://` + filepath.ToSlash(path) + `"}`))
	assert.ErrorContains(t, err, "$defs")
}
