//go:build !linux

package embedded

import "errors"

// notifier watches nothing here, so every folder is polled.
type notifier struct{}

func newNotifier() *notifier               { return &notifier{} }
func (*notifier) add(string) (bool, error) { return false, errors.ErrUnsupported }
func (*notifier) changed() []string        { return nil }
func (*notifier) close()                   {}
