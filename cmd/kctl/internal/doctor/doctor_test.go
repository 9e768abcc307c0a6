package doctor

import (
	"errors"
	"testing"

	"github.com/nats-io/nats.go"
	"github.com/stretchr/testify/assert"
)

func TestAServerThatNeedNotHaveStartedIsAWarning(t *testing.T) {
	away := errors.New("no server answers")
	status := func(excused, got error) (server Status) {
		opts := Options{NotStarted: excused, Connect: func() (*nats.Conn, error) { return nil, got }}
		Examine(t.Context(), opts, func(f Finding) {
			if f.Check == "server" {
				server = f.Status
			}
		})
		return server
	}
	assert.Equal(t, Warn, status(away, away))
	assert.Equal(t, Fail, status(nil, away))
	assert.Equal(t, Fail, status(away, nats.ErrAuthorization))
}
