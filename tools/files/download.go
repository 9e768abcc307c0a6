package files

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/tools/protect"
)

const (
	defaultMaxDownload = 100 << 20
	connectTimeout     = 30 * time.Second
)

type downloadArgs struct {
	URL  string `json:"url" jsonschema:"an http or https URL"`
	Path string `json:"path" jsonschema:"the file to save it in, relative to the workspace"`
}

// CheckDownload returns an error if download_file could not obey an agent's settings: a negative size, or an
// entry in allow that is not an address or a range.
func CheckDownload(spec events.DownloadSpec) error {
	if spec.MaxBytes < 0 {
		return errors.New("max_bytes cannot be negative")
	}
	_, err := parseAllowed(spec.Allow)
	return err
}

func (w *workspace) download(ctx context.Context, args downloadArgs) (string, error) {
	if _, err := w.writable(args.Path); err != nil {
		return "", err
	}
	response, err := w.get(ctx, args.URL, w.maxDownload())
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	size, err := w.saveSpooled(ctx, args.Path, response.Body)
	if err != nil {
		return "", err
	}
	mediaType := cmp.Or(response.Header.Get("Content-Type"), "no media type")
	return fmt.Sprintf("Saved %s (%s, %d bytes).", args.Path, mediaType, size), nil
}

func (w *workspace) maxDownload() int64 {
	return int64(cmp.Or(w.agent.Download.MaxBytes, defaultMaxDownload))
}

// get requests a URL from an address that the agent may reach. The response's status is a success, and its
// body fails past limit bytes.
func (w *workspace) get(ctx context.Context, url string, limit int64) (*http.Response, error) {
	allowed, err := parseAllowed(w.agent.Download.Allow)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil || request.URL.Scheme != "http" && request.URL.Scheme != "https" {
		return nil, fmt.Errorf("%q is not an http or https URL", url)
	}
	response, err := downloadClient(allowed, w.policy).Do(request)
	if err != nil {
		return nil, err
	}
	switch {
	case response.StatusCode/100 != 2:
		response.Body.Close()
		return nil, fmt.Errorf("the server answered %s", response.Status)
	case response.ContentLength > limit:
		response.Body.Close()
		return nil, errTooLarge(limit)
	}
	response.Body = limitedBody{http.MaxBytesReader(nil, response.Body, limit)}
	return response, nil
}

// limitedBody rewords the error of an [http.MaxBytesReader], which speaks of a request.
type limitedBody struct{ io.ReadCloser }

func (b limitedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if over, ok := errors.AsType[*http.MaxBytesError](err); ok {
		err = errTooLarge(over.Limit)
	}
	return n, err
}

// saveSpooled downloads to a temp file first, so that a slow server does not hold the
// workspace's lock.
func (w *workspace) saveSpooled(ctx context.Context, path string, content io.Reader) (int64, error) {
	spool, err := os.CreateTemp("", protect.TempName("*"))
	if err != nil {
		return 0, err
	}
	if err := os.Remove(spool.Name()); err != nil { // Unlinked, it leaves nothing after a crash. Windows cannot unlink an open file.
		defer os.Remove(spool.Name())
	}
	defer spool.Close()
	size, err := io.Copy(spool, content)
	if err != nil {
		return 0, pathError(path, err)
	}
	return w.save(ctx, path, io.NewSectionReader(spool, 0, size))
}

// downloadClient checks each address just before it connects, which is after DNS
// and at every redirect. It uses no proxy, as a proxy would hide the address.
func downloadClient(allowed allowList, policy protect.Policy) *http.Client {
	dialer := &net.Dialer{Timeout: connectTimeout, Control: func(_, address string, _ syscall.RawConn) error {
		target, err := netip.ParseAddrPort(address)
		if err != nil {
			return err
		}
		if policy.IsServer(target) {
			return fmt.Errorf("%s is one of Keel's own servers, which no agent may reach", target)
		}
		return allowed.check(target.Addr())
	}}
	return &http.Client{Transport: &http.Transport{
		DialContext:         dialer.DialContext,
		TLSHandshakeTimeout: connectTimeout,
		DisableKeepAlives:   true,
		DisableCompression:  true, // So that a .gz is saved as it is.
	}}
}

var (
	globalIPv6 = netip.MustParsePrefix("2000::/3")
	nat64      = netip.MustParsePrefix("64:ff9b::/96")
	sixToFour  = netip.MustParsePrefix("2002::/16")

	// reserved is the ranges that netip counts as global, though they are not on the public internet.
	reserved = []netip.Prefix{
		netip.MustParsePrefix("0.0.0.0/8"),        // This network.
		netip.MustParsePrefix("100.64.0.0/10"),    // Carrier-grade NAT.
		netip.MustParsePrefix("168.63.129.16/32"), // Azure's host services.
		netip.MustParsePrefix("192.0.0.0/24"),     // Protocol assignments.
		netip.MustParsePrefix("198.18.0.0/15"),    // Benchmarking.
		netip.MustParsePrefix("240.0.0.0/4"),      // Future use.
		netip.MustParsePrefix("2001::/32"),        // Teredo tunnels.
	}
)

// allowList is the addresses that a download may reach besides the public ones.
type allowList []netip.Prefix

func parseAllowed(entries []string) (allowList, error) {
	var allowed allowList
	for _, entry := range entries {
		prefix, err := netip.ParsePrefix(entry)
		if addr, addrErr := netip.ParseAddr(entry); addrErr == nil {
			prefix, err = addr.Unmap().Prefix(addr.Unmap().BitLen())
		}
		if err != nil {
			return nil, fmt.Errorf("allow has %q, which is not an address or a range such as 10.0.0.0/8", entry)
		}
		allowed = append(allowed, prefix)
	}
	return allowed, nil
}

func (allowed allowList) check(addr netip.Addr) error {
	addr = embeddedIPv4(addr.WithZone("")) // No prefix contains an address with a zone.
	if isPublic(addr) || inAny(allowed, addr) {
		return nil
	}
	return fmt.Errorf("%s is not a public address, and the agent's download.allow does not have it", addr)
}

func isPublic(addr netip.Addr) bool {
	return addr.IsGlobalUnicast() && !addr.IsPrivate() && !inAny(reserved, addr) && (addr.Is4() || globalIPv6.Contains(addr))
}

// embeddedIPv4 returns the IPv4 address inside a NAT64, 6to4 or mapped IPv6 one, and any other address
// unchanged. Without it, a private address could be reached in one of those forms.
func embeddedIPv4(addr netip.Addr) netip.Addr {
	raw := addr.As16()
	switch {
	case nat64.Contains(addr):
		return netip.AddrFrom4([4]byte(raw[12:]))
	case sixToFour.Contains(addr):
		return netip.AddrFrom4([4]byte(raw[2:]))
	}
	return addr.Unmap()
}

func inAny(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(addr) })
}
