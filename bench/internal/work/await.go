package work

import (
	"context"
	"fmt"
	"time"
)

// Await tries until a server that is starting answers.
func Await(ctx context.Context, server string, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for {
		err := try(ctx)
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%s did not start: %w", server, err)
		case <-time.After(20 * time.Millisecond):
		}
	}
}
