package files_test

import (
	"context"
	"fmt"
	"image"
	"image/png"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keel-agents/keel/events"
	"github.com/keel-agents/keel/tools/files"
	"github.com/keel-agents/keel/tools/protect"
)

func pngOfWidth(t *testing.T, width int) string {
	var data strings.Builder
	require.NoError(t, png.Encode(&data, image.NewGray(image.Rect(0, 0, width, 1))))
	return data.String()
}

func TestViewImage(t *testing.T) {
	picture := pngOfWidth(t, 2)
	d := newDesk(t, tree{"in/a.jpg": picture, "text": "hi", "damaged": picture[:12], "wide": pngOfWidth(t, 8001), "heavy": picture + strings.Repeat("0", 4<<20)})
	result, err := d.call(t.Context(), "view_image", args{"path": "in/a.jpg"})
	require.NoError(t, err)
	assert.Equal(t, []events.Attachment{{Name: "a.jpg", MediaType: "image/png", Data: []byte(picture)}}, result.Attachments)
	for path, want := range map[string]string{"text": "not a PNG", "damaged": "is damaged", "wide": "8001 by 1", "heavy": "over the limit"} {
		d.fails("view_image", args{"path": path}, want)
	}
}

func TestViewImageAtAURL(t *testing.T) {
	picture := pngOfWidth(t, 2)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, map[string]string{"/in/a.png": picture, "/page": "<p>", "/heavy": picture + strings.Repeat("0", 4<<20)}[r.URL.Path])
	}))
	defer server.Close()
	url := server.URL + "/in/a.png"
	d := newDesk(t, nil)
	d.fails("view_image", args{"url": url}, "not a public address")

	d.agent.Download.Allow = []string{"127.0.0.1"}
	result, err := d.call(t.Context(), "view_image", args{"url": url})
	require.NoError(t, err)
	assert.Equal(t, []events.Attachment{{Name: "a.png", MediaType: "image/png", Data: []byte(picture)}}, result.Attachments)
	assert.Empty(t, d.tree())
	d.fails("view_image", args{"url": server.URL + "/page"}, "not a PNG")
	d.fails("view_image", args{"url": server.URL + "/heavy"}, "over the limit")
	d.fails("view_image", args{"url": "file://" + d.path("a.png")}, "not an http")
	d.fails("view_image", args{"path": url}, "give a URL as url")
	d.fails("view_image", args{"path": "a.png", "url": url}, "either path or url")
	d.agent.Download.MaxBytes = 10
	d.fails("view_image", args{"url": url}, "limit of 10 bytes")
	d.policy.Servers = []netip.AddrPort{netip.MustParseAddrPort(server.Listener.Addr().String())}
	d.fails("view_image", args{"url": url}, "Keel's own servers")
	d.agent.Tools = []events.ToolSpec{{Name: "view_image"}}
	d.fails("view_image", args{"url": url}, "an older version")
}

func TestGenerateImage(t *testing.T) {
	d := newDesk(t, nil)
	var paidFor []string
	d.tools = append(d.tools, files.GenerateImage(func(_ context.Context, model events.ModelSpec, prompt string) (events.Attachment, error) {
		paidFor = append(paidFor, model.ID+": "+prompt)
		return events.Attachment{Data: []byte(pngOfWidth(t, 2))}, nil
	}, func() protect.Policy { return d.policy }))

	d.fails("generate_image", args{"prompt": "a keel", "path": "a.png"}, "image_model")
	d.agent.ImageModel = &events.ModelSpec{ID: "painter"}
	for path, want := range map[string]string{"../a.png": "outside", "keel.yaml": "private", ".": "is a folder"} {
		d.fails("generate_image", args{"prompt": "a keel", "path": path}, want)
	}
	assert.Contains(t, d.ok("generate_image", args{"prompt": "a keel", "path": "art/a.png"}), "image/png")
	assert.Equal(t, []string{"painter: a keel"}, paidFor)
	assert.Equal(t, tree{"art/a.png": pngOfWidth(t, 2)}, d.tree())
}
