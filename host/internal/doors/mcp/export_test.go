package mcp

import (
	"testing"
	"time"
)

// SetCallWait holds for a test, which must not be parallel.
func SetCallWait(t *testing.T, wait time.Duration) {
	before := callWait
	callWait = wait
	t.Cleanup(func() { callWait = before })
}
