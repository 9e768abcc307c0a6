package skills_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/skills"
)

func TestASkillOverALimitIsRefusedWhenItIsFound(t *testing.T) {
	for want, content := range map[string]string{
		"the file is larger than 16 MiB":     skillMD("a", "", strings.Repeat("Body\n", 4<<20)),
		"is not closed within 128 KiB":       skillMD("a", strings.Repeat("# note\n", 20_000), "Body"),
		"the YAML has over 16 MiB":           skillMD("a", "x: &x "+strings.Repeat("x", 50_000)+"\ntags: ["+strings.Repeat("*x,", 20_000)+"]", "Body"),
		"the YAML nests more than 64 deep":   skillMD("a", "permissions: "+strings.Repeat("[", 100)+strings.Repeat("]", 100), "Body"),
		"the alias *p is inside":             skillMD("a", "permissions: &p [*p]", "Body"),
		"Schema: it nests more than 64 deep": skillMD("a", "output_schema: '"+strings.Repeat(`{"not":`, 100)+"{}"+strings.Repeat("}", 100)+"'", "Body"),
	} {
		found, problems := skills.CheckPath(tree{"a/SKILL.md": content}.write(t))
		assert.Empty(t, found, want)
		require.Len(t, problems, 1, want)
		assert.ErrorContains(t, problems[0], want)
		assert.Equal(t, "a", problems[0].ID)
	}
}
