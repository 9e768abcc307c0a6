package files

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
)

func TestAddressCheck(t *testing.T) {
	for _, c := range []struct{ allow, passes, refuses string }{
		{
			passes: "203.0.113.7 172.32.0.1 100.128.0.1 2001:db8::1 ::ffff:203.0.113.7 64:ff9b::203.0.113.7",
			refuses: `127.0.0.1 127.9.9.9 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 0.1.2.3 224.0.0.1
				255.255.255.255 240.0.0.1 198.18.0.1 192.0.0.8 :: ::1 fe80::1 fe80::1%eth0 fc00::1 fec0::1 ff02::1
				::ffff:127.0.0.1 ::ffff:169.254.1.1 ::10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1`,
		},
		{
			allow:   "10.1.0.0/16 127.0.0.1 fe80::/10",
			passes:  "10.1.2.3 ::ffff:10.1.2.3 127.0.0.1 fe80::1%eth0 203.0.113.7",
			refuses: "10.2.0.1 127.0.0.2 ::1",
		},
	} {
		allowed, err := parseAllowed(strings.Fields(c.allow))
		require.NoError(t, err)
		for addr := range strings.FieldsSeq(c.passes) {
			assert.NoError(t, allowed.check(netip.MustParseAddr(addr)), addr)
		}
		for addr := range strings.FieldsSeq(c.refuses) {
			assert.Error(t, allowed.check(netip.MustParseAddr(addr)), addr)
		}
	}
}

func TestCheckDownload(t *testing.T) {
	assert.NoError(t, CheckDownload(events.DownloadSpec{Allow: []string{"::1", "10.0.0.0/8"}}))
	assert.ErrorContains(t, CheckDownload(events.DownloadSpec{Allow: []string{"localhost"}}), `"localhost"`)
	assert.ErrorContains(t, CheckDownload(events.DownloadSpec{MaxBytes: -1}), "max_bytes")
}
