package batch

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func at(second int) time.Time { return time.Unix(int64(second), 0) }

func TestTheRules(t *testing.T) {
	rule := Rule{Quiet: 10 * time.Second, MaxWait: 25 * time.Second, Max: 5, MaxBytes: 1000}
	// An event is its group and its second. A batch is its first event, its size and when it closed.
	for name, c := range map[string]struct {
		events string
		size   int
		want   string
	}{
		"a pause":              {"a1 a10 a20", 0, "a1×2@20 a20×1@30"},
		"max_wait":             {"a1 a9 a17 a25 a26", 0, "a1×4@26 a26×1@36"},
		"max":                  {"a1 a2 a3 a4 a5 a6", 0, "a1×5@5 a6×1@16"},
		"the size":             {"a1 a2 a3", 500, "a1×2@3 a3×1@13"},
		"keys are apart":       {"a1 b2 a9 c30", 0, "b2×1@12 a1×2@19 c30×1@40"},
		"a clock that is back": {"a5 a3", 0, "a5×2@15"},
	} {
		g := NewGrouper(rule)
		for id := range strings.FieldsSeq(c.events) {
			var second int
			_, _ = fmt.Sscan(id[1:], &second)
			g.Add(Event{ID: id, Group: id[:1], Time: at(second), Size: c.size})
		}
		g.CloseDue(at(100))
		var got []string
		for len(g.Closed()) > 0 {
			b := g.Closed()[0]
			got = append(got, fmt.Sprintf("%s×%d@%d", b.ID, b.Events, b.ClosedAt.Unix()))
			g.Pop()
		}
		assert.Equal(t, c.want, strings.Join(got, " "), name)
		batches, events := g.Waiting()
		assert.Zero(t, batches+events, name)
	}
}

func TestTooManyKeysCloseTheBatchThatIsDueFirst(t *testing.T) {
	g := NewGrouper(Rule{Quiet: time.Hour, MaxWait: time.Hour, Max: 5, MaxBytes: 1000})
	for i := range MaxOpen + 1 {
		g.Add(Event{ID: fmt.Sprint(i), Group: fmt.Sprint(i), Time: at(1).Add(time.Duration(i))})
	}
	if assert.Len(t, g.Closed(), 1) {
		assert.Equal(t, "0", g.Closed()[0].ID)
	}
}

func TestSeenKeepsTheLatest(t *testing.T) {
	identity := func(n int) string { return fmt.Sprint(n) }
	all := make([]int, maxSeen+1)
	for i := range all {
		all[i] = i
	}
	_, seen := Unseen(nil, all, identity)
	fresh, _ := Unseen(seen, []int{0, 1, maxSeen, -1, -1}, identity)
	assert.Equal(t, []int{0, -1}, fresh)
}
