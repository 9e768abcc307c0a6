package providers

import (
	"context"

	"github.com/keel-agents/keel/events"
)

// ImageGenerator is implemented by a provider whose service makes images.
type ImageGenerator interface {
	// GenerateImage makes one attempt at one image, with the service's own id for a model.
	GenerateImage(ctx context.Context, model, prompt string) (events.Attachment, error)
}
