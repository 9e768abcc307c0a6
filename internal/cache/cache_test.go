package cache_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/internal/cache"
)

func held(c *cache.Cache[string, string], keys ...string) (found []string) {
	for _, key := range keys {
		if _, ok := c.Get(key); ok {
			found = append(found, key)
		}
	}
	return found
}

func TestTheLeastRecentlyUsedMakeRoom(t *testing.T) {
	c, third := cache.New[string, string](31_000), strings.Repeat("x", 10_000)
	for _, key := range []string{"a", "b", "c", "c", "a"} {
		assert.False(t, c.Add(key, third))
	}
	assert.True(t, c.Add("d", third))
	assert.Equal(t, []string{"a", "c", "d"}, held(c, "a", "b", "c", "d"))

	c.Resize("d", 20_000)
	c.Resize("b", 1)
	assert.Equal(t, []string{"c", "d"}, held(c, "a", "b", "c", "d"))

	assert.True(t, c.Add("d", strings.Repeat(third, 4)))
	assert.Equal(t, []string{"c"}, held(c, "c", "d"), "one that is too large pushes out no other")

	c.Purge()
	assert.False(t, c.Add("e", strings.Repeat(third, 3)))
}

func TestSizeOfFindsDataWhereverItIs(t *testing.T) {
	type inner struct{ data []byte }
	type outer struct {
		text    string
		pointer *inner
		list    []inner
		byName  map[string]string
		boxed   any
	}
	const each = 100_000
	text, data := strings.Repeat("x", each), inner{make([]byte, each)}
	value := outer{text, &data, []inner{data}, map[string]string{text: text}, data}
	assert.InDelta(t, 6*each, cache.SizeOf(&value), 1000)
}

func TestSizeOfAllocatesNothingForAValueWithNoMap(t *testing.T) {
	value := make([]struct{ name, text string }, 100)
	assert.Zero(t, testing.AllocsPerRun(10, func() { cache.SizeOf(&value) }))
}
