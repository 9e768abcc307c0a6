package state_test

import (
	"encoding/json"
	"fmt"
	"log"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/keel-agents/keel/internal/text"
	"github.com/keel-agents/keel/state"
)

func ExampleChange() {
	type cart struct {
		Items  []string `json:"items"`
		Coupon string   `json:"coupon,omitempty"`
	}
	stored := json.RawMessage(`{"customer": "ann", "items": ["tea"], "coupon": "SPRING"}`)
	patch, err := state.Change(stored, func(c *cart) { c.Items, c.Coupon = append(c.Items, "milk"), "" })
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(string(patch))
	// Output: {"coupon":null,"items":["tea","milk"]}
}

type view struct {
	Count int64             `json:"count"`
	Tags  map[string]string `json:"tags,omitempty"`
	List  []int             `json:"list,omitempty"`
	Inner struct{ A, B bool }
}

func TestPatchesGiveTheEditedViewAndKeepOtherKeys(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		stored, want := json.RawMessage(`{"other":12345678901234567890}`), []byte(nil)
		for range 3 {
			first, second := rapid.Make[view]().Draw(t, "first"), rapid.Make[view]().Draw(t, "second")
			patch, err := state.Change(stored, func(v *view) { *v = first })
			require.NoError(t, err)
			patch, err = state.Amend(stored, patch, func(v *view) { v.Tags, v.Inner.A = second.Tags, second.Inner.A })
			require.NoError(t, err)
			stored = text.ApplyPatch(stored, patch)

			first.Tags, first.Inner.A = second.Tags, second.Inner.A
			want, _ = json.Marshal(first)
			read, err := state.Read[view](stored)
			require.NoError(t, err)
			got, _ := json.Marshal(read)
			require.Equal(t, string(want), string(got))
			require.Contains(t, string(stored), `"other":12345678901234567890`)
		}
	})
}

func TestNoChangeIsNoPatch(t *testing.T) {
	for _, stored := range []string{"", "{}", `{"count": 3, "n": 12345678901234567890}`} {
		patch, err := state.Change(json.RawMessage(stored), func(*view) {})
		require.NoError(t, err)
		assert.Nil(t, patch)
		patch, err = state.Change(json.RawMessage(stored), func(*map[string]any) {})
		require.NoError(t, err)
		assert.Nil(t, patch)
	}
}

func TestAViewThatDoesNotFitSaysWhy(t *testing.T) {
	_, err := state.Change(json.RawMessage(`{"count": "three"}`), func(*view) { t.Error("it was edited") })
	assert.ErrorContains(t, err, "does not fit state_test.view")
	assert.ErrorContains(t, err, "count")
	_, err = state.Change(nil, func(n *int) { *n++ })
	assert.ErrorContains(t, err, "use a struct or a map")
}
