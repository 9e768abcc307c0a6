package text

import (
	"fmt"
	"strconv"
	"strings"
)

const sizeUnits = "KMGT"

// ParseSize reads bytes, or a size such as 500MB or 1.5GiB. As in NATS's own config, each unit is 1024 of the last.
func ParseSize(written string) (int64, error) {
	number, scale := strings.TrimSuffix(strings.TrimSuffix(strings.ToUpper(strings.TrimSpace(written)), "B"), "I"), 1.0
	for i, unit := range sizeUnits {
		if rest, ok := strings.CutSuffix(number, string(unit)); ok && scale == 1 {
			number, scale = rest, float64(int64(1024)<<(10*i))
		}
	}
	n, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if bytes := n * scale; err == nil && bytes >= 1 && bytes < 1<<62 {
		return int64(bytes), nil
	}
	return 0, fmt.Errorf("%q is not a size such as 500MB or 20GB", written)
}

// Size writes a number of bytes for people.
func Size(bytes int64) string {
	n, unit := float64(bytes), ""
	for _, next := range sizeUnits {
		if n >= 1024 {
			n, unit = n/1024, string(next)
		}
	}
	return strings.TrimSuffix(fmt.Sprintf("%.1f", n), ".0") + " " + unit + "B"
}
