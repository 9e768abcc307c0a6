package host

import (
	"strings"

	"github.com/keel-agents/keel/host/internal/doors/a2a"
	"github.com/keel-agents/keel/host/internal/doors/aisdk"
	"github.com/keel-agents/keel/host/internal/doors/chat"
	"github.com/keel-agents/keel/host/internal/doors/mcp"
	"github.com/keel-agents/keel/host/internal/doors/responses"
	"github.com/keel-agents/keel/host/internal/httpapi"
)

// doors returns the other protocols that the HTTP port speaks.
func (h *Host) doors() []httpapi.Door {
	publicURL := strings.TrimRight(h.opts.PublicURL, "/")
	return []httpapi.Door{
		aisdk.Door(),
		chat.Door(h.PublicURL()),
		responses.Door(),
		mcp.Door(mcp.Options{PublicURL: publicURL, Issuer: func() string { return h.http.auth.IssuerURL() }}),
		a2a.Door(publicURL),
	}
}
