package bus

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// Format is the format of the stores that this build writes, and the newest that it opens.
const Format = 1

// ErrNewerFormat means that a later version of Keel wrote something.
var ErrNewerFormat = errors.New("written by a newer version of Keel; upgrade this one")

// CheckFormatMark refuses a store by its mark, which is its format in decimal. One with no mark has format 1.
func CheckFormatMark(mark string) error {
	if mark = strings.TrimSpace(mark); mark == "" {
		return nil
	}
	switch n, err := strconv.Atoi(mark); {
	case err != nil || n < 1:
		return fmt.Errorf("the store's format is marked %.20q, which is not a number from 1; put back the mark that Keel wrote", mark)
	case n > Format:
		return fmt.Errorf("the store has format %d, and this Keel opens up to %d: it was %w", n, Format, ErrNewerFormat)
	}
	return nil
}
