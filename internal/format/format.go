// Package format is the version of what Keel stores. docs/compatibility.md says how it changes.
package format

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// Store is the format of the stores that this build writes, and the newest that it opens.
const Store = 1

// ErrNewer means that a later version of Keel wrote something.
var ErrNewer = errors.New("written by a newer version of Keel; upgrade this one")

// Check refuses a store by its mark, which is its format in decimal. One with no mark has format 1.
func Check(mark string) error {
	if mark = strings.TrimSpace(mark); mark == "" {
		return nil
	}
	switch n, err := strconv.Atoi(mark); {
	case err != nil || n < 1:
		return fmt.Errorf("the store's format is marked %.20q, which is not a number from 1; put back the mark that Keel wrote", mark)
	case n > Store:
		return fmt.Errorf("the store has format %d, and this Keel opens up to %d: it was %w", n, Store, ErrNewer)
	}
	return nil
}
