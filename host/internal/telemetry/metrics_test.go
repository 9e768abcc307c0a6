package telemetry

import (
	"fmt"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
)

func TestAForkCannotGrowTheModelLabelWithoutBound(t *testing.T) {
	m := newMetrics(prometheus.NewRegistry())
	assert.Equal(t, other, m.model("main/"+strings.Repeat("x", maxModelName)))
	for i := range maxModels {
		name := fmt.Sprint("main/", i)
		assert.Equal(t, name, m.model(name))
	}
	assert.Equal(t, other, m.model("main/more"))
	assert.Equal(t, "main/0", m.model("main/0"))
}
