package bus

import (
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
)

func TestTheForecastCountsAPromptUntilTheInboxMustShowIt(t *testing.T) {
	const size = 400 << 10
	var f forecast
	f.setOpen(true)
	now := time.Now()
	read := func(later time.Duration) int64 {
		now = now.Add(later)
		return (f.setStored(jetstream.StreamState{}, 0, now) - leastSpare) / promptCopies
	}

	f.begin(size)
	for range 3 {
		assert.EqualValues(t, size, read(time.Minute), "however long its write takes")
	}
	f.end(size)
	assert.EqualValues(t, size, read(time.Minute), "this reading may have begun before the write ended")
	assert.EqualValues(t, size, read(arrivalWindow/2))
	assert.Zero(t, read(arrivalWindow/2))

	f.setOpen(false)
	f.begin(size)
	f.end(size)
	assert.Zero(t, read(0), "a closed inbox has taken nothing")
}
