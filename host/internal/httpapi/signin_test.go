package httpapi

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestALinkWorksOnceAndForALimitedTime(t *testing.T) {
	var l links
	now := time.Now()
	code, expires := l.issue(now)
	assert.False(t, l.redeem("", now))
	assert.False(t, l.redeem(code, expires))
	assert.True(t, l.redeem(code, now))
	assert.False(t, l.redeem(code, now))

	oldest, _ := l.issue(now)
	for range maxLinks {
		code, _ = l.issue(now)
	}
	assert.False(t, l.redeem(oldest, now))
	assert.True(t, l.redeem(code, now))
}
