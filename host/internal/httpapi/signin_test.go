package httpapi

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestALinkWorksOnceAndForALimitedTime(t *testing.T) {
	var l links
	now := time.Now()
	redeem := func(code string, at time.Time) bool {
		bearer, ok := l.redeem(code, at)
		assert.Equal(t, ok, bearer == "key")
		return ok
	}
	code, expires := l.issue("key", now)
	assert.False(t, redeem("", now))
	assert.False(t, redeem(code, expires))
	assert.True(t, redeem(code, now))
	assert.False(t, redeem(code, now))

	oldest, _ := l.issue("key", now)
	for range maxLinks {
		code, _ = l.issue("key", now)
	}
	assert.False(t, redeem(oldest, now))
	assert.True(t, redeem(code, now))
}
