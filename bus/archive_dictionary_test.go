package bus

import (
	"crypto/sha256"
	"fmt"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRecordsUseADictionaryThatNeverChanges(t *testing.T) {
	rec := &record{Stream: sessionStream, Owner: "session.a.s"}
	msg, err := rec.encode()
	require.NoError(t, err)
	var header zstd.Header
	require.NoError(t, header.Decode(msg.Data))
	assert.EqualValues(t, 0x4b45_0001, header.DictionaryID)
	assert.Equal(t, "bdd995f34e8895eaa21d4094d04a7fc2bc643178955a6bb04702c24d48cf04a6", fmt.Sprintf("%x", sha256.Sum256([]byte(dictionary))),
		"stored records can be read only with the dictionary that they were written with")
}
