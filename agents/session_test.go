package agents

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestASubjectsLockHoldsUpNoOther(t *testing.T) {
	var locks subjectLocks
	var unlocks []func()
	for i := range 1000 {
		unlocks = append(unlocks, locks.lock(fmt.Sprint("subject", i)))
	}
	assert.False(t, locks.inUse["subject0"].TryLock())
	for _, unlock := range unlocks {
		unlock()
	}
	assert.Empty(t, locks.inUse)
}
