package shell

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestOutputKeepsBothEndsHoweverItIsWrittenAndPaged(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		whole := rapid.StringOf(rapid.RuneFrom([]rune("abé語😀"))).Draw(t, "whole")
		maxHead, maxTail := rapid.IntRange(4, 30).Draw(t, "head"), rapid.IntRange(4, 30).Draw(t, "tail")
		out := newOutput(maxHead, maxTail)
		for rest := []byte(whole); len(rest) > 0; {
			n, _ := out.Write(rest[:rapid.IntRange(1, len(rest)).Draw(t, "write")])
			rest = rest[n:]
			require.LessOrEqual(t, len(out.head)+len(out.tail), maxHead+2*maxTail)
			soFar, _ := out.kept().page(0, 1000, true)
			require.NotContains(t, soFar, "?")
		}

		kept := out.kept()
		require.True(t, strings.HasPrefix(whole, string(kept.head)) && strings.HasSuffix(whole, string(kept.tail)))
		require.NotContains(t, kept.ends(), "?")
		if len(whole) <= maxHead+maxTail {
			require.Equal(t, whole, kept.ends())
		}
		var paged strings.Builder
		for offset := int64(0); offset < kept.size; {
			var page string
			page, offset = kept.page(offset, rapid.IntRange(4, 20).Draw(t, "page"), false)
			paged.WriteString(page)
		}
		require.Equal(t, kept.ends(), paged.String())
	})
}

func TestAnOffsetPastTheEndReadsNothing(t *testing.T) {
	page, next := excerpt{size: 2, head: []byte("ab")}.page(99, 10, false)
	assert.Empty(t, page)
	assert.EqualValues(t, 2, next)
}
