package text

import (
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDecode(t *testing.T) {
	for _, saved := range []string{"é", "\uFEFFé", "\xff\xfe\xe9\x00", "\xfe\xff\x00\xe9"} {
		got, err := Decode([]byte(saved))
		require.NoError(t, err)
		assert.Equal(t, "é", got)
	}
	for _, saved := range []string{"\xe9", "a\x00", "\xff\xfe\xe9"} {
		_, err := Decode([]byte(saved))
		assert.ErrorIs(t, err, ErrBinary)
	}
}

func TestCutKeepsCharactersWhole(t *testing.T) {
	long := strings.Repeat("界", 100)
	for limit := 50; limit < 60; limit++ {
		cut := Cut(long, limit)
		assert.True(t, utf8.ValidString(cut))
		assert.LessOrEqual(t, len(cut), limit)
		assert.Contains(t, cut, "300 bytes")
	}
	assert.Equal(t, long, Cut(long, 300))
}

func TestNothingReachesATerminalRaw(t *testing.T) {
	assert.Equal(t, "�[2Ja\n\tb�c�", Printable("\x1b[2Ja\r\n\tb\u009bc\u202e"))
	assert.Equal(t, "a b …", Line("a\n b\tc d e", 5))
}

func TestHint(t *testing.T) {
	known := []string{"max_steps", "model"}
	assert.Equal(t, `did you mean "max_steps"?`, Hint("maxSteps", known))
	assert.Equal(t, "choose from max_steps, model", Hint("colour", known))
}

func TestParseDuration(t *testing.T) {
	d, err := ParseDuration("30d")
	require.NoError(t, err)
	assert.Equal(t, 720*time.Hour, d)
	for _, bad := range []string{"30", "-1s", "d", "soon"} {
		_, err := ParseDuration(bad)
		assert.Error(t, err, bad)
	}
}

func TestSizes(t *testing.T) {
	for written, want := range map[string]int64{"4096": 4096, "500MB": 500 << 20, "1.5 GiB": 3 << 29, "20Gi": 20 << 30, "2k": 2048} {
		for _, written := range []string{written, " " + written + " "} {
			got, err := ParseSize(written)
			require.NoError(t, err, written)
			assert.Equal(t, want, got, written)
		}
	}
	for _, bad := range []string{"", "0", "-1GB", "GB", "1,5GB", "1e30", "NaN", "lots"} {
		_, err := ParseSize(bad)
		assert.ErrorContains(t, err, "such as 500MB", bad)
	}
	assert.Equal(t, []string{"0 B", "1000 B", "8 MB", "1.5 GB"}, []string{Size(0), Size(1000), Size(8 << 20), Size(3 << 29)})
}

func TestAPatchGivesTheBytesThatStoredRunsHold(t *testing.T) {
	before := []byte(`{"z":12345678901234567890,"gone":1,"a":{"y":1}}`)
	after := ApplyPatch(before, []byte(`{"gone":null,"a":{"list":[{"kept":null}]}}`))
	assert.Equal(t, `{"a":{"list":[{"kept":null}],"y":1},"z":12345678901234567890}`, string(after))
	assert.Equal(t, `{"a":{"list":[{"kept":null}]},"gone":null}`, string(MakePatch(before, after)))
}

func TestSameJSON(t *testing.T) {
	assert.True(t, SameJSON([]byte(`{"a":1.0,"b":[1234567890123456789]}`), []byte(`{"b": [1234567890123456789], "a": 1}`)))
	assert.False(t, SameJSON([]byte(`{"b":[1234567890123456789]}`), []byte(`{"b":[1234567890123456788]}`)))
}

func TestAnOffsetThatAURLHasDecodedIsStillRead(t *testing.T) {
	since, err := ParseSince("2026-12-25T10:00:00 01:00")
	require.NoError(t, err)
	assert.Equal(t, time.Date(2026, 12, 25, 9, 0, 0, 0, time.UTC), since.UTC())
}
