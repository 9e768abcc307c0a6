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
	"syscall"
	"time"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/internal/walls"
)

const (
	defaultMaxDownload = 100 << 20
	connectTimeout     = 30 * time.Second
)

type downloadArgs struct {
	URL  string `json:"url" jsonschema:"an http or https URL"`
	Path string `json:"path" jsonschema:"the file to save it in, relative to the workspace"`
}

// CheckDownload reports a setting that download_file could not obey.
func CheckDownload(spec events.DownloadSpec) error {
	if spec.MaxBytes < 0 {
		return errors.New("max_bytes cannot be negative")
	}
	_, err := parseAllowed(spec.Allow)
	return err
}

func (w *workspace) download(ctx context.Context, args downloadArgs) (string, error) {
	allowed, err := parseAllowed(w.agent.Download.Allow)
	if err != nil {
		return "", err
	}
	if _, err := w.writable(args.Path); err != nil {
		return "", err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, args.URL, nil)
	if err != nil || request.URL.Scheme != "http" && request.URL.Scheme != "https" {
		return "", fmt.Errorf("%q is not an http or https URL", args.URL)
	}
	response, err := downloadClient(allowed, w.rule).Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()

	limit := int64(cmp.Or(w.agent.Download.MaxBytes, defaultMaxDownload))
	switch {
	case response.StatusCode/100 != 2:
		return "", fmt.Errorf("the server answered %s", response.Status)
	case response.ContentLength > limit:
		return "", describe(args.Path, errTooLarge(limit))
	}
	size, err := w.saveSlow(ctx, args.Path, &cappedReader{r: response.Body, limit: limit})
	if err != nil {
		return "", err
	}
	mediaType := cmp.Or(response.Header.Get("Content-Type"), "no media type")
	return fmt.Sprintf("Saved %s (%s, %d bytes).", args.Path, mediaType, size), nil
}

// saveSlow takes in all of content first, so that a slow server does not hold the workspace's lock.
func (w *workspace) saveSlow(ctx context.Context, path string, content io.Reader) (int64, error) {
	spool, err := os.CreateTemp("", walls.DraftName("*"))
	if err != nil {
		return 0, err
	}
	if err := os.Remove(spool.Name()); err != nil { // Without a name, it cannot outlast a crash. Windows refuses.
		defer os.Remove(spool.Name())
	}
	defer spool.Close()
	size, err := io.Copy(spool, content)
	if err != nil {
		return 0, describe(path, err)
	}
	return w.save(ctx, path, io.NewSectionReader(spool, 0, size))
}

// downloadClient checks each address just before it connects, which is after DNS
// and at every redirect. It uses no proxy, as a proxy would hide the address.
func downloadClient(allowed allowList, rule walls.Rule) *http.Client {
	dialer := &net.Dialer{Timeout: connectTimeout, Control: func(_, address string, _ syscall.RawConn) error {
		target, err := netip.ParseAddrPort(address)
		if err != nil {
			return err
		}
		if rule.IsServer(target) {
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
