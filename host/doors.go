package host

import (
	"github.com/keel-agents/keel/host/internal/doors/aisdk"
	"github.com/keel-agents/keel/host/internal/doors/chat"
	"github.com/keel-agents/keel/host/internal/doors/responses"
	"github.com/keel-agents/keel/host/internal/httpapi"
)

// doors returns the other protocols that the HTTP port speaks.
func (h *Host) doors() []httpapi.Door {
	return []httpapi.Door{
		aisdk.Door(),
		chat.Door(h.PublicURL()),
		responses.Door(),
	}
}
