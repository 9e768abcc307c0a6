package work

import (
	"context"
	"fmt"
	"net"
	"time"
)

// FreeAddress returns a loopback address that nothing listens on just now.
func FreeAddress() (string, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	return l.Addr().String(), l.Close()
}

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
