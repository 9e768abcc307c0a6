package source

import (
	"slices"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/internal/naming"
)

func TestPatternsAgreeWithTheServer(t *testing.T) {
	patterns := strings.Fields("a b * > a.b a.* *.b a.> *.> *.* a.b.c a.*.c a.b.* *.b.> b.*.*")
	for _, a := range patterns {
		for _, b := range patterns {
			assert.Equal(t, server.SubjectsCollide(a, b), naming.Overlap(a, b), "%s and %s", a, b)
			assert.Equal(t, server.SubjectMatchesFilter(a, b), naming.Within(a, b), "%s in %s", a, b)
			for _, c := range patterns {
				apart := disjoint([]string{a, b, c})
				for _, given := range []string{a, b, c} {
					holders := slices.DeleteFunc(slices.Clone(apart), func(p string) bool { return !naming.Overlap(given, p) })
					assert.True(t, len(holders) == 1 && naming.Within(given, holders[0]), "%s in %v", given, apart)
				}
			}
		}
	}
}
