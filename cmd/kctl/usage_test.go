package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel"
)

func TestUsageAsCSVIsSafeInASpreadsheet(t *testing.T) {
	var out strings.Builder
	require.NoError(t, writeUsageCSV(&out, keel.ByUser, []keel.UsageTotal{
		{Tenant: "=1+1", User: "@a,b;-2", Runs: 1, Tokens: 3, Input: 2, Output: 1, Dollars: 0.0000005},
		{User: "ann-b@example.com"},
	}))
	assert.Equal(t, `tenant,user,runs,tokens,input,output,cached,dollars
'=1+1,"'@a,b;'-2",1,3,2,1,0,0.0000005
,ann-b@example.com,0,0,0,0,0,0
`, out.String())
}
