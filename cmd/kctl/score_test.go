package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestANegativeScoreIsNoFlag(t *testing.T) {
	for _, line := range []string{"r_1 helpful -1 --note why", "--note why r_1 helpful -1", "r_1 --note why helpful -1", "r_1 helpful --note=why -- -1"} {
		flags := new(app).score().Flags()
		require.NoError(t, flags.Parse(strings.Fields(line)), line)
		args, err := parseAroundNumbers(flags, flags.Args())
		require.NoError(t, err, line)
		assert.Equal(t, []string{"r_1", "helpful", "-1"}, args, line)
		assert.Equal(t, "why", flags.Lookup("note").Value.String(), line)
	}
}
