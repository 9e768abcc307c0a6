package bus

import (
	"context"
	"strings"
)

// Admit is told the size of an event's data that is stored apart, before that is
// loaded. It may wait until there is memory for it. An error fails the read.
type Admit func(size int) error

type admitKey struct{}

// WithAdmit returns a context whose reads of events call admit.
func WithAdmit(ctx context.Context, admit Admit) context.Context {
	return context.WithValue(ctx, admitKey{}, admit)
}

func (b *Bus) admitPayload(ctx context.Context, ref string) error {
	admit, ok := ctx.Value(admitKey{}).(Admit)
	if !ok {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	store, err := b.blobStore(ctx)
	if err != nil {
		return err
	}
	info, err := store.GetInfo(ctx, strings.TrimPrefix(ref, blobRefPrefix))
	if passing(err) {
		return err
	}
	if err != nil {
		return nil // Loading it tells whether it is late or lost.
	}
	return admit(int(info.Size))
}
