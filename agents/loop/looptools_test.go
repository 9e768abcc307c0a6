package loop

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAWaitStaysWithinWaitOn(t *testing.T) {
	waitOn := []string{"shop.*.sent", "mail.>"}
	require.NoError(t, checkWait("mail.a.*", "data.id == 1", waitOn))
	require.ErrorContains(t, checkWait("shop.>", "", waitOn), "within shop.*.sent or mail.>")
	require.ErrorContains(t, checkWait("mail.a", "id = 1", waitOn), "not valid CEL")
}
