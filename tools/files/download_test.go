package files_test

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keel-agents/keel/events"
)

func TestDownload(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/file":
			fmt.Fprint(w, "0123456789")
		case "/moved":
			http.Redirect(w, r, "/file", http.StatusFound)
		case "/large":
			fmt.Fprint(w, "0123456789+")
		case "/endless":
			for r.Context().Err() == nil {
				fmt.Fprint(w, "more")
			}
		case "/cut":
			w.Header().Set("Content-Length", "9")
			fmt.Fprint(w, "half")
		default:
			http.NotFound(w, r)
		}
	}))
	defer server.Close()
	d := newDesk(t, tree{"kept": "old"})
	d.fails("download_file", args{"url": server.URL + "/file", "path": "kept"}, "not a public address")
	d.fails("download_file", args{"url": strings.Replace(server.URL, "127.0.0.1", "localhost", 1), "path": "kept"}, "not a public address")

	d.agent.Download = events.DownloadSpec{MaxBytes: 10, Allow: []string{"127.0.0.1"}}
	d.ok("download_file", args{"url": server.URL + "/moved", "path": "in/new"})
	for path, want := range map[string]string{"/large": "limit of 10 bytes", "/endless": "limit of 10 bytes", "/cut": "unexpected EOF", "/none": "404"} {
		d.fails("download_file", args{"url": server.URL + path, "path": "kept"}, want)
	}
	d.fails("download_file", args{"url": "file://" + d.path("kept"), "path": "other"}, "not an http")
	assert.Equal(t, tree{"kept": "old", "in/new": "0123456789"}, d.tree())
}

func TestDownloadChecksEveryRedirect(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.2:0")
	if err != nil {
		t.Skip("there is no second loopback address")
	}
	second := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.NotFoundHandler()}}
	second.Start()
	defer second.Close()
	first := httptest.NewServer(http.RedirectHandler(second.URL, http.StatusFound))
	defer first.Close()

	d := newDesk(t, nil)
	d.agent.Download.Allow = []string{"127.0.0.1"}
	d.fails("download_file", args{"url": first.URL, "path": "a"}, "127.0.0.2 is not a public address")
}
